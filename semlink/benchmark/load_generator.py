"""A closed-loop HTTP load generator: each client sends its next request when it receives a response."""

import asyncio
import itertools
import time
from dataclasses import dataclass

import aiohttp
import numpy as np

from semlink.errors import SemlinkError

_REQUEST_TIMEOUT_S = 900


@dataclass(frozen=True)
class LoadResult:
    p50_ms: float
    p99_ms: float
    requests_per_second: float
    request_count: int


def run_load(
    url: str, bodies: list[bytes], *, client_count: int, duration_s: float, min_request_count: int
) -> LoadResult:
    """Start requests for `duration_s`, and at least `min_request_count` of them, then wait for every response.

    Raises `SemlinkError` at the first error response.
    """
    latencies_ms: list[float] = []
    request_indices = itertools.count()

    async def run_client(session: aiohttp.ClientSession, deadline: float) -> None:
        for index in request_indices:
            if index >= min_request_count and time.perf_counter() >= deadline:
                return
            start_time = time.perf_counter()
            async with session.post(url, data=bodies[index % len(bodies)]) as response:
                content = await response.read()
            if not response.ok:
                raise SemlinkError(f"{url} returned status {response.status}: {content[:300]!r}")
            latencies_ms.append(1000 * (time.perf_counter() - start_time))

    async def measure_elapsed_s() -> float:
        timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_S)
        async with aiohttp.ClientSession(headers={"content-type": "application/json"}, timeout=timeout) as session:
            start_time = time.perf_counter()
            await asyncio.gather(*(run_client(session, start_time + duration_s) for _ in range(client_count)))
            return time.perf_counter() - start_time

    elapsed_s = asyncio.run(measure_elapsed_s())
    p50_ms, p99_ms = np.quantile(latencies_ms, [0.5, 0.99]).tolist()
    return LoadResult(
        p50_ms=p50_ms,
        p99_ms=p99_ms,
        requests_per_second=len(latencies_ms) / elapsed_s,
        request_count=len(latencies_ms),
    )
