"""gRPC connections to in-process servers, through a rate-limiting proxy and a DNS server on loopback."""

import socket
import socketserver
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest

from semlink.errors import TooLargeError, UnavailableError
from semlink.protos import (
    basestation_pb2,
    basestation_pb2_grpc,
    channel_pb2,
    channel_pb2_grpc,
    receiver_pb2,
    receiver_pb2_grpc,
    wire_pb2,
)
from semlink.radio.settings import ChannelSettings, LinkOptions
from semlink.schemas import deadlines
from semlink.schemas.frames import FrameHeader
from semlink.schemas.requests import MAX_TEXT_CHARACTERS, Request
from semlink.serving.grpc import connection as connection_module
from semlink.serving.grpc import transport
from semlink.serving.grpc.channel_client import ChannelClient, OutgoingFrame
from semlink.serving.grpc.connection import GrpcConnection
from semlink.serving.grpc.server import start_server
from semlink.serving.launcher import find_free_ports
from semlink.settings import Settings
from semlink_channel.service import ChannelService
from semlink_transmitter.digital_baseline import check_fading_cost
from tests.helpers.processes import wait_until

CHUNK_BYTES = 4096
DNS_TYPE_A = 1


@pytest.fixture
def stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def short_ping_timeout(monkeypatch):
    for module in (transport, connection_module):
        monkeypatch.setattr(module, "PING_TIMEOUT_S", 1)


def start_grpc_server(stack, servicer, register, proto, port=None, host="127.0.0.1", **options):
    port = port or find_free_ports(1)[0]
    server = start_server(servicer, register, proto.DESCRIPTOR, Settings(grpc_host=host), port, lambda: None, **options)
    stack.callback(lambda: server.stop(None).wait())
    return server, port


def start_channel(stack, settings=None, **options):
    servicer = ChannelService(settings or Settings())
    return start_grpc_server(stack, servicer, channel_pb2_grpc.add_ChannelServicer_to_server, channel_pb2, **options)


def serve_in_thread(stack, server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return server


class Proxy(socketserver.ThreadingTCPServer):
    """Forwards at most `bytes_per_s` in each direction, and discards all data while `blackhole` is set."""

    daemon_threads = True

    def __init__(self, upstream_port, bytes_per_s):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.upstream_port = upstream_port
        self.bytes_per_s = bytes_per_s
        self.blackhole = False
        self.connection_count = 0

    def finish_request(self, client, _):
        self.connection_count += 1
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.upstream_port)) as upstream:
            threading.Thread(target=self.forward, args=[upstream, client], daemon=True).start()
            self.forward(client, upstream)

    def forward(self, source, destination):
        """Read eagerly into an unbounded queue, as a link with a deep buffer does."""

        def send(data):
            if not self.blackhole:
                time.sleep(len(data) / self.bytes_per_s)
                destination.sendall(data)

        with ThreadPoolExecutor(1) as sender, suppress(OSError):
            while data := source.recv(CHUNK_BYTES):
                sender.submit(send, data)
            if not self.blackhole:
                sender.submit(destination.shutdown, socket.SHUT_WR)


class DnsServer(socketserver.UDPServer):
    """Answers every A query with `addresses`, or with NXDOMAIN if there are none."""

    def __init__(self, addresses):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.addresses = addresses

    def format_target(self, port):
        return f"dns://127.0.0.1:{self.server_address[1]}/service.test.:{port}"

    def finish_request(self, request, client_address):
        query, server_socket = request
        question = query[12 : query.index(0, 12) + 5]
        addresses = self.addresses if int.from_bytes(question[-4:-2]) == DNS_TYPE_A else []
        header = query[:2] + struct.pack("!5H", 0x8180 if self.addresses else 0x8183, 1, len(addresses), 0, 0)
        records = [
            struct.pack("!3HIH", 0xC00C, DNS_TYPE_A, 1, 0, 4) + socket.inet_aton(address) for address in addresses
        ]
        server_socket.sendto(header + question + b"".join(records), client_address)


