"""The serving baseline: LitServe around the same weights, channel and batching code, in eager float32 PyTorch."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from typing import Any

import httpx
import litserve

from semlink.errors import UnavailableError
from semlink.schemas.requests import SAMPLE_GALLERY, Request
from semlink.serving.launcher import find_free_ports
from semlink.utils.batching import unwrap_result

type TaskRequest = tuple[str, Request]

_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class LitServeConfig:
    worker_count: int
    max_batch_size: int
    batch_timeout_ms: int = 0

    def __str__(self) -> str:
        noun = "worker" if self.worker_count == 1 else "workers"
        return f"{self.worker_count} {noun}, batches of {self.max_batch_size}"


class LinkApi(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        # Only workers import torch, so that it does not inflate the baseline's startup time and memory.
        from semlink.inference.link import Link
        from semlink.serving.warmup import warm_up_receiver, warm_up_transmitter

        self.link = Link()
        warm_up_transmitter(self.link.transmitter)
        warm_up_receiver(self.link.model)
        self.link.load_sample_gallery(SAMPLE_GALLERY)

    def decode_request(self, request: dict[str, Any]) -> TaskRequest:
        task_name = request.pop("task")
        return task_name, Request(**request)

    def batch(self, inputs: list[TaskRequest]) -> list[TaskRequest]:
        return inputs

    def predict(self, inputs: TaskRequest | list[TaskRequest]) -> object:
        """LitServe passes a list only if batching is enabled."""
        if isinstance(inputs, list):
            return [unwrap_result(outcome) for outcome in self.link.infer_batch(inputs)]
        return unwrap_result(self.link.infer_batch([inputs])[0])


@contextmanager
def run_litserve(config: LitServeConfig, core_count: int) -> Iterator[tuple[str, int]]:
    """Start a server whose workers share `core_count` cores equally. Yield its URL and process id."""
    (port,) = find_free_ports(1)
    thread_count = max(1, core_count // config.worker_count)
    environment = os.environ | {"SEMLINK_ENGINE": "torch", "OMP_NUM_THREADS": str(thread_count)}
    command = [sys.executable, "-P", "-m", __name__, str(port), *map(str, astuple(config))]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while process.poll() is None and not _is_ready(port):
                time.sleep(_POLL_INTERVAL_S)
            if process.returncode is not None:
                raise UnavailableError(f"LitServe exited with code {process.returncode} during startup: see stderr")
            yield f"http://127.0.0.1:{port}/predict", process.pid
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False).is_success
    return False


def _run_server(port: int, config: LitServeConfig) -> None:
    api = LinkApi(max_batch_size=config.max_batch_size, batch_timeout=config.batch_timeout_ms / 1000)
    server = litserve.LitServer(
        api, accelerator="cpu", devices=1, workers_per_device=config.worker_count, timeout=False, fast_queue=True
    )
    server.run("127.0.0.1", port, num_api_servers=1, log_level="error", generate_client_file=False)


if __name__ == "__main__":
    _run_server(int(sys.argv[1]), LitServeConfig(*map(int, sys.argv[2:])))
