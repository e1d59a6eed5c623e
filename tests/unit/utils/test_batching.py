"""Batched calls return results in input order, and isolate failures."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from semlink.errors import BusyError, UnavailableError
from semlink.utils.batching import map_batches, map_grouped


@given(items=st.lists(st.integers()), max_batch_size=st.integers(1, 4))
def test_map_grouped_restores_input_order(items, max_batch_size):
    results = map_grouped(lambda batch: map(str, batch), items, lambda item: item % 3, max_batch_size)
    assert results == [str(item) for item in items]


def test_map_grouped_splits_by_key_and_max_batch_size():
    batches = map_grouped(lambda batch: [batch] * len(batch), [0, 1, 2, 4], lambda item: item % 2, max_batch_size=2)
    assert batches == [[0, 2], [1], [0, 2], [4]]


def test_map_batches_isolates_a_failing_item():
    first, error, last = map_batches(lambda batch: [1 / item for item in batch], [2, 0, 4], lambda _: None)
    assert first == 0.5
    assert isinstance(error, ZeroDivisionError)
    assert last == 0.25


def test_map_batches_passes_exceptions_through():
    error = ValueError()
    assert map_batches(lambda batch: [-item for item in batch], [1, error, 2], lambda _: None) == [-1, error, -2]


@pytest.mark.parametrize("error", [BusyError("busy"), UnavailableError("unavailable")])
def test_map_batches_does_not_retry_a_service_failure(error):
    batches = []

    def fail_batch(batch):
        batches.append(batch)
        raise error

    assert map_batches(fail_batch, [1, 2], lambda _: None) == [error, error]
    assert batches == [[1, 2]]
