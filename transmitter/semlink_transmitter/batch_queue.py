"""One bounded queue of requests, and the worker threads that encode and deliver them in batches."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.requests import ClientDisconnect

from semlink.errors import BusyError, DeadlineError, SemlinkError, UnavailableError, drop_traceback
from semlink.inference.transmitter import Frame
from semlink.schemas.requests import Request
from semlink.schemas.responses import InferResponse

type EncodeFunction = Callable[[list[tuple[str, Request]]], list[Frame | Exception]]
# The arguments are the frames and their request ids.
type DeliverFunction = Callable[[list[Frame | Exception], list[str]], list[InferResponse | Exception]]

_SMOOTHING_FACTOR = 1 / 3


@dataclass(frozen=True)
class QueueConfig:
    """The limits of the queue for one size class of requests."""

    size_class: str
    max_queue_size: int
    max_batch_size: int
    worker_count: int


@dataclass(eq=False, slots=True)
class Job:
    """A queued request. `enqueue_time` is from `time.monotonic`."""

    task_name: str
    request: Request
    request_id: str
    future: asyncio.Future[InferResponse]
    enqueue_time: float


class BatchQueue:
    """One worker at a time takes the pending jobs and encodes them, while the others wait for their deliveries."""

    def __init__(
        self, config: QueueConfig, encode: EncodeFunction, deliver: DeliverFunction, queue_timeout_s: float
    ) -> None:
        self.config = config
        self.pending_jobs = deque[Job]()
        self._encode = encode
        self._deliver = deliver
        self._queue_timeout_s = queue_timeout_s
        self._service_time_s = 0.0  # The moving average of the time between responses, at full load.
        self._encode_lock = threading.Lock()
        self._condition = threading.Condition()
        self._is_closed = False
        self._workers = [threading.Thread(target=self._run_worker, daemon=True) for _ in range(config.worker_count)]

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def close(self) -> None:
        """Fail the pending jobs. Each worker exits after its current batch."""
        with self._condition:
            self._is_closed = True
            jobs = list(self.pending_jobs)
            self.pending_jobs.clear()
            self._condition.notify_all()
        _resolve_futures_threadsafe(jobs, [UnavailableError("the transmitter is shutting down") for _ in jobs])

    def join_workers(self, deadline: float) -> None:
        """Wait for the workers of a closed queue, until `deadline` on the monotonic clock."""
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))

    def check_capacity(self) -> None:
        """Raise `BusyError` if the queue is full, or its expected delay exceeds `queue_timeout_s`."""
        job_count = len(self.pending_jobs)
        if job_count >= self.config.max_queue_size or job_count * self._service_time_s > self._queue_timeout_s:
            raise BusyError(
                f"the transmitter has {job_count} {self.config.size_class} requests queued: retry shortly",
                max(1, math.ceil(self._service_time_s)),
            )

    def add_job(self, job: Job) -> None:
        with self._condition:
            self.check_capacity()
            self.pending_jobs.append(job)
            self._condition.notify()

    def cancel_job(self, job: Job) -> None:
        """Remove a job from the queue. If it is being encoded, it is not delivered."""
        _resolve_futures([job], [ClientDisconnect()])
        with self._condition:
            if job in self.pending_jobs:
                self.pending_jobs.remove(job)

    def _run_worker(self) -> None:
        while not self._is_closed:
            self._process_batch()  # A separate stack frame, so that an idle worker references no request.

    def _process_batch(self) -> None:
        with self._encode_lock:
            jobs = self._take_batch()
            if not jobs:
                return
            start_time = time.perf_counter()
            frames = self._encode([(job.task_name, job.request) for job in jobs])
        _drop_tracebacks(frames)
        frames = [ClientDisconnect() if job.future.done() else frame for job, frame in zip(jobs, frames, strict=True)]
        outcomes = self._deliver(frames, [job.request_id for job in jobs])
        _drop_tracebacks(outcomes)
        _resolve_futures_threadsafe(jobs, outcomes)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, DeadlineError):
                self._fail_expired_requests(job.request.receiver, outcome)
        success_count = sum(not isinstance(outcome, Exception) for outcome in outcomes)
        if success_count:
            service_time_s = (time.perf_counter() - start_time) / success_count / self.config.worker_count
            self._service_time_s += _SMOOTHING_FACTOR * (service_time_s - self._service_time_s)

    def _take_batch(self) -> list[Job]:
        """Wait for at least one job. The batch is empty only if the queue is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self.pending_jobs or self._is_closed)
            batch_size = min(self.config.max_batch_size, len(self.pending_jobs))
            return [self.pending_jobs.popleft() for _ in range(batch_size)]

    def _fail_expired_requests(self, receiver_name: str | None, error: DeadlineError) -> None:
        """Fail the old jobs for a receiver that timed out. Otherwise each would wait for its own deadline in turn."""
        cutoff_time = time.monotonic() - self._queue_timeout_s / 2
        with self._condition:
            expired_jobs = [
                job
                for job in self.pending_jobs
                if job.request.receiver == receiver_name and job.enqueue_time < cutoff_time
            ]
            for job in expired_jobs:
                self.pending_jobs.remove(job)
        _resolve_futures_threadsafe(expired_jobs, [error.with_message(str(error)) for _ in expired_jobs])


def _drop_tracebacks(outcomes: Sequence[object]) -> None:
    """Drop the tracebacks of expected errors. An unexpected error keeps its own, for the log."""
    for outcome in outcomes:
        if isinstance(outcome, SemlinkError):
            drop_traceback(outcome)


def _resolve_futures_threadsafe(jobs: Sequence[Job], outcomes: Sequence[InferResponse | Exception]) -> None:
    if jobs:
        jobs[0].future.get_loop().call_soon_threadsafe(_resolve_futures, jobs, outcomes)


def _resolve_futures(jobs: Sequence[Job], outcomes: Sequence[InferResponse | Exception]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.future.done():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
