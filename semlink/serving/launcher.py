"""Runs the four services as child processes on this machine."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO

from semlink.client.http import Client
from semlink.errors import SemlinkError, UnavailableError
from semlink.settings import PREFIX, read_settings

SERVICES = ("transmitter", "channel", "receiver", "basestation")
_ALLOCATOR_VARIABLES = {"MALLOC_ARENA_MAX": "1"}  # Otherwise glibc retains freed memory in an arena for each thread.


def build_service_command(service: str) -> list[str]:
    """Return a service's command line. -P keeps modules in the working directory from shadowing installed ones."""
    return [sys.executable, "-P", "-m", "semlink.serving", service]


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@dataclass
class LocalDeployment:
    """The processes that `launch_services` started. Replicas after the first have a number after their name."""

    url: str
    basestation_url: str
    channel_address: str
    common_settings: dict[str, str]
    log: IO[bytes] | None
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)
    service_settings: dict[str, dict[str, str]] = field(default_factory=dict)

    def start(self, name: str, **overrides: str) -> None:
        """Start the service that `name` begins with. A restart reuses the `overrides` of its first start."""
        settings = self.common_settings | self.service_settings.setdefault(name, overrides)
        if name in self.processes:
            self.processes[name].communicate()
        variables = {PREFIX + key.upper(): value for key, value in settings.items()}
        # In its own session, a child does not get the terminal's SIGINT, so only the launcher stops it.
        self.processes[name] = subprocess.Popen(
            build_service_command(name.split()[0]),
            env=_ALLOCATOR_VARIABLES | dict(os.environ) | variables,
            stdin=subprocess.PIPE,
            stdout=self.log or sys.__stderr__,
            stderr=self.log,
            start_new_session=True,
        )

    def get_exit_codes(self) -> dict[str, int]:
        """Return the exit code of each process that has exited."""
        return {name: process.returncode for name, process in self.processes.items() if process.poll() is not None}

    def wait_until_ready(self) -> None:
        api_key = self.common_settings.get("api_key")
        with Client(self.url, self.basestation_url, timeout_s=15, api_key=api_key) as client:
            while not (exit_codes := self.get_exit_codes()):
                with suppress(UnavailableError, OSError):
                    if self._is_ready(client):
                        return
                time.sleep(0.1)
        raise SemlinkError(f"the {' and '.join(exit_codes)} stopped while starting: the cause is printed above")

    def _is_ready(self, client: Client) -> bool:
        for name, settings in self.service_settings.items():
            port = settings.get(f"{name.split()[0]}_port")
            if port:
                socket.create_connection(("127.0.0.1", int(port)), 1).close()
        receiver_count = sum(name.startswith("receiver") for name in self.service_settings)
        receiver_names = [row["name"] for row in client.receivers() if row["synced"] or row["problem"]]
        return len(receiver_names) == receiver_count and all(client.tasks(name) for name in receiver_names)


@contextmanager
def launch_services(
    port: int,
    basestation_port: int,
    receivers: int = 1,
    channel_port: int | None = None,
    *,
    replicas: int = 1,
    log: IO[bytes] | None = None,
    **overrides: str,
) -> Iterator[LocalDeployment]:
    """Start the services with the settings `overrides`, wait until they are ready, and stop them all on exit.

    The channel and each receiver run `replicas` times. Only the two HTTP services listen on SEMLINK_HOST.
    """
    settings = read_settings()
    _check_port_free(settings.host, port)
    _check_port_free(settings.host, basestation_port)
    _check_port_free("127.0.0.1", channel_port or 0)
    candidate_ports = find_free_ports((receivers + 1) * replicas + 4)
    reserved_ports = (port, basestation_port, channel_port)
    spare_ports = [str(candidate) for candidate in candidate_ports if candidate not in reserved_ports]
    channel_ports = [str(channel_port or spare_ports.pop()), *(spare_ports.pop() for _ in range(replicas - 1))]
    receiver_ports = {f"edge-{index + 1}": [spare_ports.pop() for _ in range(replicas)] for index in range(receivers)}
    common_settings = overrides | {
        "transmitter_port": str(port),
        "basestation_port": str(basestation_port),
        "basestation_url": settings.get_local_url(basestation_port),
        "channel_address": ",".join(f"127.0.0.1:{replica_port}" for replica_port in channel_ports),
        "subscription_port": spare_ports[0],
        "subscription_address": f"127.0.0.1:{spare_ports[0]}",
        "receivers": ",".join(
            f"{name}=127.0.0.1:{replica_port}" for name, ports in receiver_ports.items() for replica_port in ports
        ),
        "grpc_host": "127.0.0.1",
        "metrics_port": "",
        "exit_with_stdin": "1",
    }
    deployment = LocalDeployment(
        url=settings.get_local_url(port),
        basestation_url=common_settings["basestation_url"],
        channel_address=f"127.0.0.1:{channel_ports[0]}",
        common_settings=common_settings,
        log=log,
    )
    channel_overrides = {"fixed_defaults": "1"} if replicas > 1 else {}
    try:
        deployment.start("transmitter")
        deployment.start("basestation")
        for index in range(replicas):
            suffix = f" {index + 1}" if index else ""
            deployment.start(f"channel{suffix}", channel_port=channel_ports[index], **channel_overrides)
            for name, ports in receiver_ports.items():
                deployment.start(f"receiver {name}{suffix}", receiver_name=name, receiver_port=ports[index])
        deployment.wait_until_ready()
        yield deployment
    finally:
        _stop_processes(deployment.processes, settings.grace_s)


def _check_port_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}): choose another port", parameter="port"
        ) from error


def _stop_processes(processes: dict[str, subprocess.Popen[bytes]], grace_s: float) -> None:
    """Stop the HTTP services first, because their requests in flight need the others. An interrupt kills all."""
    deadline = time.monotonic() + grace_s
    try:
        for services in (("transmitter", "basestation"), ("channel", "receiver")):
            group = [process for name, process in processes.items() if name.startswith(services)]
            for process in group:
                process.terminate()
            for process in group:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in processes.values():
            process.kill()
            process.communicate()
