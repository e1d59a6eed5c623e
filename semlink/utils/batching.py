"""Applies a function to items in batches, and returns the results in the order of the items."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import batched

from semlink.errors import BusyError, UnavailableError


def iter_bounded_batches[Item](
    items: Iterable[Item], max_item_count: int, max_total_size: int, get_size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Yield consecutive batches. One ends at `max_item_count` items, or once their sizes exceed `max_total_size`."""
    batch: list[Item] = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if len(batch) == max_item_count or total_size > max_total_size:
            yield batch
            batch = []
            total_size = 0
    if batch:
        yield batch


def group_indices[Key: Hashable](keys: Iterable[Key]) -> dict[Key, list[int]]:
    """Return the indices at which each key occurs, in order of first occurrence."""
    groups: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def map_grouped[Item, Result](
    function: Callable[[list[Item]], Iterable[Result]],
    items: Sequence[Item],
    key: Callable[[Item], Hashable],
    max_batch_size: int | None = None,
) -> list[Result]:
    """Call `function` on each batch of items that have the same key. It must return one result per item."""
    results: dict[int, Result] = {}
    for group in group_indices(map(key, items)).values():
        for indices in batched(group, max_batch_size or len(group), strict=False):
            results.update(zip(indices, function([items[index] for index in indices]), strict=True))
    return [results[index] for index in range(len(items))]


def map_batches[Item, Result](
    function: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item | Exception],
    key: Callable[[Item], Hashable],
) -> list[Result | Exception]:
    """Like `map_grouped`, but an exception is returned as its item's result. Items that are exceptions pass through.

    A batch that raises is retried one item at a time, unless a service is unavailable or busy.
    """
    valid_items = [item for item in items if not isinstance(item, Exception)]
    outcomes = iter(map_grouped(lambda batch: _run_batch(function, batch), valid_items, key))
    return [item if isinstance(item, Exception) else next(outcomes) for item in items]


def map_with_errors[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item | Exception]
) -> list[Result | Exception]:
    """Call `function` on each item, and return its result or exception. Items that are exceptions pass through."""

    def run_item(item: Item) -> Result | Exception:
        try:
            return function(item)
        except Exception as error:
            return error

    return [item if isinstance(item, Exception) else run_item(item) for item in items]


def unwrap_result[Result](outcome: Result | Exception) -> Result:
    """Return `outcome`, or raise it if it is an exception."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _run_batch[Item, Result](
    function: Callable[[list[Item]], Sequence[Result]], batch: list[Item]
) -> list[Result | Exception]:
    try:
        return [result for _, result in zip(batch, function(batch), strict=True)]
    except Exception as error:
        if len(batch) == 1 or isinstance(error, UnavailableError | BusyError):
            return [error] * len(batch)
        return [_run_batch(function, [item])[0] for item in batch]
