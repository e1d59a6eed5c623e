"""Computes the embeddings that a gallery stores."""

import numpy as np
from torch import Tensor

from semlink.layers.shared import Core
from semlink.radio.signal import Received
from semlink.tasks.base import Task


def embed_symbols(task: Task, core: Core, symbols: Tensor) -> np.ndarray:
    """Return [images, size] embeddings by decoding `symbols`, encoded at the task's highest rate, without noise."""
    return task.decode(core, Received.from_noiseless(symbols), task.rates.highest, ()).numpy()
