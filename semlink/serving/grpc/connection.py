"""Calls to another service over gRPC: replicas, deadlines, retries, and errors that keep their class and code."""

import ipaddress
import re
import time
from collections.abc import Callable
from typing import Any, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from semlink.errors import (
    BusyError,
    DeadlineError,
    InputError,
    SemlinkError,
    TooLargeError,
    UnavailableError,
    restore_error,
)
from semlink.serving.grpc.transport import PING_TIMEOUT_S, Connection, assume_slow_link
from semlink.settings import Settings

# Keys of the trailing metadata of an error.
STATUS_KEY = "semlink-status"
CODE_KEY = "semlink-code"
PARAMETER_KEY = "semlink-parameter"
DEADLINE_MARGIN_S = 1.0  # An upstream call ends this much sooner, so that a timeout names the right service.
_MAX_ATTEMPT_COUNT = 3
_MAX_UNARY_TIMEOUT_S = 10.0


class GrpcConnection:
    """`addresses` is one HOST:PORT, whose name may resolve to many replicas, or a comma-separated list of IP:PORT."""

    def __init__(self, service: str, addresses: str, settings: Settings) -> None:
        self.service = service
        self._base_timeout_s = settings.deadline_s
        self.unary_timeout_s = min(_MAX_UNARY_TIMEOUT_S, settings.deadline_s)  # For calls that do no inference.
        self.metadata = (("x-api-key", settings.api_key),) if settings.api_key else ()
        target = _build_target(service, addresses)
        self.is_single_server = bool(re.fullmatch(r"[\d.]+:\d+", target))
        uses_dns = not (self.is_single_server or target.startswith(("ipv4:", "ipv6:", "[")))
        self.channel = cast(grpc.Channel, Connection(target, settings, uses_dns=uses_dns))

    def compute_timeout_s(self, work_s: float = 0.0) -> float:
        """Return a call's timeout, given the estimate `work_s` from `semlink.schemas.deadlines`."""
        return self._base_timeout_s + work_s

    def call[Reply](self, attempt: Callable[..., Reply], timeout_s: float, authorization: str | None = None) -> Reply:
        """Call `attempt` with gRPC's `timeout` and `metadata`. It must be idempotent.

        If the connection is lost, it is retried, on another replica if there is one. A ping timeout means a dead
        peer or a slow link. The retry tells them apart: only a live peer completes a new connection's handshake.
        """
        deadline = time.monotonic() + timeout_s
        metadata = self.metadata if authorization is None else (*self.metadata, ("authorization", authorization))
        attempt_count = 0
        is_slow_link = False
        while True:
            start_time = time.monotonic()
            try:
                with assume_slow_link(is_slow_link):
                    return attempt(timeout=deadline - start_time, metadata=metadata)
            except grpc.RpcError as error:
                is_slow_link = error.code() == grpc.StatusCode.UNAVAILABLE and (
                    time.monotonic() - start_time >= PING_TIMEOUT_S or "ping" in (error.details() or "")
                )
                attempt_count += 1
                if reported_error := self.parse_error(error):
                    raise reported_error from None
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED or time.monotonic() >= deadline:
                    raise DeadlineError(f"the {self.service} did not answer in time") from None
                if attempt_count == _MAX_ATTEMPT_COUNT:
                    cause = "TLS failed" if "ssl" in (error.details() or "").lower() else error.code().name
                    raise UnavailableError(f"the {self.service} is down or cannot be reached ({cause})") from None

    def call_unary[Reply](self, method: Callable[..., Reply], request: Any, timeout_s: float | None = None) -> Reply:
        return self.call(lambda **options: method(request, **options), timeout_s or self.unary_timeout_s)

    def check_health(self, name: str = "", timeout_s: float | None = None) -> None:
        method = health_pb2_grpc.HealthStub(self.channel).Check
        status = self.call_unary(method, health_pb2.HealthCheckRequest(service=name), timeout_s).status
        if status != health_pb2.HealthCheckResponse.SERVING:
            raise UnavailableError(f"the {self.service} runs, but is not ready: a service that it needs is down")

    def parse_error(self, error: grpc.RpcError) -> SemlinkError | None:
        """Return the error that the service reported, or None if it did not respond."""
        metadata = {item.key: str(item.value) for item in error.trailing_metadata() or ()}
        details = error.details() or ""
        if STATUS_KEY in metadata:
            return restore_error(
                int(metadata[STATUS_KEY]), details, metadata.get(CODE_KEY), metadata.get(PARAMETER_KEY)
            )
        if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
            return None
        if "larger than max" in details:  # gRPC uses this status both for size and for concurrency limits.
            return TooLargeError(f"the message is too large for the {self.service}")
        return BusyError(f"the {self.service} is at its limit of concurrent calls: try again shortly")


def _build_target(service: str, addresses: str) -> str:
    replicas = [address.strip() for address in addresses.split(",")]
    if len(replicas) == 1:
        return replicas[0]
    try:
        (version,) = {ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).version for address in replicas}
    except ValueError:
        raise InputError(
            f"the {service}'s replicas are {addresses}: list IP addresses of one version, or give them one DNS name"
        ) from None
    return f"ipv{version}:{','.join(replicas)}"
