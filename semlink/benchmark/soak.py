"""A soak test: mixed requests and digital pushes while services are killed. Every response is replayed in-process."""

import base64
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, Queue
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import psutil
from tqdm import tqdm

from semlink.benchmark.cases import BenchmarkCase, generate_cases
from semlink.benchmark.equivalence import are_results_equivalent
from semlink.client.http import Client
from semlink.errors import SemlinkError
from semlink.inference.link import Link
from semlink.schemas.responses import InferResponse
from semlink.serving.launcher import LocalDeployment, find_free_ports, launch_services

type _Action = Callable[[np.random.Generator], None]
type _InferArguments = dict[str, Any]

_CLIENT_COUNT = 3
_CLIENT_TIMEOUT_S = 45
_TOKEN = "soak"
_CHANNEL_OPTIONS: list[_InferArguments] = [
    {},
    {"channel": "rayleigh"},
    {"channel": "rician", "rx_antennas": 2, "csi": "pilots"},
]
# The first replica of each service is never killed, so that a memory leak accumulates. The base station has no replica,
# so it is killed only in the first third of the run.
_KILLED_REPLICAS = ("transmitter 2", "channel 2", "receiver edge-1 2")
_PUSHED_COMPONENTS = ("classes-60", "detection")
_MAX_MEMORY_GROWTH = 0.05


class SoakReport(TypedDict):
    """An event count is absent if it is 0. `memory_mb` holds median RSS in the run's third and fourth quarters."""

    replayed: NotRequired[int]
    wrong: NotRequired[int]
    failed: NotRequired[int]
    unknown_task: NotRequired[int]
    updates: NotRequired[int]
    interrupted_updates: NotRequired[int]
    kills: NotRequired[int]
    slowest_s: float
    memory_mb: dict[str, tuple[int, int]]
    problems: list[str]


