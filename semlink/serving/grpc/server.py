"""Serving gRPC: limits, access, health checks, and error reporting."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from semlink.auth import check_api_key
from semlink.errors import InputError, SemlinkError, UnavailableError, sanitize_error
from semlink.io.files import read_file
from semlink.schemas.deadlines import STALL_TIMEOUT_S
from semlink.serving.grpc.connection import CODE_KEY, PARAMETER_KEY, STATUS_KEY
from semlink.serving.grpc.heartbeats import HeartbeatInterceptor
from semlink.serving.grpc.transport import LIVE, SLOW_LINK_PING_TIMEOUT_S, make_transport_options
from semlink.settings import Settings, format_address

_MAX_CONCURRENT_CALLS = 320
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 100,
    "grpc.server_handshake_timeout_ms": int(1000 * STALL_TIMEOUT_S),
}
_GRPC_STATUS_BY_HTTP_STATUS = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.OUT_OF_RANGE,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def start_server[Servicer](
    servicer: Servicer,
    register: Callable[[Servicer, grpc.Server], None],
    proto: FileDescriptor,
    settings: Settings,
    port: int,
    check_ready: Callable[[], object],
    *,
    replicated: bool = True,
) -> grpc.Server:
    """Serve `servicer`, with reflection and health checks. `check_ready` raises if the service is not ready.

    The base station is not `replicated`. Its clients are receivers, and it must detect a frozen one within seconds.
    """
    options = _OPTIONS | make_transport_options(SLOW_LINK_PING_TIMEOUT_S)
    interceptors: list[grpc.ServerInterceptor] = [_ApiKeyInterceptor(settings)] if settings.api_key else []
    if replicated:  # A client resolves a name again, and so finds new replicas, only when a connection ends.
        options["grpc.max_connection_age_ms"] = 30_000
    else:
        interceptors.append(HeartbeatInterceptor())
    server = grpc.server(
        ThreadPoolExecutor(
            2 * _MAX_CONCURRENT_CALLS
        ),  # A thread outlasts its call by a moment, and no call should wait for one.
        interceptors=interceptors,
        options=list(options.items()),
        maximum_concurrent_rpcs=_MAX_CONCURRENT_CALLS,
    )
    register(servicer, server)
    names = [service.full_name for service in proto.services_by_name.values()]
    health_pb2_grpc.add_HealthServicer_to_server(_HealthServicer(names, check_ready), server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = format_address(settings.grpc_host, port)
    tls_files = settings.get_tls_files()
    try:
        if tls_files:
            authority, key, certificate = map(read_file, tls_files)
            server.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)], authority, True))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        hint = ", or do SEMLINK_TLS_KEY and SEMLINK_TLS_CERT not match" if tls_files else ""
        raise UnavailableError(f"cannot listen on {address}: is the port in use{hint}?") from error
    server.start()
    return server


def peek_stream[Message](messages: Iterator[Message]) -> tuple[Message, Iterator[Message]]:
    """Return a stream's first message, and the whole stream."""
    for first in messages:
        return first, chain([first], messages)
    raise InputError("the signal is empty")


def get_metadata_value(context: grpc.ServicerContext, name: str) -> str:
    return str(dict(context.invocation_metadata()).get(name, ""))


@contextmanager
def report_errors(context: grpc.ServicerContext) -> Iterator[None]:
    """Abort the call with the status and code of any error in the block."""
    try:
        yield
    except grpc.RpcError:
        raise  # The client has disconnected.
    except Exception as error:
        _abort_call(context, sanitize_error(error, "service"))


def _abort_call(context: grpc.ServicerContext, error: SemlinkError) -> None:
    metadata = {STATUS_KEY: str(error.status), CODE_KEY: error.code, PARAMETER_KEY: error.parameter or ""}
    context.set_trailing_metadata(tuple(metadata.items()))
    context.abort(_GRPC_STATUS_BY_HTTP_STATUS.get(error.status, grpc.StatusCode.INTERNAL), str(error)[:1000])


class _ApiKeyInterceptor(grpc.ServerInterceptor):
    """Requires the API key, except for gRPC's health and reflection services."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        headers = dict(details.invocation_metadata)
        try:
            if not details.method.startswith("/grpc."):
                check_api_key(self._settings, headers.get("authorization"), headers.get("x-api-key"))
        except SemlinkError as error:
            key_error = error
            return grpc.stream_unary_rpc_method_handler(lambda _, context: _abort_call(context, key_error))
        return continuation(details)


class _HealthServicer(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """gRPC's health protocol. The library's servicer returns a stored status, and this one checks on each call."""

    def __init__(self, names: list[str], check_ready: Callable[[], object]) -> None:
        self._checks: dict[str, Callable[[], object]] = dict.fromkeys(["", *names], check_ready) | {LIVE: lambda: None}

    def Check(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> HealthCheckResponse:
        if request.service not in self._checks:
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return self._get_status(request.service)

    def Watch(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> Iterator[HealthCheckResponse]:
        previous_status = None
        while context.is_active():
            status = self._get_status(request.service)
            if status != previous_status:
                yield status
            previous_status = status
            time.sleep(0.5)

    def _get_status(self, name: str) -> HealthCheckResponse:
        if name not in self._checks:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        try:
            self._checks[name]()
        except SemlinkError:
            return HealthCheckResponse(status="NOT_SERVING")
        return HealthCheckResponse(status="SERVING")
