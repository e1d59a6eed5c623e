"""A service process's lifecycle: settings, logging, serving, and graceful shutdown."""

import ctypes
import gc
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from semlink.auth import check_state_writable
from semlink.errors import InputError, SemlinkError, UnavailableError
from semlink.settings import Settings, read_settings

if TYPE_CHECKING:
    import fastapi
    import grpc
    import uvicorn

LARGE_FRAME_SYMBOL_COUNT = 10**6  # A larger frame takes enough memory to justify `trim_heap`.


def run_service(name: str, serve: Callable[[Settings], None]) -> None:
    from semlink.serving.telemetry import start_logging

    try:
        settings = read_settings()
        if settings.tls_ca and not settings.get_tls_files():
            raise InputError("a service that has SEMLINK_TLS_CA also needs SEMLINK_TLS_KEY and SEMLINK_TLS_CERT")
        check_state_writable(name, settings)
        start_logging(name, settings)
        if settings.exit_with_stdin:
            threading.Thread(target=exit_with_stdin, daemon=True).start()
        if torch := sys.modules.get("torch"):  # An engine has its own threads, and torch's would spin beside them.
            torch.set_num_threads(torch.get_num_threads() if settings.engine == "torch" else 1)
        serve(settings)
    except SemlinkError as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def serve_http(app: fastapi.FastAPI, settings: Settings, port: int) -> None:
    """Serve until SIGINT or SIGTERM, then let requests in flight finish."""
    import uvicorn

    from semlink.serving.http.protocol import make_server_config

    config = make_server_config(app, settings.host, port)
    config.timeout_graceful_shutdown = int(settings.grace_s)
    if settings.https:
        config.ssl_keyfile = settings.tls_key
        config.ssl_certfile = settings.tls_cert
    _finish_startup()
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again after a graceful shutdown.
        uvicorn.Server(config).run()


def start_metrics_server(host: str, port: int) -> uvicorn.Server:
    """Serve Prometheus metrics from a daemon thread."""
    import uvicorn
    from prometheus_client import make_asgi_app

    from semlink.serving.http.protocol import make_server_config

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UnavailableError(f"cannot listen on SEMLINK_METRICS_PORT {port}: {error.strerror}") from error
    config = make_server_config(make_asgi_app(), host, port)
    config.lifespan = "off"
    server = uvicorn.Server(config)
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    return server


def serve_grpc(server: grpc.Server, settings: Settings) -> None:
    """Wait for SIGINT or SIGTERM, then stop a started gRPC server gracefully. Its metrics need a port of their own."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    if settings.metrics_port:
        start_metrics_server(settings.host, settings.metrics_port)
    _finish_startup()
    while not stop_event.wait(0.2):  # Python runs a handler only when this thread wakes.
        pass
    server.stop(settings.grace_s).wait()


def trim_heap() -> None:
    """Return freed memory to the system, which glibc does not do for a fragmented heap."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _finish_startup() -> None:
    trim_heap()
    gc.freeze()  # Later collections skip the objects of the start-up.


def exit_with_stdin() -> None:
    """Exit when stdin closes. The parent holds its other end, so no child outlives the parent."""
    while os.read(0, 1024):
        pass
    os._exit(1)