class StubReceiver(receiver_pb2_grpc.ReceiverServicer):
    """Records the deadline of a call, and responds after `delay_s`."""

    def __init__(self, name="", delay_s=0):
        self.name = name
        self.delay_s = delay_s

    def start(self, stack, **options):
        register = receiver_pb2_grpc.add_ReceiverServicer_to_server
        return start_grpc_server(stack, self, register, receiver_pb2, **options)

    def Describe(self, request, context):
        return wire_pb2.Offer(receiver=self.name)

    def Receive(self, chunks, context):
        self.received_bytes = sum(len(chunk.signal.samples) for chunk in chunks)
        self.time_remaining_s = context.time_remaining()
        time.sleep(self.delay_s)
        yield wire_pb2.AnswerChunk(result_json=b'"%s"' % self.name.encode())

    def ReceiveBatches(self, batches, context):
        for batch in batches:
            time.sleep(self.delay_s)
            answers = receiver_pb2.AnswerBatch()
            for _ in batch.frames:
                answers.outcomes.add(answer=wire_pb2.AnswerChunk(result_json=b'"%s"' % self.name.encode()))
            yield answers


def get_receiver_name(connection):
    stub = receiver_pb2_grpc.ReceiverStub(connection.channel)
    return connection.call_unary(stub.Describe, wire_pb2.Offer()).receiver


def upload(connection, byte_count):
    chunk = receiver_pb2.ReceivedChunk(signal=wire_pb2.Equalized(samples=bytes(byte_count)))
    stub = receiver_pb2_grpc.ReceiverStub(connection.channel)
    return connection.call(lambda **options: list(stub.Receive(iter([chunk]), **options)), 40)


def test_transfers_that_delay_pings_beyond_their_timeout_complete(stack, short_ping_timeout):
    """Each direction takes at least 3 s, which is more than the ping interval plus the timeout."""
    byte_count = 600_000
    uploader = StubReceiver()
    downloader = StubReceiver("x" * byte_count)
    proxies = [
        serve_in_thread(stack, Proxy(receiver.start(stack)[1], byte_count / 3)) for receiver in (uploader, downloader)
    ]
    connections = [GrpcConnection("receiver", proxy.address, Settings()) for proxy in proxies]
    with ThreadPoolExecutor() as pool:
        _, (downloaded,) = pool.map(upload, connections, [byte_count, 0])
    assert uploader.received_bytes == byte_count
    assert len(downloaded.result_json) == byte_count + 2


def test_blackholed_slow_link_fails_the_call_before_its_deadline(stack, short_ping_timeout):
    proxy = serve_in_thread(stack, Proxy(StubReceiver().start(stack)[1], 100_000))
    connection = GrpcConnection("receiver", proxy.address, Settings())
    with ThreadPoolExecutor() as pool:
        transfer = pool.submit(upload, connection, 5_000_000)
        wait_until(lambda: proxy.connection_count > 1, 30)
        time.sleep(0.5)
        proxy.blackhole = True
        with pytest.raises(UnavailableError, match="receiver"):
            transfer.result()


def test_a_name_is_resolved_again_while_the_resolver_backs_off(stack, monkeypatch):
    """The option stands in for gRPC's backoff, which takes minutes of failures to reach its maximum."""
    monkeypatch.setitem(transport._CLIENT_OPTIONS, "grpc.dns_min_time_between_resolutions_ms", 3_600_000)
    dns = serve_in_thread(stack, DnsServer(["127.0.0.1"]))
    old_server, port = StubReceiver("old").start(stack)
    connection = GrpcConnection("receiver", dns.format_target(port), Settings())
    assert get_receiver_name(connection) == "old"
    dns.addresses = []
    old_server.stop(None).wait()
    with pytest.raises(UnavailableError):
        get_receiver_name(connection)
    StubReceiver("new").start(stack, port=port, host="127.0.0.2")
    dns.addresses = ["127.0.0.2"]
    assert wait_until(lambda: get_receiver_name(connection), 30) == "new"


