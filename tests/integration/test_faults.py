"""Service processes with replicas, which are killed, suspended and terminated.

All tests but the SIGTERM one share a deployment, and each restores its processes and components.
"""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from semlink import Client
from semlink.errors import ConflictError, DeadlineError, UnavailableError
from semlink.samples import FOLDER
from semlink.serving.grpc.connection import GrpcConnection
from semlink.serving.launcher import find_free_ports, launch_services
from semlink.settings import Settings
from tests.helpers.inputs import CAT, PERSON, SENTENCE
from tests.helpers.processes import open_grpc_channel, wait_until

RECEIVERS = ("receiver edge-1", "receiver edge-1 2")
CHANNELS = ("channel", "channel 2")
TOKEN = "secret"


@contextmanager
def start_deployment(log_path, replica_count):
    """Run the services with their output in `log_path`, which must end up without a traceback."""
    with (
        log_path.open("ab") as log_file,
        launch_services(
            *find_free_ports(2), replicas=replica_count, log=log_file, state=str(log_path.parent), token=TOKEN
        ) as services,
    ):
        yield services
    assert "Traceback" not in log_path.read_text()


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "log"


@pytest.fixture(scope="module")
def services(log_path):
    with start_deployment(log_path, replica_count=2) as replicated_services:
        yield replicated_services


@pytest.fixture(scope="module")
def provisioned_client(services):
    with Client(services.url, services.basestation_url, TOKEN) as http_client:
        http_client.push("detection", channel="ideal")
        http_client.add_photos("mine", [("cat", CAT.read_bytes())])
        yield http_client


@pytest.fixture
def client(provisioned_client):
    """A client of the shared deployment, once both receiver replicas have recovered from any earlier test."""
    wait_until_synced(provisioned_client)
    return provisioned_client


@pytest.fixture
def disposable_services(tmp_path):
    with start_deployment(tmp_path / "log", replica_count=1) as single_replica_services:
        yield single_replica_services


def read_log_records(log_path):
    lines = log_path.read_text().splitlines()
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def wait_until_logged_by_every_hop(log_path, request_id):
    def find_logging_services():
        return {record["service"] for record in read_log_records(log_path) if record.get("request_id") == request_id}

    wait_until(lambda: find_logging_services() == {"transmitter", "channel", "receiver"}, timeout_s=10)


def count_served_frames(log_path, services, process_name):
    pid = services.processes[process_name].pid
    return sum(record["pid"] == pid and record["message"] == "frame" for record in read_log_records(log_path))


def wait_until_serving(client, log_path, services, process_name):
    initial_count = count_served_frames(log_path, services, process_name)
    wait_until(
        lambda: client.infer("text", "a") and count_served_frames(log_path, services, process_name) > initial_count
    )


def wait_until_synced(client):
    wait_until(lambda: [receiver["synced"] for receiver in client.receivers()] == [True, True])


def read_metrics(base_url):
    """Return each sample's value, keyed by its name and label values."""
    families = text_string_to_metric_families(httpx.get(f"{base_url}/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def is_channel_serving(services, health_service=""):
    with open_grpc_channel(services.channel_address) as grpc_channel:
        request = health_pb2.HealthCheckRequest(service=health_service)
        response = health_pb2_grpc.HealthStub(grpc_channel).Check(request, timeout=20)
    return response.status == health_pb2.HealthCheckResponse.SERVING


def assert_path_is_unavailable(client, service_name):
    with pytest.raises(UnavailableError, match=service_name):
        client.infer("text", "a")
    with pytest.raises(UnavailableError, match=service_name):
        client.check_ready()


def wait_until_path_recovers(client, services):
    wait_until(lambda: client.infer("text", "a") and is_channel_serving(services), timeout_s=5)


@contextmanager
def generate_traffic(client):
    """Send requests that need the component and the gallery from several threads, and re-raise any failure."""
    stop_event = threading.Event()

    def send_requests(task_name, **fields):
        client.infer(task_name, **fields)
        while not stop_event.wait(0.02):
            client.infer(task_name, **fields)

    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(send_requests, "text", text=SENTENCE),
            executor.submit(send_requests, "detection", image=PERSON),
            executor.submit(send_requests, "retrieval", image=CAT, gallery="mine"),
        ]
        try:
            yield
        finally:
            stop_event.set()
    for future in futures:
        future.result()


@contextmanager
def suspend_processes(services, *process_names):
    for name in process_names:
        services.processes[name].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for name in process_names:
            services.processes[name].send_signal(signal.SIGCONT)


def test_request_id_is_logged_by_every_hop(services, client, log_path):
    response = httpx.post(f"{services.url}/v1/infer/text", json={"text": "a"}, headers={"X-Request-ID": "mine-1"})
    assert response.headers["x-request-id"] == "mine-1"
    wait_until_logged_by_every_hop(log_path, "mine-1")


def test_invalid_request_id_is_replaced(services):
    response = httpx.post(f"{services.url}/v1/infer/unknown", json={"text": "a"}, headers={"X-Request-ID": 'a"b'})
    assert response.status_code == 404
    assert response.headers["x-request-id"].isalnum()


def test_input_is_not_logged(services, client, log_path):
    url = f"{services.url}/v1/infer/text"
    assert httpx.post(url + "Zanzibar", json={"text": "Zanzibar"}).status_code == 404
    assert httpx.post(url, json={"text": "Zanzibar"}, headers={"X-Request-ID": "mine-2"}).status_code == 200
    wait_until_logged_by_every_hop(log_path, "mine-2")
    assert "Zanzibar" not in log_path.read_text()


def test_metrics_count_a_request(services, client):
    client.infer("sentiment", "Fine.", rate=7)  # No other test sends this task.
    metrics = read_metrics(services.url)
    assert metrics["semlink_symbols_total", "payload", "sentiment"] == 7
    assert [metrics["semlink_hop_seconds_count", hop, "sentiment"] for hop in ("encode", "channel", "decode")] == [
        1
    ] * 3
    assert metrics["semlink_queue_depth", "short"] == 0


def test_metrics_count_connected_receivers(services, client):
    assert read_metrics(services.basestation_url)["semlink_receivers_connected",] == 2


def test_metrics_name_the_model(services, link):
    common_keys = read_metrics(services.url).keys() & read_metrics(services.basestation_url).keys()
    assert [key[1] for key in common_keys if key[0] == "semlink_model_info"] == [link.model.digest]


def test_load_is_balanced_over_replicas(services, client, log_path):
    process_names = RECEIVERS + CHANNELS
    for name in process_names:
        wait_until_serving(client, log_path, services, name)
    initial_counts = {name: count_served_frames(log_path, services, name) for name in process_names}
    for _ in range(100):
        client.infer("text", "a")
    frame_counts = {
        name: count_served_frames(log_path, services, name) - initial_counts[name] for name in process_names
    }
    assert min(frame_counts.values()) > 20, frame_counts


def test_channel_defaults_are_fixed_with_replicas(client):
    with pytest.raises(ConflictError, match="replicas"):
        client.channel_defaults(snr_db=0)


def test_killed_replicas_lose_no_request_and_replacements_reconcile_before_serving(
    services, client, log_path, tmp_path
):
    (metrics_port,) = find_free_ports(1)
    services.service_settings[RECEIVERS[1]] |= {"state": str(tmp_path), "metrics_port": str(metrics_port)}
    killed_names = (RECEIVERS[1], CHANNELS[1])
    with generate_traffic(client):
        for name in killed_names:
            time.sleep(0.5)
            services.processes[name].kill()
            services.start(name)
        for name in killed_names:
            wait_until_serving(client, log_path, services, name)
    assert [receiver["components"] for receiver in client.receivers()] == [["detection"]] * 2
    assert ("semlink_frames_total", "200") in read_metrics(f"http://127.0.0.1:{metrics_port}")


def test_suspended_replica_loses_no_request_and_misses_no_gallery_update(services, client, log_path):
    with suspend_processes(services, RECEIVERS[0]), generate_traffic(client):
        client.add_photos("late", [("cat", CAT.read_bytes())])
    wait_until_synced(client)
    wait_until_serving(client, log_path, services, RECEIVERS[0])
    for _ in range(17):
        assert client.infer("retrieval", image=CAT, gallery="late")["result"]["matches"][0]["id"] == "cat"


def test_receiver_that_missed_a_push_installs_it_before_responding(services, client):
    with suspend_processes(services, *RECEIVERS):
        wait_until(lambda: not any(receiver["connected"] for receiver in client.receivers()))
        with pytest.raises(UnavailableError, match="edge-1"):
            client.push("classes-60")
    try:
        response = wait_until(lambda: client.infer("classification", image=FOLDER / "orange.png", seed=1))
        assert response["result"]["label"] == "orange"
    finally:
        wait_until_synced(client)
        client.rollback()


def test_suspended_receivers_make_the_channel_unready_but_live(services, client):
    with suspend_processes(services, *RECEIVERS):
        assert_path_is_unavailable(client, "receiver edge-1")
        assert not is_channel_serving(services)
        assert is_channel_serving(services, "live")
    wait_until_path_recovers(client, services)


def test_suspended_channels_make_the_transmitter_unready(services, client):
    with suspend_processes(services, *CHANNELS):
        assert_path_is_unavailable(client, "channel service")
    wait_until_path_recovers(client, services)


def test_call_that_gets_pings_but_no_response_exceeds_its_deadline(services):
    connection = GrpcConnection("channel service", services.channel_address, Settings(deadline_s=2))
    open_stream = connection.channel.stream_stream("/semlink.v1.Channel/Apply")
    close_event = threading.Event()
    try:
        with pytest.raises(DeadlineError, match="channel service"):
            connection.call(
                lambda **options: list(open_stream(iter(close_event.wait, True), **options)),
                connection.compute_timeout_s(),
            )
    finally:
        close_event.set()


def test_inference_continues_without_the_base_station(services, client):
    services.processes["basestation"].kill()
    try:
        with generate_traffic(client), pytest.raises(UnavailableError, match="base station"):
            client.receivers()
    finally:
        services.start("basestation")
    wait_until_synced(client)
    assert client.photo_ids("mine") == ["cat"]


def test_sigterm_lets_a_request_in_flight_finish(disposable_services):
    processes = disposable_services.processes
    receiver_process = psutil.Process(processes[RECEIVERS[0]].pid)
    with Client(disposable_services.url) as http_client, ThreadPoolExecutor() as executor:
        http_client.infer("image", image=CAT)  # After this warm-up, receiver CPU time means a request in flight.
        idle_cpu_s = receiver_process.cpu_times().user
        future = executor.submit(http_client.infer, "image", image=Image.open(CAT).resize((1600, 1200)))
        wait_until(lambda: receiver_process.cpu_times().user > idle_cpu_s + 0.15)
        for process in processes.values():
            process.terminate()
        assert "image" in future.result()["result"]
    assert {process.wait(30) for process in processes.values()} <= {0, -signal.SIGTERM}
