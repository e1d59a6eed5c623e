"""The dynamic batcher: it batches the requests that are already queued, and adds no delay when idle."""

import asyncio
import time
from functools import partial

from prometheus_client import Gauge
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive

from semlink.errors import UnavailableError
from semlink.io.images import count_pixels
from semlink.schemas.requests import Request
from semlink.schemas.responses import InferResponse
from semlink_transmitter.batch_queue import BatchQueue, DeliverFunction, EncodeFunction, Job, QueueConfig

_SHORT = QueueConfig("short", max_queue_size=256, max_batch_size=32, worker_count=2)
_SMALL = QueueConfig("small", max_queue_size=128, max_batch_size=8, worker_count=2)
_MEDIUM = QueueConfig("medium", max_queue_size=64, max_batch_size=1, worker_count=3)
_LARGE = QueueConfig("large", max_queue_size=16, max_batch_size=1, worker_count=1)

_MAX_SHORT_CHARACTERS = 400
_MAX_MEDIUM_CHARACTERS = 10_000
_MAX_SMALL_PIXELS = 64**2
_MAX_MEDIUM_PIXELS = 2_000_000
_MAX_MEDIUM_BODY_BYTES = 2**23  # More than _MAX_MEDIUM_PIXELS take as uncompressed RGB in base64.
_MAX_INLINE_PARSE_BYTES = 2**16
_DISCONNECT_WATCH_DELAY_S = 0.02  # Most requests finish sooner, and skip the cost of a watcher task.
_CLOSE_TIMEOUT_S = 1.0
_UNCONFIRMED_RECEIVER = "?"  # Not a valid name.

_QUEUE_DEPTH = Gauge("semlink_queue_depth", "Requests that wait to be encoded.", ["queue"])


class DynamicBatcher:
    """Routes each request to a `BatchQueue` by size class and receiver.

    Each receiver that has responded has its own queues, so that a frozen receiver blocks no other. Other names share
    queues. A request is rejected if its queue is full, or if its expected delay exceeds `queue_timeout_s`.
    """

    def __init__(self, encode: EncodeFunction, deliver: DeliverFunction, queue_timeout_s: float) -> None:
        self._encode = encode
        self._deliver = deliver
        self._queue_timeout_s = queue_timeout_s
        self._queues: dict[tuple[str | None, str], BatchQueue] = {}
        self._confirmed_receivers: set[str | None] = {None}
        self._is_running = False

    def start(self) -> None:
        """Accept requests. A queue's worker threads start with its first request."""
        for config in (_SHORT, _SMALL, _MEDIUM, _LARGE):
            _QUEUE_DEPTH.labels(config.size_class).set_function(partial(self.count_pending_jobs, config.size_class))
        self._is_running = True

    def close(self, timeout_s: float = _CLOSE_TIMEOUT_S) -> None:
        """Fail the queued requests, and wait up to `timeout_s` for the workers to finish their batches and exit."""
        self._is_running = False
        queues = list(self._queues.values())
        self._queues = {}
        for queue in queues:
            queue.close()
        deadline = time.monotonic() + timeout_s
        for queue in queues:
            queue.join_workers(deadline)

    def check_admission(self, body_size: int) -> None:
        """Raise `BusyError` if a body of `body_size` bytes implies a large request, and that queue is full."""
        if body_size > _MAX_MEDIUM_BODY_BYTES and (queue := self._queues.get((None, _LARGE.size_class))):
            queue.check_capacity()

    def count_pending_jobs(self, size_class: str) -> int:
        return sum(len(queue.pending_jobs) for queue in self._queues.values() if queue.config.size_class == size_class)

    async def submit(self, task_name: str, request: Request, request_id: str, receive: Receive) -> InferResponse:
        """Queue a request and return its response. It is canceled if `receive` returns, which means a disconnect."""
        loop = asyncio.get_running_loop()
        queue = self._select_queue(await _classify_request(request), request.receiver)
        job = Job(task_name, request, request_id, future=loop.create_future(), enqueue_time=time.monotonic())
        queue.add_job(job)
        watchers: list[asyncio.Task[None]] = []

        async def cancel_on_disconnect(watched_job: Job) -> None:
            await receive()
            queue.cancel_job(watched_job)

        def start_watcher(watched_job: Job) -> None:
            watchers.append(loop.create_task(cancel_on_disconnect(watched_job)))

        timer = loop.call_later(_DISCONNECT_WATCH_DELAY_S, start_watcher, job)
        try:
            response = await job.future
            self._confirmed_receivers.add(request.receiver)
            return response
        finally:
            timer.cancel()
            while watchers:
                watchers.pop().cancel()
            del job  # Otherwise a raised error is in a cycle: its traceback, this frame, the job and its future.

    def _select_queue(self, config: QueueConfig, receiver_name: str | None) -> BatchQueue:
        if not self._is_running:
            raise UnavailableError("the transmitter is starting or shutting down")
        if config is _LARGE:
            receiver_name = None  # Large requests share one queue, which bounds their memory.
        elif receiver_name not in self._confirmed_receivers:
            receiver_name = _UNCONFIRMED_RECEIVER
        key = (receiver_name, config.size_class)
        if key not in self._queues:
            self._queues[key] = BatchQueue(config, self._encode, self._deliver, self._queue_timeout_s)
            self._queues[key].start()
        return self._queues[key]


async def _classify_request(request: Request) -> QueueConfig:
    character_count = len(request.text or "")
    pixel_count = await _estimate_pixel_count(request.image) if request.image else 0
    if character_count > _MAX_MEDIUM_CHARACTERS or pixel_count > _MAX_MEDIUM_PIXELS:
        return _LARGE
    if character_count > _MAX_SHORT_CHARACTERS or pixel_count > _MAX_SMALL_PIXELS:
        return _MEDIUM
    return _SMALL if request.image else _SHORT


async def _estimate_pixel_count(file: bytes) -> int:
    """Return the pixel count in the file's header, or its size in bytes if the header is unreadable."""
    if len(file) < _MAX_INLINE_PARSE_BYTES:
        return count_pixels(file) or len(file)
    # Even the header of a large, corrupt file can take seconds to parse.
    return await run_in_threadpool(count_pixels, file) or len(file)
