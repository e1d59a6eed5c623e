"""The HTTP stack that both services share, in process on loopback, with a stub in place of the model."""

import asyncio
import gc
import http.client
import json
import re
import socket
import threading
import tracemalloc
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import fastapi
import httpx
import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st

from semlink.errors import InputError
from semlink.schemas import deadlines
from semlink.schemas.requests import MAX_BODY_BYTES, Request
from semlink.serving.http.app import create_app
from semlink.serving.http.protocol import make_server_config
from semlink.serving.http.request_body import read_fields
from semlink.serving.launcher import find_free_ports
from semlink.serving.lifecycle import start_metrics_server
from semlink.settings import Settings
from semlink.utils.batching import map_with_errors
from semlink_transmitter.batcher import DynamicBatcher
from tests.helpers.processes import wait_until

TIMEOUT_S = 30
LARGE_SIZE = 20_000_000
FORM_TYPE = {"Content-Type": "multipart/form-data; boundary=B"}


@contextmanager
def run_stub_transmitter():
    """The task `blocked` waits for `release`, `rejected` fails in the encoder, and others echo the text."""
    release = threading.Event()

    def encode_message(message):
        task, request = message
        if task == "rejected":
            raise InputError("the encoder rejects this message")
        if task == "blocked":
            release.wait(TIMEOUT_S)
        return request.text

    batcher = DynamicBatcher(lambda messages: map_with_errors(encode_message, messages), lambda frames, _: frames, 1000)
    batcher.start()
    app = create_app("transmitter", Settings(), lambda: None)

    @app.post("/{task}")
    async def infer(task: str, request: fastapi.Request):
        fields = await read_fields(request, Request, check_admission=batcher.check_admission)
        return await batcher.submit(task, fields, "", request.receive)

    @app.get("/large")
    async def download():
        return fastapi.Response(bytes(LARGE_SIZE))

    @app.get("/slow")
    async def respond_slowly():
        await asyncio.sleep(3 * deadlines.STALL_TIMEOUT_S)

    (port,) = find_free_ports(1)
    server = uvicorn.Server(make_server_config(app, "127.0.0.1", port))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started, TIMEOUT_S)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=TIMEOUT_S) as client:
            connections = server.server_state.connections
            yield SimpleNamespace(port=port, client=client, batcher=batcher, release=release, connections=connections)
    finally:
        release.set()
        server.should_exit = True
        thread.join(TIMEOUT_S)
        batcher.close()


@pytest.fixture
def service():
    with run_stub_transmitter() as stub:
        yield stub


@pytest.fixture(scope="module")
def shared_client():
    with run_stub_transmitter() as stub:
        yield stub.client


@pytest.fixture
def short_stall_timeout(monkeypatch):
    monkeypatch.setattr(deadlines, "STALL_TIMEOUT_S", 0.3)


def format_head(path, content_length):
    return f"POST /{path} HTTP/1.1\r\nHost: a\r\nContent-Length: {content_length}\r\n\r\n".encode()


def format_request(path, text):
    body = json.dumps({"text": text}).encode()
    return format_head(path, len(body)) + body


def format_form(**fields):
    head = b'--B\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    return b"".join(head % name.encode() + value + b"\r\n" for name, value in fields.items()) + b"--B--"


def connect_and_send(port, data):
    client = socket.create_connection(("127.0.0.1", port), TIMEOUT_S)
    client.sendall(data)
    return client


def read_until_closed(client):
    data = bytearray()
    with suppress(ConnectionResetError):
        while chunk := client.recv(2**16):
            data += chunk
    return bytes(data)


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, json.loads(response.read())


@pytest.mark.parametrize(
    "data",
    [b"", b"POST /echo HTTP/1.1\r\nHo", format_head("echo", 9), format_head("echo", 9) + b"{"],
    ids=["nothing", "partial headers", "headers", "partial body"],
)
def test_a_stalled_request_is_closed(short_stall_timeout, service, data):
    with connect_and_send(service.port, data) as client:
        assert read_until_closed(client)[:12] in (b"", b"HTTP/1.1 422")


@pytest.mark.parametrize(
    "first_request", [format_request("echo", "a"), format_head("echo?a=b", 9)], ids=["keep-alive", "rejected body"]
)
def test_a_stall_after_a_response_is_closed(short_stall_timeout, service, first_request):
    """The extra byte cancels uvicorn's own keep-alive timer."""
    with connect_and_send(service.port, first_request) as client:
        read_response(client)
        client.sendall(b"P")
        assert read_until_closed(client) == b""


def test_trickling_headers_does_not_extend_the_timeout(short_stall_timeout, service):
    with connect_and_send(service.port, b"GET / HTTP/1.1\r\nHost: ") as client, pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(b"a"), TIMEOUT_S)


def test_a_client_that_does_not_read_its_response_is_closed(short_stall_timeout, service):
    with connect_and_send(service.port, b"GET /large HTTP/1.1\r\nHost: a\r\n\r\n") as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not service.connections, TIMEOUT_S)
        assert len(read_until_closed(client)) < LARGE_SIZE


