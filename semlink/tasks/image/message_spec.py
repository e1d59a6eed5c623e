"""What both ends know of a photo's message from its header, and the operating point that follows from it."""

import math
from typing import NamedTuple

import numpy as np

from semlink.radio.signal import db_to_linear
from semlink.tasks.image.lapped_transform import get_block_grid
from semlink.tasks.image.scale_code import SCALE_CODEWORD_LENGTH

PHOTO_BLOCK_SIDE = 16
_SNR_KNOTS_DB = (-6, 0, 6, 12, 18)
_LOG_THRESHOLDS = np.log([0.45, 0.8, 2.1, 5.3, 17])


class MessageSpec(NamedTuple):
    """A message of `symbol_count` symbols for an image of `shape`, (height, width), in blocks of 16 × 16 pixels."""

    shape: tuple[int, ...]
    symbol_count: int
    tuned_snr_db: int

    @property
    def grid(self) -> tuple[int, ...]:
        return get_block_grid(self.shape, PHOTO_BLOCK_SIDE)

    @property
    def block_count(self) -> int:
        return math.prod(self.grid)

    @property
    def symbols_per_block(self) -> float:
        return self.symbol_count / self.block_count

    @property
    def snr(self) -> float:
        return db_to_linear(self.tuned_snr_db)

    @property
    def block_energy(self) -> float:
        """The message's energy for each block, over the noise power at the tuned SNR."""
        return self.symbols_per_block * self.snr

    @property
    def threshold(self) -> float:
        """The standard deviation of the weakest coefficient that is sent. It gives typical photos a power near 1."""
        return math.exp(np.interp(self.tuned_snr_db, _SNR_KNOTS_DB, _LOG_THRESHOLDS))

    @property
    def scale_symbol_count(self) -> int:
        """The symbols of each scale: enough to arrive at 6 dB below the tuned SNR, and more in a long message."""
        return SCALE_CODEWORD_LENGTH * min(64, math.ceil(8 / self.snr) + self.symbol_count // 8192)
