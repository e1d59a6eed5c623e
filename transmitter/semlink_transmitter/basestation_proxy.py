"""Proxies the console's requests to the base station, so that the page has one origin."""

import re
import ssl
from typing import TYPE_CHECKING
from urllib.parse import quote

import fastapi
from fastapi.responses import Response

from semlink.errors import DeadlineError, NotFoundError, UnavailableError
from semlink.serving.http.request_body import limit_body
from semlink.settings import Settings

if TYPE_CHECKING:
    import httpx

_ALLOWED_ROUTES = re.compile(
    r"GET (components|receivers|pushes/\w+|galleries/samples/thumbnails/.+)|POST (pushes|rollbacks)"
)
_FORWARDED_REQUEST_HEADERS = (b"authorization", b"x-api-key")
_FORWARDED_RESPONSE_HEADERS = ("content-type", "retry-after")
_MAX_BODY_BYTES = 2**16

router = fastapi.APIRouter(include_in_schema=False)


class BaseStationProxy:
    """Forwards the caller's credentials, and never adds the transmitter's. httpx loads on the first request."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: httpx.AsyncClient | None = None

    async def forward_request(self, path: str, request: fastapi.Request) -> Response:
        import httpx

        if not _ALLOWED_ROUTES.fullmatch(f"{request.method} {path}") or ".." in path.split("/"):
            raise NotFoundError("the console does not proxy this route: send the request to the base station")
        headers = {name: value for name, value in request.headers.raw if name in _FORWARDED_REQUEST_HEADERS}
        headers[b"x-request-id"] = request.scope["request_id"].encode()
        body = await limit_body(request, _MAX_BODY_BYTES).body()
        self._client = self._client or self._create_client()
        try:
            response = await self._client.request(request.method, f"/v1/{quote(path)}", content=body, headers=headers)
        except httpx.TimeoutException:
            raise DeadlineError("the base station did not answer in time") from None
        except httpx.TransportError:
            raise UnavailableError("the base station is down or unreachable") from None
        response_headers = {
            name: value for name, value in response.headers.items() if name in _FORWARDED_RESPONSE_HEADERS
        }
        return Response(response.content, response.status_code, response_headers)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.aclose()

    def _create_client(self) -> httpx.AsyncClient:
        import httpx

        url = self._settings.basestation_url
        if not url:
            raise UnavailableError("the transmitter has no URL for the base station: set SEMLINK_BASESTATION_URL")
        verify = ssl.create_default_context(cafile=self._settings.tls_ca) if url.startswith("https") else False
        return httpx.AsyncClient(base_url=url, trust_env=False, verify=verify, timeout=self._settings.deadline_s)


@router.api_route("/station/v1/{path:path}", methods=["GET", "POST"])
async def proxy_request(path: str, request: fastapi.Request) -> Response:
    proxy: BaseStationProxy = request.app.state.basestation_proxy
    return await proxy.forward_request(path, request)
