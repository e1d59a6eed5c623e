"""The sections of an adaptive message and their powers, which both ends compute from the header alone.

A message is the scales, a level for each block, the low-pass image, and the blocks' symbols. A block's level sets its
gain and its symbol count. Its first symbols, the base, are at fixed indices. The others follow those of the blocks
before it, so they are usable only if those blocks' levels are right.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from semlink.tasks.image.level_code import LEVEL_SYMBOL_COUNT, build_interleaver
from semlink.tasks.image.low_pass import count_low_pass_symbols
from semlink.tasks.image.message_spec import MessageSpec

LEVELS = (0, 1, 2, 4, 6, 9, 14, 22)
SCALE_COUNT = 4
WATER_LEVEL_UNIT = 0.05  # Centers the water level in the range of the scale code.
_MAX_BLOCK_SYMBOL_COUNT = 512
_MIN_BASE_COUNT = 10  # A class and a few coefficients, which a deep fade then still delivers.
_NOMINAL_BASE_FRACTION = 0.05
_LEVEL_ENERGY = 38  # Over the noise power. Levels are then reliable down to 7 dB below the tuned SNR.


@dataclass(frozen=True)
class AdaptiveLayout:
    """A block of level index l sends `base_count` + `unit_size` · LEVELS[l] symbols. Levels average `mean_level`."""

    spec: MessageSpec
    low_pass_count: int
    base_count: int
    unit_size: int
    mean_level: int

    @property
    def section_sizes(self) -> list[int]:
        """The symbol counts of the scales, the levels, the low-pass image and the blocks."""
        return [
            SCALE_COUNT * self.spec.scale_symbol_count,
            LEVEL_SYMBOL_COUNT * self.spec.block_count,
            self.low_pass_count,
            self.spec.block_count * (self.base_count + self.unit_size * self.mean_level),
        ]

    @property
    def level_amplitude(self) -> float:
        """The amplitude of a level's codeword."""
        return math.sqrt(_LEVEL_ENERGY * self.energy_surplus**0.55 / self.spec.snr)

    @property
    def energy_surplus(self) -> float:
        """A factor of at least 1, by which a strong message can afford a wider margin for its side information."""
        return max(1, self.spec.block_energy / 480)

    def count_block_symbols(self) -> Tensor:
        """Return the symbol count of a block of each level index."""
        return self.base_count + self.unit_size * torch.tensor(LEVELS)

    def count_nominal_symbols(self) -> Tensor:
        """Return the count that each level's gain is designed for: the one it would have with a minimal base."""
        mean_count = self.base_count + self.unit_size * self.mean_level
        fractions = (
            _NOMINAL_BASE_FRACTION
            + (1 - _NOMINAL_BASE_FRACTION) * torch.tensor(LEVELS, dtype=torch.float64) / self.mean_level
        )
        return (mean_count * fractions).round().long().clamp(1, _MAX_BLOCK_SYMBOL_COUNT)

    def compute_extra_offsets(self, levels: Tensor) -> Tensor:
        """Return the index of each block's first symbol after its base, for level indices `levels`, [blocks]."""
        interleaver = build_interleaver(self.spec.block_count)
        extra_counts = (self.count_block_symbols() - self.base_count)[levels[interleaver]]
        offsets = extra_counts.cumsum(0) - extra_counts + self.base_count * self.spec.block_count
        return offsets[interleaver.argsort()]

    def compute_symbol_indices(self, blocks: Tensor, extra_offsets: Tensor, positions: Tensor) -> Tensor:
        """Return the indices in the last section of the symbols at `positions`, [blocks, n], within their `blocks`."""
        base_indices = positions * self.spec.block_count + blocks[:, None]
        return base_indices.where(positions < self.base_count, extra_offsets[:, None] + positions - self.base_count)


@lru_cache(256)
def build_adaptive_layout(spec: MessageSpec) -> AdaptiveLayout:
    free_count = spec.symbol_count - SCALE_COUNT * spec.scale_symbol_count - LEVEL_SYMBOL_COUNT * spec.block_count
    mean_count = math.ceil((free_count - count_low_pass_symbols(spec)) / spec.block_count)
    mean_level = 6 if mean_count >= 24 else 4
    headroom_limit = (_MAX_BLOCK_SYMBOL_COUNT - mean_count) // (LEVELS[-1] - mean_level)
    base_fraction = max(
        np.interp(spec.tuned_snr_db, (0, 6, 12), (0.3, 0.15, 0.08)), min(0.35, _MIN_BASE_COUNT / mean_count)
    )
    unit_size = min(
        round((1 - base_fraction) * mean_count / mean_level), (mean_count - 1) // mean_level, headroom_limit
    )
    low_pass_count = free_count - mean_count * spec.block_count
    return AdaptiveLayout(spec, low_pass_count, mean_count - unit_size * mean_level, unit_size, mean_level)
