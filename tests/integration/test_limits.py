"""The running services under overload, input above the limits, and random input."""

import asyncio
import base64
import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import httpx
import psutil
import pytest
from PIL import Image

from semlink import Client
from semlink.client.base import to_image_bytes
from semlink.serving.launcher import find_free_ports, launch_services
from tests.helpers.inputs import PERSON
from tests.helpers.processes import wait_until

IMAGE_FIELDS = {"image": base64.b64encode(PERSON.read_bytes()).decode()}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with launch_services(
        *find_free_ports(2), state=str(tmp_path_factory.mktemp("limits")), token="secret"
    ) as deployment:
        yield deployment


@pytest.fixture
def transmitter_process(services):
    return psutil.Process(services.processes["transmitter"].pid)


@pytest.fixture
def memory_limit(transmitter_process):
    """Limit the transmitter's data segment to 400 MiB above its current size."""
    if sys.platform != "linux":
        pytest.skip("limiting another process's memory requires Linux")
    soft_limit, hard_limit = transmitter_process.rlimit(psutil.RLIMIT_DATA)
    transmitter_process.rlimit(psutil.RLIMIT_DATA, (transmitter_process.memory_info().data + 400 * 2**20, hard_limit))
    yield
    transmitter_process.rlimit(psutil.RLIMIT_DATA, (soft_limit, hard_limit))


def read_metric(services, name):
    return float(httpx.get(f"{services.url}/metrics").text.partition(f"\n{name} ")[2].partition("\n")[0] or 0)


def build_image_upload(width, height):
    return {"files": {"image": to_image_bytes(Image.new("1", (width, height)))}}


async def post_concurrently(url, body, request_count, timeout_s=120):
    """Return the count of each (status, Retry-After) pair. A request that times out counts as None."""

    async def post_request(session):
        with suppress(TimeoutError):
            async with session.post(url, data=body) as response:
                await response.read()
                return response.status, response.headers.get("Retry-After")

    timeout = aiohttp.ClientTimeout(timeout_s)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
        return Counter(await asyncio.gather(*(post_request(session) for _ in range(request_count))))


def test_overload_returns_429_without_memory_growth(services, transmitter_process):
    rss_bytes = []
    for _ in range(2):
        url = f"{services.url}/v1/infer/classification"
        outcomes = asyncio.run(post_concurrently(url, json.dumps(IMAGE_FIELDS), 640))
        assert outcomes.keys() == {(200, None), (429, "1")}
        rss_bytes.append(transmitter_process.memory_info().rss)
    assert rss_bytes[1] < rss_bytes[0] + 40e6
    with Client(services.url) as client:
        assert len(client.infer_many("text", [{"text": "a"}] * 20)) == 20


def test_large_bodies_share_one_memory_budget(services):
    body = json.dumps({"text": "a", "image": "A" * 40_000_000}).encode()
    outcomes = asyncio.run(post_concurrently(f"{services.url}/v1/infer/text", body, 12))
    assert outcomes.keys() == {(200, None), (429, "1")}


def test_rejected_bodies_are_freed(services, transmitter_process):
    rss_bytes = []
    for _ in range(8):
        assert httpx.post(f"{services.url}/v1/infer/image", files={"image": bytes(50_000_000)}).status_code == 422
        rss_bytes.append(transmitter_process.memory_info().rss)
    assert rss_bytes[-1] < rss_bytes[1] + 160e6


def test_disconnect_cancels_queued_requests(services):
    url = f"{services.url}/v1/infer/scene"
    assert asyncio.run(post_concurrently(url, json.dumps(IMAGE_FIELDS), 60, timeout_s=0.7))[None] > 30
    disconnect_count = 'semlink_request_seconds_count{route="/v1/infer/{task}",status="499"}'
    queue_depth = 'semlink_queue_depth{queue="medium"}'
    wait_until(lambda: read_metric(services, disconnect_count) > 30 and not read_metric(services, queue_depth), 10)
    assert read_metric(services, 'semlink_hop_seconds_count{hop="decode",task="scene"}') < 30


@pytest.mark.usefixtures("memory_limit")
@pytest.mark.parametrize(
    ("build_request", "expected_status", "expected_detail"),
    [
        (lambda: build_image_upload(9000, 9000), 413, "64,000,000 pixels"),
        (lambda: build_image_upload(1, 120_000), 413, "65,535 a side"),
        (lambda: {"content": b'{"h": [' + b"[]," * 15_000_000 + b"[]]}"}, 413, "500,000 values"),
        (lambda: {"json": {"h": "[" + "0 " * 15_000_000}}, 422, "at most 100,000 values"),
        (lambda: {"content": b'{"h": ' + b"[" * 5000 + b"]" * 5000 + b"}"}, 422, "recursion limit"),
        (lambda: {"json": {"text": "a" * 30_000_000}}, 422, "at most 100000 characters"),
        (lambda: {"json": {"image": "A " * 15_000_000}}, 422, "not an image"),
        (lambda: {"json": IMAGE_FIELDS | {"channel": "rayleigh", "tx_antennas": 10**6}}, 422, "tx_antennas.*16"),
        (lambda: {"content": (bytes(2**20) for _ in range(257))}, 413, "268,435,456 bytes"),
    ],
)
def test_oversized_input_is_rejected_in_bounded_memory(services, build_request, expected_status, expected_detail):
    response = httpx.post(f"{services.url}/v1/infer/image", timeout=60, **build_request())
    assert response.status_code == expected_status
    assert re.search(expected_detail, response.json()["detail"])


@pytest.mark.usefixtures("memory_limit")
def test_50_megapixel_image_is_served_in_bounded_memory(services):
    response = httpx.post(f"{services.url}/v1/infer/classification", timeout=60, **build_image_upload(8660, 5774))
    assert response.status_code == 200


@pytest.mark.parametrize("url_attribute", ["url", "basestation_url"])
def test_schemathesis_finds_no_server_error(services, url_attribute, tmp_path):
    schema_url = getattr(services, url_attribute) + "/openapi.json"
    program = Path(sys.executable).with_name("schemathesis")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.task" = "text"\n"path.name" = "mine"\n')
    options = ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "20", "--seed", "1"]
    process = subprocess.run(
        [program, "run", schema_url, "-H", "Authorization: Bearer secret", *options], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout.decode()