def test_a_slow_handler_is_not_a_stall(short_stall_timeout, service):
    assert service.client.get("/slow").status_code == 200


@pytest.fixture(scope="module")
def metrics_port():
    (port,) = find_free_ports(1)
    server = start_metrics_server("127.0.0.1", port)
    yield port
    server.should_exit = True


def test_the_metrics_port_serves_metrics(metrics_port):
    assert "python_info" in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False).text


@pytest.mark.parametrize("data", [b"", b"GET /met", format_head("metrics", 9)], ids=["nothing", "partial", "headers"])
def test_the_metrics_port_closes_stalled_connections(short_stall_timeout, metrics_port, data):
    with connect_and_send(metrics_port, data) as client:
        assert read_until_closed(client) == b""


def test_a_half_closed_connection_gets_its_response(service):
    with connect_and_send(service.port, format_request("blocked", "hello")) as client:
        client.shutdown(socket.SHUT_WR)
        client.recv(1, socket.MSG_PEEK)  # The server has seen the FIN.
        service.release.set()
        response = read_until_closed(client)
    assert response.startswith(b"HTTP/1.1 200 OK\r\n")
    assert response.endswith(b'\r\n\r\n"hello"')


def test_pipelined_requests_before_a_half_close_all_get_responses(service):
    with connect_and_send(service.port, format_request("echo", "a") + format_request("echo", "b")) as client:
        client.shutdown(socket.SHUT_WR)
        assert read_until_closed(client).count(b"HTTP/1.1 200 OK\r\n") == 2


def test_a_closed_connection_frees_its_slot_in_the_queue(service):
    request = format_request("blocked", "a" * 20_000)
    with connect_and_send(service.port, request), connect_and_send(service.port, request):
        wait_until(
            lambda: len(service.connections) == 2 and service.batcher.count_pending_jobs("large") == 1, TIMEOUT_S
        )
    wait_until(lambda: not service.connections and service.batcher.count_pending_jobs("large") == 0, TIMEOUT_S / 2)


def test_a_full_queue_rejects_a_large_request_before_its_body(service):
    clients = [connect_and_send(service.port, format_request("blocked", "a" * 20_000)) for _ in range(30)]
    try:
        wait_until(lambda: service.batcher.count_pending_jobs("large") == 16, TIMEOUT_S)
        with connect_and_send(service.port, format_head("echo", LARGE_SIZE)) as client:
            assert read_response(client)[0] == 429
        assert service.client.post("/echo", json={"text": "short"}).json() == "short"
    finally:
        for client in clients:
            client.close()


def test_a_body_beyond_the_memory_budget_is_rejected_before_it_is_sent(service):
    with (
        connect_and_send(service.port, format_head("echo", 3 * LARGE_SIZE) + bytes(2 * LARGE_SIZE)),
        connect_and_send(service.port, format_head("echo", MAX_BODY_BYTES)) as client,
    ):
        assert read_response(client)[0] == 429


@pytest.mark.parametrize(
    ("task", "fields"),
    [
        ("rejected", {"image": "A" * 4_000_000}),
        ("echo", {"text": "a" * 4_000_000}),
        ("echo", {"image": "?" * 4_000_000}),
    ],
    ids=["by the encoder", "by a field's limit", "by a validator"],
)
def test_rejected_bodies_are_freed_without_garbage_collection(service, task, fields):
    body = json.dumps(fields).encode()
    request = format_head(task, len(body)) + body
    gc.disable()
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(10):
            with connect_and_send(service.port, request) as client:
                assert read_response(client)[0] == 422
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert min(sizes[-3:]) < max(sizes[:2]) + len(body)


@pytest.mark.parametrize("value", ["2", "auto"])
def test_uvicorn_ignores_web_concurrency(monkeypatch, value):
    monkeypatch.setenv("WEB_CONCURRENCY", value)
    with run_stub_transmitter() as service:
        assert service.client.get("/health/live").status_code == 200


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac-roman"])
def test_a_multipart_field_that_is_not_utf8_is_rejected(shared_client, encoding):
    response = shared_client.post("/echo", content=format_form(text="Grüße".encode(encoding)), headers=FORM_TYPE)
    assert response.status_code == 422
    assert re.search("'text'.*UTF-8", response.json()["detail"])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff"), min_size=1))
def test_a_multipart_field_keeps_any_utf8_text(shared_client, text):
    assert shared_client.post("/echo", content=format_form(text=text.encode()), headers=FORM_TYPE).json() == text


def test_every_truncation_of_a_multipart_form_is_rejected(shared_client):
    form = format_form(text=b"a", snr_db=b"-5")
    statuses = [
        shared_client.post("/echo", content=form[:end], headers=FORM_TYPE).status_code for end in range(len(form) + 1)
    ]
    assert statuses == [400] * len(form) + [200]
