"""`semlink up`: startup, memory, listening addresses, service failures and shutdown."""

import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import psutil
import pytest

from semlink import Client
from semlink.serving.launcher import find_free_ports
from tests.helpers.inputs import INPUTS
from tests.helpers.processes import build_command, run_cli

EXIT_TIMEOUT_S = 20


@dataclass(frozen=True)
class Launcher:
    process: subprocess.Popen
    port: int
    services: dict[str, psutil.Process]


def find_adjacent_free_ports():
    """Return the first of two consecutive free ports."""
    while True:
        (port,) = find_free_ports(1)
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port


@contextmanager
def run_up_command():
    port = find_adjacent_free_ports()
    with subprocess.Popen(build_command("up", "--port", port), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready" in line for line in process.stdout)
            services = {child.cmdline()[-1]: child for child in psutil.Process(process.pid).children()}
            yield Launcher(process, port, services)
        finally:
            process.send_signal(signal.SIGINT)


def list_surviving_services(launcher, timeout_s):
    _, alive = psutil.wait_procs(launcher.services.values(), timeout_s)
    return [service for service in alive if service.status() != psutil.STATUS_ZOMBIE]


class TestRunningServices:
    @pytest.fixture(scope="class")
    @classmethod
    def launcher(cls):
        """Services that have run every task. The class scope stops them before other tests start theirs."""
        with run_up_command() as launcher, Client(f"http://127.0.0.1:{launcher.port}") as client:
            for task_name, inputs in INPUTS.items():
                client.infer(task_name, **inputs)
            yield launcher

    def test_four_services_are_started(self, launcher):
        assert launcher.services.keys() == {"transmitter", "channel", "receiver", "basestation"}

    def test_total_memory_is_bounded(self, launcher):
        # The proportional set size counts shared pages once. Summed RSS counts torch's CUDA libraries three times.
        assert sum(service.memory_full_info().pss for service in launcher.services.values()) < 2.5e9

    def test_services_bind_only_to_loopback(self, launcher):
        connections = [connection for service in launcher.services.values() for connection in service.net_connections()]
        assert {connection.laddr.ip.removeprefix("::ffff:") for connection in connections} == {"127.0.0.1"}

    def test_port_in_use_is_reported(self, launcher):
        assert f"port {launcher.port}" in run_cli("up", "--port", launcher.port).stderr


def test_killed_services_are_named_and_sigint_stops_the_others():
    with run_up_command() as launcher:
        url = f"http://127.0.0.1:{launcher.port}"
        for name in ("receiver", "channel"):
            launcher.services[name].kill()
            launcher.services[name].wait(10)
            infer_response = httpx.post(f"{url}/v1/infer/text", json={"text": "a"}, trust_env=False)
            health_response = httpx.get(f"{url}/health/ready", trust_env=False)
            for response in (infer_response, health_response):
                assert response.status_code == 503
                assert name in response.json()["detail"]
        launcher.process.send_signal(signal.SIGINT)
        assert launcher.process.wait(EXIT_TIMEOUT_S) == 0
    assert list_surviving_services(launcher, timeout_s=0) == []


def test_services_exit_when_the_launcher_is_killed():
    with run_up_command() as launcher:
        launcher.process.kill()
        assert launcher.process.wait(EXIT_TIMEOUT_S) == -signal.SIGKILL
    assert list_surviving_services(launcher, timeout_s=5) == []
