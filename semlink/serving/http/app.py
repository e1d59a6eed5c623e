"""What the two HTTP services share: errors as JSON, health checks and metrics."""

from collections.abc import Callable

import fastapi
import prometheus_client
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import Lifespan

from semlink import __version__
from semlink.errors import ErrorPayload, InputError, SemlinkError
from semlink.schemas.responses import HealthResponse
from semlink.serving.http.middleware import RequestMiddleware, build_error_response
from semlink.settings import Settings

# Marks a route as authenticated in OpenAPI. The route itself checks the token.
TOKEN = fastapi.Depends(HTTPBearer(auto_error=False, description="What `semlink token` prints."))
_ROUTING_ERROR_CODES = {404: "unknown_route", 405: "method_not_allowed"}


def create_app(
    service: str,
    settings: Settings,
    check_ready: Callable[[], object],
    lifespan: Lifespan[fastapi.FastAPI] | None = None,
) -> fastapi.FastAPI:
    """Return an app with the routes that every HTTP service has. `check_ready` raises if the service is not ready."""
    app = fastapi.FastAPI(
        title=f"semlink {service}",
        version=__version__,
        redoc_url=None,
        lifespan=lifespan,
        responses={"4XX": {"model": ErrorPayload}, "5XX": {"model": ErrorPayload}},
        # FastAPI's OpenTelemetry logs would include error messages, which may quote the input.
        telemetry={"auto_configure": False, "logs": False, "tracing": False, "metrics": False},
    )
    app.add_middleware(RequestMiddleware, service=service, settings=settings)

    @app.exception_handler(SemlinkError)
    async def handle_semlink_error(_: fastapi.Request, error: SemlinkError) -> Response:
        return build_error_response(error)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_parameter(_: fastapi.Request, error: RequestValidationError) -> Response:
        message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
        return build_error_response(InputError(message))

    @app.exception_handler(HTTPException)
    async def handle_framework_error(_: fastapi.Request, error: HTTPException) -> Response:
        payload = ErrorPayload(detail=error.detail, code=_ROUTING_ERROR_CODES.get(error.status_code, InputError.code))
        return JSONResponse(payload, error.status_code, error.headers)

    @app.get("/health/live")
    async def get_liveness() -> HealthResponse:
        return {"status": "live"}

    @app.get("/health/ready")
    def get_readiness() -> HealthResponse:
        check_ready()
        return {"status": "ready"}

    @app.get("/metrics", response_class=fastapi.responses.PlainTextResponse)
    async def get_metrics() -> Response:
        return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app
