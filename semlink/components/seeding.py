"""Seeding of PyTorch's global RNG for one block of code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the global RNG, and restore the caller's state on exit.

    Dropout, parameter initialization and users' `Lesson.draw` take no generator, so they need the global one.
    """
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield
