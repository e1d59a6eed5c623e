"""`StreamPool` against an in-process echo server."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from semlink.errors import DeadlineError, UnavailableError
from semlink.serving.grpc.connection import GrpcConnection
from semlink.serving.grpc.stream_pool import StreamPool
from semlink.serving.launcher import find_free_ports
from semlink.settings import Settings
from tests.helpers.processes import wait_until

TIMEOUT_S = 9


class EchoServer:
    """Echoes every request except b"ignore", and counts the streams that clients open."""

    def __init__(self):
        (port,) = find_free_ports(1)
        self.address = f"127.0.0.1:{port}"
        self.stream_count = 0

    def start(self):
        methods = {"Echo": grpc.stream_stream_rpc_method_handler(self._echo_requests)}
        self._server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("test", methods)])
        self._server.add_insecure_port(self.address)
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def _echo_requests(self, requests, context):
        self.stream_count += 1
        return (request for request in requests if request != b"ignore")


@pytest.fixture
def server():
    echo_server = EchoServer()
    echo_server.start()
    yield echo_server
    echo_server.stop()


@pytest.fixture
def pool(server):
    """A pool with one idle stream."""
    connection = GrpcConnection("echo", server.address, Settings())
    stream_pool = StreamPool(connection, connection.channel.stream_stream("/test/Echo"))
    assert stream_pool.call(b"first", TIMEOUT_S) == b"first"
    return stream_pool


def test_sequential_calls_share_one_stream(server, pool):
    assert pool.call(b"second", TIMEOUT_S) == b"second"
    assert server.stream_count == 1


def test_timeout_fails_only_its_own_call(pool):
    with pytest.raises(DeadlineError, match="echo"):
        pool.call(b"ignore", 0.1)
    assert pool.call(b"next", TIMEOUT_S) == b"next"


def test_pool_reconnects_after_a_server_restart(server, pool):
    server.stop()
    server.start()
    assert wait_until(lambda: pool.call(b"next", TIMEOUT_S), 5) == b"next"


def test_stopped_server_is_unavailable(server, pool):
    server.stop()
    with pytest.raises(UnavailableError, match="echo") as raised:
        pool.call(b"next", TIMEOUT_S)
    assert raised.value.code == "unavailable"