class StubBaseStation(basestation_pb2_grpc.BaseStationServicer):
    """Sends one update of `byte_count` bytes, and waits for the subscription to end."""

    def __init__(self, byte_count):
        self.update = basestation_pb2.Update(drop_gallery="x" * byte_count)
        self.ended = threading.Event()

    def Subscribe(self, statuses, context):
        context.add_callback(self.ended.set)
        yield self.update
        self.ended.wait(60)


@pytest.fixture
def subscription(stack, short_ping_timeout):
    """A subscription whose first update takes 5 s, which is more than the heartbeat timeout."""
    station = StubBaseStation(500_000)
    register = basestation_pb2_grpc.add_BaseStationServicer_to_server
    _, port = start_grpc_server(stack, station, register, basestation_pb2, replicated=False)
    proxy = serve_in_thread(stack, Proxy(port, 100_000))
    connection = GrpcConnection("base station", proxy.address, Settings())
    yield station, proxy, basestation_pb2_grpc.BaseStationStub(connection.channel).Subscribe(iter([]), timeout=60)


def test_a_subscription_survives_a_slow_link_and_both_ends_detect_its_loss(subscription):
    station, proxy, updates = subscription
    assert next(updates) == station.update
    assert not station.ended.is_set()
    proxy.blackhole = True
    assert station.ended.wait(30)
    assert updates.code() == grpc.StatusCode.CANCELLED


def transmit_text(stack, receiver, token_count, rate):
    settings = Settings(deadline_s=2, receivers={"edge-1": f"127.0.0.1:{receiver.start(stack)[1]}"})
    port = start_channel(stack, settings)[1]
    client = ChannelClient(Settings(deadline_s=2, channel_address=f"127.0.0.1:{port}"))
    symbols = np.ones(rate * token_count, np.complex64)
    header = FrameHeader("text", rate, (token_count,), "")
    (delivery,) = client.transmit_frames([OutgoingFrame(header, symbols, LinkOptions(), request_id="")])
    return delivery.decode_result.result


def test_batch_deadline_grows_with_the_token_count(stack):
    assert transmit_text(stack, StubReceiver("slow", delay_s=2.5), token_count=30_000, rate=4) == "slow"


def test_longest_text_deadline_is_between_its_decoding_time_and_the_client_timeout(stack):
    text = "😀" * MAX_TEXT_CHARACTERS
    token_count = len(text.encode())
    receiver = StubReceiver()
    transmit_text(stack, receiver, token_count, rate=4)
    assert token_count * 1e-2 < receiver.time_remaining_s < deadlines.estimate_request_time_s(Request(text=text))


def estimate_fading_time_s(**settings):
    return deadlines.estimate_fading_time_s(10**6, ChannelSettings(**settings))


def test_block_fading_adds_nothing_to_the_deadline():
    assert estimate_fading_time_s(channel="rayleigh") == 0


def test_fading_time_estimate_is_proportional_to_the_tap_draw_count():
    assert estimate_fading_time_s(channel="tdl-a", subcarriers=1, rx_antennas=4) == pytest.approx(
        288 * 4 * estimate_fading_time_s(channel="tdl-a")
    )


def test_digital_baseline_accepts_a_large_message_on_a_mimo_tdl_channel():
    check_fading_cost(300_000, ChannelSettings(channel="tdl-c", tx_antennas=4, rx_antennas=4))


@pytest.mark.parametrize(
    "expensive_settings",
    [{"channel": "tdl-c", "subcarriers": 1}, {"doppler_hz": 100, "tx_antennas": 16, "rx_antennas": 16}],
)
def test_digital_baseline_rejects_a_channel_that_is_too_expensive_to_probe(expensive_settings):
    with pytest.raises(TooLargeError, match="antennas"):
        check_fading_cost(10_000, ChannelSettings(**{"channel": "rayleigh"} | expensive_settings))
