"""Benchmarks the four services against LitServe, one after the other, on the same cores and requests."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
from torch import Tensor
from tqdm import tqdm

from semlink.benchmark.cases import BenchmarkCase
from semlink.benchmark.litserve_baseline import LitServeConfig, run_litserve
from semlink.benchmark.load_generator import LoadResult, run_load
from semlink.benchmark.rows import BenchmarkRow, build_row
from semlink.inference.link import Link
from semlink.runtime.compile import Runner, get_runner, set_runner
from semlink.schemas.requests import Request
from semlink.serving.launcher import find_free_ports, launch_services
from semlink.utils.validation import validate_model

_CLIENT_COUNT = 16
_SLOW_CASE_CLIENT_COUNT = 2
_BATCHABLE_SIZES = ("5 words", "500 words", "32 px")

_build_litserve_row = partial(build_row, peer="LitServe")


@dataclass(frozen=True)
class _ServerMeasurements:
    """`load_results` is keyed by case name and client count. Memory is summed over the idle server's processes."""

    load_results: dict[tuple[str, int], LoadResult]
    startup_s: float
    rss_mb: float
    pss_mb: float  # Counts a shared page once.


def benchmark_serving(link: Link, cases: list[BenchmarkCase], duration_s: float) -> Iterator[BenchmarkRow]:
    """Each row compares semlink with the LitServe configuration that is best for that row."""
    kernel_times_ms = {case.name: _measure_kernel_time_ms(link, case) for case in cases}
    ours = _measure_semlink(cases, duration_s)
    baselines = {config: _measure_litserve(config, cases, duration_s) for config in _list_litserve_configs()}
    for key, result in ours.load_results.items():
        case_name, client_count = key
        baseline_results = {
            config: baseline.load_results[key] for config, baseline in baselines.items() if key in baseline.load_results
        }
        if client_count == 1:
            best_config, best_result = min(baseline_results.items(), key=lambda item: item[1].p50_ms)
            row = _build_litserve_row(
                f"{case_name}, 1 client", unit="ms", ours=result.p50_ms, theirs=best_result.p50_ms
            )
            row["p99_ms"] = result.p99_ms
            row["peer_p99_ms"] = best_result.p99_ms
            row["kernels_ms"] = kernel_times_ms[case_name]
        else:
            best_config, best_result = max(baseline_results.items(), key=lambda item: item[1].requests_per_second)
            row = _build_litserve_row(
                f"{case_name}, {client_count} clients",
                unit="requests/s",
                ours=result.requests_per_second,
                theirs=best_result.requests_per_second,
            )
        row["peer_setting"] = str(best_config)
        row["requests"] = result.request_count
        row["peer_requests"] = best_result.request_count
        yield row
    best_startup_s = min(baseline.startup_s for baseline in baselines.values())
    best_rss_mb = min(baseline.rss_mb for baseline in baselines.values())
    best_pss_mb = min(baseline.pss_mb for baseline in baselines.values())
    yield _build_litserve_row("start", unit="s", ours=ours.startup_s, theirs=best_startup_s)
    yield _build_litserve_row("idle memory", unit="MB", ours=ours.rss_mb, theirs=best_rss_mb)
    yield _build_litserve_row("idle memory, shared once", unit="MB", ours=ours.pss_mb, theirs=best_pss_mb)


def _list_litserve_configs() -> list[LitServeConfig]:
    configs = [
        LitServeConfig(worker_count=1, max_batch_size=1),
        LitServeConfig(worker_count=_count_cores(), max_batch_size=1),
        LitServeConfig(worker_count=_count_cores(), max_batch_size=8, batch_timeout_ms=2),
        LitServeConfig(worker_count=1, max_batch_size=_CLIENT_COUNT, batch_timeout_ms=4),
    ]
    return list(dict.fromkeys(configs))


def _measure_semlink(cases: list[BenchmarkCase], duration_s: float) -> _ServerMeasurements:
    start_time = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as state_directory,
        tempfile.TemporaryFile() as log_file,
        launch_services(*find_free_ports(2), state=state_directory, log=log_file) as deployment,
    ):
        pids = [process.pid for process in deployment.processes.values()]
        return _measure_server(deployment.url + "/v1/infer/{task}", pids, start_time, cases, duration_s)


