"""Requests that are queued behind a timed-out request fail together."""

import asyncio
import time
from contextlib import closing

from semlink.errors import DeadlineError
from semlink.schemas.requests import Request
from semlink_transmitter.batcher import DynamicBatcher


def test_queued_requests_do_not_each_wait_for_a_deadline():
    delivered_ids = []

    def deliver_with_timeout(frames, request_ids):
        delivered_ids.extend(request_ids)
        time.sleep(0.2)
        return [DeadlineError("the receiver did not respond in time") for _ in request_ids]

    async def submit_requests():
        request = Request(text="a" * 1000)
        with closing(DynamicBatcher(lambda requests: requests, deliver_with_timeout, queue_timeout_s=0.2)) as batcher:
            batcher.start()
            submissions = (batcher.submit("text", request, str(index), asyncio.Event().wait) for index in range(60))
            return await asyncio.gather(*submissions, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(submit_requests())} == {DeadlineError}
    assert len(delivered_ids) < 10
