"""How `Client` converts error responses and finds its token, with a mock HTTP transport."""

import httpx
import pytest

from semlink import Client
from semlink.errors import BusyError, InputError, NotFoundError, UnavailableError
from semlink.settings import Settings


@pytest.fixture
def send_request(monkeypatch):
    """Return a function that calls a `Client` method against a mock service, and returns the request it sent."""

    def call_client(outcome, method=Client.tasks, **client_options):
        requests = []

        def handle_request(_, request):
            requests.append(request)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle_request)
        with Client(**client_options) as client:
            method(client)
        return requests[0]

    return call_client


def delete_gallery(client):
    client.delete_gallery("mine")


def test_error_keeps_its_class_code_and_parameter(send_request):
    payload = {"detail": "Not Found", "code": "unknown_receiver", "parameter": "receiver"}
    with pytest.raises(NotFoundError) as raised:
        send_request(httpx.Response(404, json=payload))
    assert raised.value.to_payload() == payload


def test_busy_error_has_the_retry_delay(send_request):
    with pytest.raises(BusyError) as raised:
        send_request(httpx.Response(429, json={"detail": "full", "code": "busy"}, headers={"Retry-After": "7"}))
    assert raised.value.retry_after_s == 7


@pytest.mark.parametrize(
    ("outcome", "error_class", "expected_code"),
    [
        (httpx.Response(404, json={"detail": "no route", "code": "unknown_route"}), InputError, "wrong_service"),
        (httpx.Response(404, json={"detail": "no route"}), InputError, "wrong_service"),
        (httpx.Response(502, text="<html>"), UnavailableError, "wrong_service"),
        (httpx.Response(500, json=["detail"]), UnavailableError, "wrong_service"),
        (httpx.ConnectError("refused"), UnavailableError, "connection_failed"),
        (httpx.ReadTimeout("timed out"), UnavailableError, "deadline_exceeded"),
    ],
)
def test_transport_failure_has_a_code(send_request, outcome, error_class, expected_code):
    with pytest.raises(error_class) as raised:
        send_request(outcome)
    assert raised.value.code == expected_code


def test_missing_token_is_not_created(send_request, tmp_path):
    request = send_request(httpx.Response(200, json={}), delete_gallery, settings=Settings(state=tmp_path))
    assert "authorization" not in request.headers
    assert list(tmp_path.iterdir()) == []


def test_token_is_read_from_the_state_directory(send_request, tmp_path):
    (tmp_path / "token").write_text("stored-token-for-this-test\n")
    request = send_request(httpx.Response(200, json={}), delete_gallery, settings=Settings(state=tmp_path))
    assert request.headers["authorization"] == "Bearer stored-token-for-this-test"
