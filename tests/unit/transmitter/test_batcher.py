"""The dynamic batcher, with a stub encoder whose output is the task's name."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from starlette.requests import ClientDisconnect

from semlink.client.base import make_request
from semlink.errors import BusyError, UnavailableError
from semlink_transmitter.batcher import DynamicBatcher
from tests.helpers.inputs import INPUTS

TIMEOUT_S = 20
SHORT_QUEUE_SIZE = 256
SHORT_REQUEST = make_request(text="a")


class BatcherHarness:
    """Encoding the task "blocking" waits for `release`. `batches` records the task names of each batch."""

    def __init__(self):
        self.blocked = threading.Event()
        self.release = threading.Event()
        self.batches = []
        self.worker_threads = set()
        self.batcher = DynamicBatcher(self._encode_requests, lambda frames, _: frames, queue_timeout_s=1000)
        self.batcher.start()

    def submit(self, task_name, request=SHORT_REQUEST, receive=asyncio.Future):
        return asyncio.ensure_future(self.batcher.submit(task_name, request, "", receive))

    async def fill_queue(self, job_count):
        futures = [self.submit(str(index)) for index in range(job_count)]
        await asyncio.sleep(0)
        return futures

    def _encode_requests(self, requests):
        task_names = [task_name for task_name, _ in requests]
        self.worker_threads.add(threading.current_thread())
        if task_names[0] == "blocking":
            self.blocked.set()
            self.release.wait(TIMEOUT_S)
        self.batches.append(task_names)
        return task_names


@asynccontextmanager
async def block_short_queue():
    harness = BatcherHarness()
    blocking_future = harness.submit("blocking")
    await asyncio.to_thread(harness.blocked.wait, TIMEOUT_S)
    try:
        yield harness
    finally:
        harness.release.set()
        assert await blocking_future == "blocking"
        harness.batcher.close()


def test_full_queue_returns_429():
    async def run_scenario():
        async with block_short_queue() as harness:
            futures = await harness.fill_queue(SHORT_QUEUE_SIZE)
            with pytest.raises(BusyError):
                await harness.submit("excess")
            harness.release.set()
            await asyncio.gather(*futures)

    asyncio.run(run_scenario())


def test_queued_requests_are_batched():
    async def run_scenario():
        async with block_short_queue() as harness:
            futures = await harness.fill_queue(40)
            harness.release.set()
            assert await asyncio.gather(*futures) == [str(index) for index in range(40)]
            assert [len(batch) for batch in harness.batches] == [1, 32, 8]

    asyncio.run(run_scenario())


def test_disconnect_cancels_request_and_frees_its_slot():
    async def run_scenario():
        async with block_short_queue() as harness:
            disconnected = asyncio.Event()
            canceled_future = harness.submit("canceled", receive=disconnected.wait)
            futures = await harness.fill_queue(SHORT_QUEUE_SIZE - 1)
            disconnected.set()
            with pytest.raises(ClientDisconnect):
                await canceled_future
            futures += await harness.fill_queue(1)
            harness.release.set()
            await asyncio.gather(*futures)
            assert not any("canceled" in batch for batch in harness.batches)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("fields", [INPUTS["image"], {"text": "a", "receiver": "edge-2"}], ids=["size", "receiver"])
def test_queues_are_isolated(fields):
    async def run_scenario():
        async with block_short_queue() as harness:
            futures = await harness.fill_queue(SHORT_QUEUE_SIZE)
            assert await harness.submit("isolated", make_request(**fields)) == "isolated"
            harness.release.set()
            await asyncio.gather(*futures)

    asyncio.run(run_scenario())


def test_close_fails_queued_requests():
    async def run_scenario():
        async with block_short_queue() as harness:
            (future,) = await harness.fill_queue(1)
            harness.batcher.close(timeout_s=0)
            with pytest.raises(UnavailableError):
                await future

    asyncio.run(run_scenario())


def test_close_stops_the_workers():
    async def run_scenario():
        harness = BatcherHarness()
        await harness.submit("text")
        harness.batcher.close(TIMEOUT_S)
        assert [thread.is_alive() for thread in harness.worker_threads] == [False]

    asyncio.run(run_scenario())


def test_closed_batcher_rejects_requests():
    async def run_scenario():
        harness = BatcherHarness()
        harness.batcher.close()
        with pytest.raises(UnavailableError):
            await harness.submit("text")

    asyncio.run(run_scenario())
