"""The transmitter's HTTP API, with the four services as real processes."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

from semlink import Client
from semlink.auth import read_token
from semlink.errors import InputError, TooLargeError, UnauthorizedError
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.settings import Settings, read_settings
from tests.helpers.assertions import assert_same_result, compute_psnr, decode_result_image
from tests.helpers.inputs import CAT, INPUTS, SENTENCE
from tests.helpers.processes import run_cli_json

CHANNELS = [
    {"channel": "ideal"},
    {"channel": "awgn", "snr_db": 3, "clip_db": 3, "qam": 64},
    {"channel": "rayleigh"},
    {"channel": "rayleigh", "coherence": 1, "tx_antennas": 4, "rx_antennas": 4, "equalizer": "zf"},
    {"channel": "rayleigh", "doppler_hz": 50, "csi": "pilots"},
    {"channel": "rician", "k_factor": 10, "csi": "none"},
    {"channel": "fixed", "h": [[1, "0.3j"], [0.2, 1]]},
    {"channel": "trace", "trace_gain": [1, "0.5-0.5j"]},
    *({"channel": f"tdl-{profile}"} for profile in "abcde"),
]
CAT_BASE64 = base64.b64encode(CAT.read_bytes()).decode()


@pytest.fixture(scope="module")
def http(deployment):
    with httpx.Client(base_url=deployment.url, trust_env=False, timeout=120) as http_client:
        yield http_client


@pytest.fixture
def restore_channel_defaults(client):
    yield
    client.channel_defaults(channel="awgn", snr_db=12, qam=None)


def post_message(http, route, task_name, **fields):
    return http.post(f"/v1/{route}/{task_name}", json=fields | {"seed": 1}).json()


@pytest.mark.parametrize("task_name", sorted(INPUTS.keys() - {"scene"}))  # It shares the code of segmentation.
@pytest.mark.parametrize("settings", CHANNELS, ids=lambda settings: "-".join(map(str, settings.values())))
def test_services_match_the_in_process_link(client, link, task_name, settings):
    response = client.infer(task_name, **INPUTS[task_name], **settings, seed=7)
    expected = link.infer(task_name, **INPUTS[task_name], **settings, seed=7)
    assert response["link"]["channel"] == settings["channel"]
    for key in ("result", "link", "model", "receiver"):
        assert_same_result(response[key], expected[key])


def test_response_reports_the_defaults_and_timing(client):
    response = client.infer("text", SENTENCE)
    assert response["link"]["channel"] == "awgn"
    assert response["link"]["snr_db"] == 12
    assert response["receiver"] == "edge-1"
    assert response["timing_ms"].keys() == {"encode", "channel", "decode"}


def test_reported_seed_reproduces_the_result(client):
    response = client.infer("image", **INPUTS["image"])
    assert client.infer("image", **INPUTS["image"])["result"] != response["result"]
    assert client.infer("image", **INPUTS["image"], seed=response["link"]["seed"])["result"] == response["result"]


def test_concurrent_results_match_sequential_results(client):
    def send_message(index):
        task_name = list(INPUTS)[index % len(INPUTS)]
        return client.infer(task_name, **INPUTS[task_name], snr_db=0, seed=index)["result"]

    with ThreadPoolExecutor(12) as executor:
        results = list(executor.map(send_message, range(24)))
    assert_same_result(results, [send_message(index) for index in range(24)])


@pytest.mark.parametrize("endpoint_name", ["link", "client"])
def test_infer_many_matches_infer(request, link, endpoint_name):
    messages = [{"text": f"It was {word}."} for word in ("dull", "a joy", "superb", "fine", "far too long") * 4]
    expected = [
        link.infer("sentiment", **message, snr_db=0, seed=5 + index)["result"] for index, message in enumerate(messages)
    ]
    responses = request.getfixturevalue(endpoint_name).infer_many("sentiment", messages, snr_db=0, seed=5)
    assert_same_result([response["result"] for response in responses], expected)


@pytest.mark.usefixtures("restore_channel_defaults")
def test_auto_rate_uses_the_channel_defaults(client, link):
    fields = {"text": SENTENCE, "rate": "auto", "quality": 0.95}
    client.channel_defaults(snr_db=4)
    assert client.infer("text", **fields)["link"]["auto"] == link.infer("text", **fields, snr_db=4)["link"]["auto"]


@pytest.mark.usefixtures("restore_channel_defaults")
def test_image_is_encoded_again_if_the_cached_defaults_are_stale(deployment, client, link):
    fields = {"image": Image.open(CAT).resize((32, 32)), "seed": 1}
    channel = ChannelClient(Settings(channel_address=deployment.channel_address))
    client.infer("image", **fields)
    channel.update_defaults({"snr_db": -3}, f"Bearer {read_token(read_settings())}")
    assert_same_result(client.infer("image", **fields)["result"], link.infer("image", **fields, snr_db=-3)["result"])


@pytest.mark.usefixtures("restore_channel_defaults")
def test_request_settings_override_the_channel_defaults(deployment, client):
    run_cli_json("defaults", "--channel", "rician", "--k-factor", 9, "--snr", 20, "--url", deployment.url)
    report = client.infer("text", SENTENCE, snr_db=7)["link"]
    assert report["channel"] == "rician"
    assert report["k_factor"] == 9
    assert report["snr_db"] == 7


@pytest.mark.usefixtures("restore_channel_defaults")
def test_naming_a_channel_keeps_only_the_default_snr(client):
    client.channel_defaults(channel="rician", k_factor=9, snr_db=20)
    report = client.infer("text", SENTENCE, channel="rician")["link"]
    assert report["k_factor"] == 4
    assert report["snr_db"] == 20


@pytest.mark.usefixtures("restore_channel_defaults")
def test_null_clears_a_channel_default(client):
    assert client.channel_defaults(qam=16)["qam"] == 16
    assert "qam" not in client.channel_defaults(qam=None)


def test_multipart_form_matches_json(http):
    fields = {"rate": "1/12", "seed": "3", "snr_db": "5", "channel": "Rayleigh"}
    data_url = "data:image/jpeg;base64," + base64.encodebytes(CAT.read_bytes()).decode()
    form_response = http.post("/v1/infer/image", data=fields, files={"image": CAT.read_bytes()}).json()
    json_response = http.post("/v1/infer/IMAGE", json=fields | {"image": data_url, "text": None}).json()
    assert form_response["result"] == json_response["result"]
    assert form_response["link"]["rate"] == pytest.approx(1 / 12)


def test_repeated_form_field_is_rejected(http):
    response = http.post("/v1/infer/text", data={"text": ["a", "b"]})
    assert response.status_code == 422
    assert re.search("'text' 2 ", response.json()["detail"])


@pytest.mark.parametrize(("value", "expected_text"), [("Gr%C3%BC%C3%9Fe", "Grüße"), ("café 你好", "café 你好")])
def test_url_encoded_form_accepts_escaped_and_raw_utf8(http, value, expected_text):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = http.post("/v1/infer/text", content=f"text={value}&snr_db=18", headers=headers)
    assert response.json()["result"] == {"text": expected_text}


def test_trace_of_the_maximum_length_is_accepted(client):
    gains = np.exp(1j * np.arange(100_000)) * 1e-5
    assert len(client.infer("text", "a", trace_gain=gains)["link"]["trace_gain"]) == 100_000


def test_image_may_exceed_the_grpc_message_limit(client):
    image = Image.open(CAT).resize((2201, 1599))
    response = client.infer("image", image=image, snr_db=6)
    assert response["link"]["symbols"]["total"] * 8 > 2**22
    assert len(response["result"]["image"]) > 2**22
    assert compute_psnr(decode_result_image(response["result"]), image) > 30


@pytest.mark.parametrize(
    ("task_name", "body", "status", "code", "detail_pattern"),
    [
        ("poetry", '{"text": "a"}', 404, "unknown_task", "'poetry'"),
        ("text?snr_db=0", '{"text": "a"}', 422, "invalid_input", "in the body"),
        ("vqa", '{"text": "a"}', 422, "invalid_input", "needs image"),
        ("text", '{"text": ""}', 422, "invalid_input", "needs text"),
        ("image", '{"image": "bm8gaW1hZ2U="}', 422, "not_an_image", "not an image"),
        ("image", '{"image": "***"}', 422, "invalid_input", "base64"),
        ("text", '{"text": "a", "snr_db": NaN}', 422, "invalid_input", "snr_db.*finite"),
        ("text", '{"text": "a", "rate": 3}', 422, "unsupported_rate", "rate 3 "),
        ("text", '{"text": "a", "rate": 7.5}', 422, "unsupported_rate", "integer"),
        ("image", json.dumps({"image": CAT_BASE64, "rate": "1/0"}), 422, "invalid_input", "rate"),
        ("text", '{"text": "a", "rate": "auto"}', 422, "invalid_input", "quality"),
        ("text", '{"text": "a", "rate": "auto", "quality": 0.9, "qam": 16}', 422, "invalid_input", "qam"),
        ("text", '{"text": "a", "snr": 3}', 422, "unknown_field", "did you mean snr_db"),
        ("text", '{"TEXT": "a"}', 422, "unknown_field", "did you mean text"),
        ("text", '{"text": "a", "trace_gain": ["1.7e308+1.7e308j"]}', 422, "invalid_input", "must be finite"),
        ("text", '{"text": "a", "channel": "laser"}', 422, "invalid_input", "channel.*awgn"),
        ("text", '{"text": "a", "seed": -1}', 422, "invalid_input", "seed"),
        ("text", '{"text": "a", "snr_db": true}', 422, "invalid_input", "snr_db.*true"),
        ("text", '{"text": "a", "k_factor": 2}', 422, "invalid_input", "k_factor does not apply"),
        ("text", '{"text": "a", "channel": "fixed", "h": [[0]], "equalizer": "zf"}', 422, "invalid_input", "singular"),
        ("text", '{"text": "a", "receiver": "edge-9"}', 404, "unknown_receiver", "edge-9"),
        ("retrieval", json.dumps({"image": CAT_BASE64, "gallery": "none"}), 404, "unknown_gallery", "'none'"),
        ("text", '{"text": "\\ud800"}', 422, "invalid_input", "not valid JSON"),
        ("text", "[" * 100_000, 422, "invalid_input", "not valid JSON"),
        ("text", json.dumps({"text": "a" * 100_001}), 422, "invalid_input", "at most 100000"),
        ("sentiment", json.dumps({"text": "a " * 9000}), 413, "too_large", "8,?192"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_has_a_code_and_names_the_cause(http, task_name, body, status, code, detail_pattern):
    response = http.post(f"/v1/infer/{task_name}", content=body)
    assert response.status_code == status
    assert response.json()["code"] == code
    assert re.search(detail_pattern, response.json()["detail"])


def test_oversized_component_is_rejected(client, tmp_path):
    path = tmp_path / "oversized.smc"
    path.write_bytes(bytes(2**22 + 1))
    with pytest.raises(TooLargeError, match="4,194,304"):
        client.push(path)


def test_client_detects_the_wrong_service(deployment):
    with Client(deployment.basestation_url) as client, pytest.raises(InputError) as raised:
        client.tasks()
    assert raised.value.code == "wrong_service"


def test_tasks_route_describes_every_task(http):
    tasks = {task["name"]: task for task in http.get("/v1/tasks").json()}
    assert tasks.keys() == INPUTS.keys()
    assert tasks["vqa"]["inputs"] == ["image", "text"]
    assert tasks["sentiment"]["labels"] == ["negative", "positive"]


@pytest.mark.parametrize("url_attribute", ["url", "basestation_url"])
@pytest.mark.parametrize("path", ["/health/live", "/health/ready", "/docs", "/openapi.json"])
def test_both_services_have_the_common_routes(http, deployment, url_attribute, path):
    assert http.get(getattr(deployment, url_attribute) + path).status_code == 200


@pytest.mark.parametrize("url_attribute", ["url", "basestation_url"])
def test_metrics_count_requests_by_route(http, deployment, url_attribute):
    url = getattr(deployment, url_attribute)
    http.get(f"{url}/health/live")
    assert 'semlink_request_seconds_count{route="/health/live",status="200"}' in http.get(f"{url}/metrics").text


@pytest.mark.parametrize(
    "change_state",
    [
        lambda client: client.push("classes-60"),
        lambda client: client.rollback(),
        lambda client: client.add_photos("mine", [("cat", CAT.read_bytes())]),
        lambda client: client.delete_gallery("samples"),
        lambda client: client.channel_defaults(snr_db=0),
    ],
    ids=["push", "rollback", "add_photos", "delete_gallery", "channel_defaults"],
)
def test_state_change_requires_the_token(deployment, change_state):
    with Client(deployment.url, deployment.basestation_url, token="wrong") as client, pytest.raises(UnauthorizedError):
        change_state(client)


def test_constellation_has_the_received_symbols(client, link):
    fields = {"text": SENTENCE * 20, "snr_db": 6, "seed": 1, "constellation": 1000}
    constellation = client.infer("text", **fields)["constellation"]
    assert_same_result(constellation, link.infer("text", **fields)["constellation"])
    noise_power = np.square(np.subtract(constellation["received"], constellation["sent"])).sum(1).mean()
    assert noise_power == pytest.approx(10**-0.6, rel=0.1)


def test_digital_baseline_uses_the_semantic_symbol_count(http):
    response = post_message(http, "digital", "text", text=SENTENCE)
    assert response["link"]["symbols"] == post_message(http, "infer", "text", text=SENTENCE)["link"]["symbols"]
    assert response["result"] == {"text": SENTENCE}


def test_digital_baseline_runs_the_task_on_the_received_source(http):
    assert post_message(http, "digital", "sentiment", text="A joy.", rate=64)["result"]["label"] == "positive"


@pytest.mark.parametrize(
    ("task_name", "fields", "reason_pattern"),
    [
        ("sentiment", {"text": "A joy."}, "does not fit"),
        ("vqa", {"text": "Why?", "image": CAT_BASE64}, "not the (photo|image)"),
    ],
    ids=["sentiment", "vqa"],
)
def test_digital_baseline_loses_a_source_that_exceeds_the_payload(http, task_name, fields, reason_pattern):
    assert re.search(reason_pattern, post_message(http, "digital", task_name, **fields)["lost"])