class SoakTest:
    """Runs on a deployment that it starts. `pause_s` is each client's mean delay between requests."""

    def __init__(self, minutes: float, pause_s: float, seed: int) -> None:
        self._duration_s = 60 * minutes
        self._pause_s = pause_s
        self._seed = seed
        self._link = Link()
        for name in _PUSHED_COMPONENTS:
            self._link.install(name)
        self._components = {component.metadata.name: component for component in self._link.receiver.components.values()}
        self._replay_queue = Queue[tuple[_InferArguments, InferResponse]]()
        self._event_counts = Counter[str]()
        self._problems: list[str] = []
        self._start_time = 0.0
        self._max_latency_s = 0.0
        self._is_stopping = False

    def run(self) -> SoakReport:
        with ExitStack() as stack:
            deployment, clients = _start_deployment(stack)
            actions: list[_Action] = [
                *[partial(self._send_request, clients, self._generate_cases())] * _CLIENT_COUNT,
                partial(self._push_or_roll_back, clients[0]),
                partial(self._kill_service, deployment),
            ]
            pool = stack.enter_context(ThreadPoolExecutor(len(actions)))
            self._start_time = time.monotonic()
            workers = [pool.submit(self._repeat_action, action, index) for index, action in enumerate(actions)]
            try:
                memory_mb = self._monitor_run(deployment, workers)
            finally:
                self._is_stopping = True
            for worker in workers:
                worker.result()
            self._problems += [f"the {name} exited unexpectedly" for name in deployment.get_exit_codes()]
        for name, (earlier_mb, later_mb) in memory_mb.items():
            if later_mb > (1 + _MAX_MEMORY_GROWTH) * earlier_mb:
                self._problems.append(f"the memory of the {name} grew from {earlier_mb} MB to {later_mb} MB")
        summary: SoakReport = {
            "slowest_s": round(self._max_latency_s, 2),
            "memory_mb": memory_mb,
            "problems": self._problems,
        }
        return cast(SoakReport, {**self._event_counts, **summary})

    def _generate_cases(self) -> list[BenchmarkCase]:
        rng = np.random.default_rng(self._seed)
        cases = generate_cases(self._link.model.tasks, lambda name: "12 MP" not in name, rng)
        return cases + [replace(case, task_name="detection") for case in cases if case.task_name == "segmentation"]

    def _get_elapsed_fraction(self) -> float:
        return (time.monotonic() - self._start_time) / self._duration_s

    def _repeat_action(self, action: _Action, worker_index: int) -> None:
        rng = np.random.default_rng([self._seed, worker_index])
        while not self._is_stopping and self._get_elapsed_fraction() < 1:
            action(rng)

    def _send_request(self, clients: list[Client], cases: list[BenchmarkCase], rng: np.random.Generator) -> None:
        backpressure_s = self._replay_queue.qsize() / 10
        time.sleep(rng.exponential(self._pause_s) + backpressure_s)
        case = cases[rng.integers(len(cases))]
        start_time = time.monotonic()
        arguments = _sample_arguments(case, rng)
        try:
            response = _infer_with_failover(clients[rng.integers(len(clients))], clients[0], arguments)
        except SemlinkError as error:
            if error.code == "unknown_task" and case.task_name == "detection":  # Its component is not always installed.
                self._event_counts["unknown_task"] += 1
            else:
                self._event_counts["failed"] += 1
                self._problems.append(f"{case.name} failed: {error}")
        else:
            self._replay_queue.put((arguments, response))
        self._max_latency_s = max(self._max_latency_s, time.monotonic() - start_time)

    def _push_or_roll_back(self, client: Client, rng: np.random.Generator) -> None:
        time.sleep(rng.uniform(5, 25))
        try:
            if rng.random() < 0.6 and any(receiver["desired"] for receiver in client.receivers()):
                client.rollback()
            else:
                client.push(str(rng.choice(_PUSHED_COMPONENTS)), snr_db=int(rng.integers(9, 19)))
            self._event_counts["updates"] += 1
        except SemlinkError as error:
            self._event_counts["interrupted_updates"] += 1
            if self._get_elapsed_fraction() >= 1 / 2:  # Before that, the base station may be down.
                self._problems.append(f"an update failed: {error}")

    def _kill_service(self, deployment: LocalDeployment, rng: np.random.Generator) -> None:
        time.sleep(rng.uniform(15, 40))
        names = list(_KILLED_REPLICAS)
        if self._get_elapsed_fraction() <= 1 / 3:
            names.append("basestation")
        name = names[rng.integers(len(names))]
        deployment.processes[name].kill()
        time.sleep(rng.uniform(0, 5))
        deployment.start(name)
        self._event_counts["kills"] += 1

    def _monitor_run(self, deployment: LocalDeployment, workers: list[Future[None]]) -> dict[str, tuple[int, int]]:
        """Replay responses until the workers finish, and return the report's `memory_mb`."""
        names = [name for name in deployment.processes if name not in _KILLED_REPLICAS]
        third_quarter_mb: dict[str, list[float]] = {name: [] for name in names}
        fourth_quarter_mb: dict[str, list[float]] = {name: [] for name in names}
        with tqdm(total=round(self._duration_s), unit="s", disable=None) as progress_bar:
            while not all(worker.done() for worker in workers) or not self._replay_queue.empty():
                elapsed_fraction = self._get_elapsed_fraction()
                progress_bar.update(round(min(1, elapsed_fraction) * self._duration_s) - progress_bar.n)
                if elapsed_fraction > 1 / 2:
                    rss_mb = fourth_quarter_mb if elapsed_fraction > 3 / 4 else third_quarter_mb
                    for name in names:
                        with suppress(psutil.Error):
                            rss_mb[name].append(psutil.Process(deployment.processes[name].pid).memory_info().rss / 1e6)
                with suppress(Empty):
                    self._replay_response(*self._replay_queue.get(timeout=0.5))
        return {
            name: (round(statistics.median(third_quarter_mb[name])), round(statistics.median(fourth_quarter_mb[name])))
            for name in names
        }

    def _replay_response(self, arguments: _InferArguments, response: InferResponse) -> None:
        """Repeat a request in-process with the response's seed and components, and compare the results."""
        components = [self._components[name] for name in response["model"]["components"]]
        self._link.receiver.components = {component.metadata.provides: component for component in components}
        expected = self._link.infer(**arguments, seed=response["link"]["seed"])
        if are_results_equivalent(response["result"], expected["result"]):
            self._event_counts["replayed"] += 1
        else:
            self._event_counts["wrong"] += 1
            self._problems.append(f"the result of {arguments['task']} differs from its replay, with {response['link']}")


def _start_deployment(stack: ExitStack) -> tuple[LocalDeployment, list[Client]]:
    """Start two replicas of each service but the base station. Return a client for each transmitter."""
    state_directory = stack.enter_context(tempfile.TemporaryDirectory())
    transmitter_port, basestation_port, replica_port = find_free_ports(3)
    deployment = stack.enter_context(
        launch_services(
            transmitter_port, basestation_port, replicas=2, state=state_directory, token=_TOKEN, log_level="error"
        )
    )
    deployment.start("transmitter 2", transmitter_port=str(replica_port))
    replica_url = f"{deployment.url.rpartition(':')[0]}:{replica_port}"
    clients = [
        stack.enter_context(Client(url, deployment.basestation_url, token=_TOKEN, timeout_s=_CLIENT_TIMEOUT_S))
        for url in (deployment.url, replica_url)
    ]
    return deployment, clients


def _sample_arguments(case: BenchmarkCase, rng: np.random.Generator) -> _InferArguments:
    arguments: _InferArguments = {"task": case.task_name, "snr_db": int(rng.integers(19))}
    arguments.update(_CHANNEL_OPTIONS[rng.integers(len(_CHANNEL_OPTIONS))])
    arguments.update(case.bodies[rng.integers(len(case.bodies))])
    if "image" in arguments:
        arguments["image"] = base64.b64decode(arguments["image"])
    return arguments


def _infer_with_failover(client: Client, fallback_client: Client, arguments: _InferArguments) -> InferResponse:
    """Retry on another transmitter if the connection fails, as a load balancer would."""
    try:
        return client.infer(**arguments)
    except SemlinkError as error:
        if error.code != "connection_failed":
            raise
        return fallback_client.infer(**arguments)
