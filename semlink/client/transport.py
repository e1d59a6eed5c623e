"""Sends HTTP requests to one service, and converts failures to semlink errors."""

from json import JSONDecodeError
from typing import Any
from urllib.parse import quote

import httpx

from semlink.client.base import check_string
from semlink.errors import BusyError, DeadlineError, InputError, NotFoundError, UnavailableError, restore_error

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT_S = 90
_CONNECT_TIMEOUT_S = 5


class ServiceTransport:
    """The service at `url`. `timeout_s`, if set, overrides each request's default timeout."""

    def __init__(self, service_name: str, url: httpx.URL, http_client: httpx.Client, timeout_s: float | None) -> None:
        self._service_name = service_name
        self._base_url = str(url).rstrip("/")
        self._http_client = http_client
        self._timeout_s = timeout_s

    def send_request(
        self,
        method: str,
        *path: str,
        root: str = "v1",
        default_timeout_s: float = DEFAULT_TIMEOUT_S,
        **httpx_options: Any,
    ) -> Any:
        """Return the response's parsed JSON, or the bytes of a JPEG. Each item of `path` is one URL segment."""
        segments = [quote(check_string(segment, "a name or id"), safe="").replace(".", "%2E") for segment in path]
        url = "/".join([self._base_url, root, *segments])
        timeout = httpx.Timeout(self._timeout_s or default_timeout_s, connect=_CONNECT_TIMEOUT_S)
        try:
            response = self._http_client.request(method, url, timeout=timeout, **httpx_options)
        except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
            raise DeadlineError(f"the {self._service_name} at {self._base_url} did not answer in time") from error
        except httpx.TransportError as error:
            raise UnavailableError(
                f"cannot reach the {self._service_name} at {self._base_url} ({error}): is `semlink up` running?",
                code="connection_failed",
            ) from error
        try:
            return self._parse_response(url, response)
        except JSONDecodeError, KeyError, TypeError:
            raise UnavailableError(
                f"{url} returned status {response.status_code}, with a body that is not from semlink's "
                f"{self._service_name}",
                code="wrong_service",
            ) from None

    def _parse_response(self, url: str, response: httpx.Response) -> Any:
        if response.is_success:
            return response.content if response.headers.get("content-type") == "image/jpeg" else response.json()
        payload = response.json()
        detail = str(payload["detail"])
        code = payload.get("code")
        if response.status_code == NotFoundError.status and code in (None, "unknown_route"):
            raise InputError(
                f"{url} does not exist ({detail}): is {self._base_url} really the {self._service_name}?",
                code="wrong_service",
            )
        error = restore_error(response.status_code, detail, code, payload.get("parameter"))
        retry_after = response.headers.get("retry-after", "")
        if isinstance(error, BusyError) and retry_after.isdigit():
            error.retry_after_s = int(retry_after)
        raise error


def parse_url(url: str) -> httpx.URL:
    try:
        parsed_url = httpx.URL(url)
    except (httpx.InvalidURL, TypeError) as error:
        raise InputError(f"{url!r} is not a URL: {error}") from error
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
        raise InputError(f"{url!r} is not a URL such as {DEFAULT_URL}")
    return parsed_url