def _measure_litserve(config: LitServeConfig, cases: list[BenchmarkCase], duration_s: float) -> _ServerMeasurements:
    start_time = time.perf_counter()
    with run_litserve(config, _count_cores()) as (url, pid):
        return _measure_server(url, [pid], start_time, cases, duration_s, config)


def _measure_server(
    url_template: str,
    pids: list[int],
    start_time: float,
    cases: list[BenchmarkCase],
    duration_s: float,
    litserve_config: LitServeConfig | None = None,
) -> _ServerMeasurements:
    """Measure a server that was started at `start_time` and has just become ready."""
    startup_s = time.perf_counter() - start_time
    rss_mb, pss_mb = _measure_memory_mb(pids)
    load_results = {}
    progress_label = f"LitServe, {litserve_config}" if litserve_config else "semlink"
    for case in tqdm(cases, progress_label, leave=False, unit="case", disable=None):
        url = url_template.format(task=case.task_name)
        task_field = {"task": case.task_name} if litserve_config else {}
        bodies = [json.dumps({**body, **task_field}).encode() for body in case.bodies]
        for client_count in (1, _SLOW_CASE_CLIENT_COUNT if case.is_slow else _CLIENT_COUNT):
            if litserve_config and not _is_config_competitive(litserve_config, case, client_count):
                continue
            if not case.is_slow:  # Warm-up.
                run_load(
                    url, bodies[-2:], client_count=min(client_count, 2), duration_s=duration_s / 8, min_request_count=2
                )
            min_request_count = client_count if case.is_slow else max(client_count, 5)
            load_results[case.name, client_count] = run_load(
                url, bodies, client_count=client_count, duration_s=duration_s, min_request_count=min_request_count
            )
    return _ServerMeasurements(load_results=load_results, startup_s=startup_s, rss_mb=rss_mb, pss_mb=pss_mb)


def _measure_memory_mb(pids: list[int]) -> tuple[float, float]:
    """Return the total RSS and PSS of these processes and their descendants. PSS is RSS where it is unavailable."""
    roots = [psutil.Process(pid) for pid in pids]
    usages = [process.memory_full_info() for root in roots for process in (root, *root.children(recursive=True))]
    rss_bytes = sum(usage.rss for usage in usages)
    pss_bytes = sum(getattr(usage, "pss", usage.rss) for usage in usages)
    return rss_bytes / 1e6, pss_bytes / 1e6


def _count_cores() -> int:
    return os.process_cpu_count() or 1


def _is_config_competitive(config: LitServeConfig, case: BenchmarkCase, client_count: int) -> bool:
    """A single client cannot fill a batch, and batching does not speed up large images."""
    if config.max_batch_size > 1:
        return client_count > 1 and case.size in _BATCHABLE_SIZES
    if case.is_slow:
        return config.worker_count == (_count_cores() if client_count > 1 else 1)
    return True


def _measure_kernel_time_ms(link: Link, case: BenchmarkCase) -> float:
    """Return the median time that one request spends in compiled graphs."""
    modules = [*link.model.modules(), *link.transmitter.backbones.modules()]
    runners = {module: runner for module in modules if (runner := get_runner(module)) is not None}
    request_times_ms: list[float] = []

    def run_timed(runner: Runner, *arguments: Any) -> Tensor:
        start_time = time.perf_counter()
        output = runner(*arguments)
        request_times_ms[-1] += 1000 * (time.perf_counter() - start_time)
        return output

    request_count = 41 if case.size == "5 words" else 5
    bodies = case.bodies[: 1 if case.is_slow else request_count]
    for module, runner in runners.items():
        set_runner(module, partial(run_timed, runner))
    try:
        for body in bodies:
            request_times_ms.append(0.0)
            link.infer_batch([(case.task_name, validate_model(Request, dict(body)))])
    finally:
        for module, runner in runners.items():
            set_runner(module, runner)
    return statistics.median(request_times_ms)
