"""An image's rate map: how many symbols each block sends, chosen by its content and sent as side information.

Every block sends base symbols at fixed indices. Each cell of nine blocks sends a number of extra units: its level.
Cells from all over the image form groups, whose levels have a known sum. So a wrong level misaligns symbols only within
its group, the sum corrects most single errors, and a receiver that is uncertain still has the base symbols.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received
from semlink.tasks.image.analog_code import BLOCK_SYMBOL_COUNT
from semlink.tasks.image.level_code import (
    LEVEL_SYMBOL_COUNT,
    MIN_POSTERIOR,
    build_interleaver,
    compute_level_scores,
    encode_levels,
)
from semlink.tasks.image.level_trellis import LevelTrellis
from semlink.utils.math import ceil_div

LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)
_CELL_SIDE = 3
_CELL_BLOCK_COUNT = _CELL_SIDE**2
_MIN_CELL_COUNT = 8  # With fewer cells, the map costs more than it gains.
_ADAPTIVE_FRACTION = 0.75
# A level is reliable where its codeword's energy times the SNR is about 8.
_SIDE_POWER_FRACTION = 0.075
_MAX_CODEWORD_ENERGY = 32.0


class RateMap:
    """The layout of `symbol_count` symbols over a `grid` of blocks, which both ends compute from the header alone.

    `choices` are [batch, cell_count] indices into `LEVELS`. A small image has no cells, and a uniform allocation.
    """

    def __init__(self, grid: tuple[int, ...], symbol_count: int) -> None:
        self._grid = grid
        self._block_count = math.prod(grid)
        mean_count = symbol_count / self._block_count - LEVEL_SYMBOL_COUNT / _CELL_BLOCK_COUNT
        self._mean_level = max((3, 4, 6, 8), key=lambda level: level * _compute_unit_size(mean_count, level))
        self._unit_size = max(0, _compute_unit_size(mean_count, self._mean_level))
        cell_count = self._block_count // _CELL_BLOCK_COUNT
        self.cell_count = cell_count if self._unit_size and cell_count >= _MIN_CELL_COUNT else 0
        self.side_count = LEVEL_SYMBOL_COUNT * self.cell_count
        self.payload_count = min(symbol_count - self.side_count, BLOCK_SYMBOL_COUNT * self._block_count)
        side_energy = min(_MAX_CODEWORD_ENERGY * self.cell_count, _SIDE_POWER_FRACTION * symbol_count)
        self._amplitude = math.sqrt(side_energy / max(1, self.cell_count))
        self.payload_power = 1 - (side_energy - self.side_count) / self.payload_count
        # Blocks outside the cells raise the base count, and no block has more than 64 symbols to send.
        while self.cell_count and self._get_max_block_count() > BLOCK_SYMBOL_COUNT:
            self._unit_size -= 1

    @property
    def _base_count(self) -> int:
        return self.payload_count - self.cell_count * self._mean_level * self._unit_size

    def choose_levels(self, compute_distortions: Callable[[], Tensor], batch_size: int) -> Tensor:
        """Return the choices of least distortion. `compute_distortions` gives [batch, blocks, 65], by symbol count."""
        if not self.cell_count:
            return torch.zeros(batch_size, 0, dtype=torch.long)
        cell_blocks = self._build_cell_blocks()
        extra_totals = torch.tensor(LEVELS) * self._unit_size
        extra_counts = (
            extra_totals + _CELL_BLOCK_COUNT - 1 - torch.arange(_CELL_BLOCK_COUNT)[:, None]
        ) // _CELL_BLOCK_COUNT
        counts = self._compute_base_counts()[cell_blocks][..., None] + extra_counts
        distortions = compute_distortions().cpu()[:, cell_blocks[..., None], counts].sum(2)
        return LevelTrellis(self.cell_count, self._mean_level, LEVELS).find_best_choices(-distortions.double())

    def encode_levels(self, choices: Tensor) -> Tensor:
        """Return the [batch, side_count] symbols that carry `choices`."""
        return encode_levels(choices, self._amplitude)

    def decode_layout(self, received: Received) -> tuple[Tensor, Tensor]:
        """Return the symbol indices of the most likely choices, and a mask of those that are probably right."""
        if not self.cell_count:
            return self.compute_symbol_indices(torch.zeros(len(received.snr), 0)), torch.tensor(True)
        scores = compute_level_scores(received, self._amplitude)
        trellis = LevelTrellis(self.cell_count, self._mean_level, LEVELS)
        choices = trellis.find_best_choices(scores)
        is_reliable = trellis.compute_log_posterior(scores, choices) > math.log(MIN_POSTERIOR)
        extra_mask = is_reliable.flatten().repeat_interleave(self._count_extra_symbols(choices).flatten())
        mask = F.pad(extra_mask.view(len(choices), -1), (self._base_count, 0), value=True)
        return self.compute_symbol_indices(choices), mask

    def compute_symbol_indices(self, choices: Tensor) -> Tensor:
        """Return, for each payload symbol, 64 · its block's index + its index within that block.

        The base symbols come first: every block's first symbol, then every block's second, and so on.
        """
        block_starts = BLOCK_SYMBOL_COUNT * torch.arange(self._block_count)
        base_counts = self._compute_base_counts()
        base_indices = (block_starts + torch.arange(int(base_counts[0]))[:, None]).flatten()[: self._base_count]
        base_indices = base_indices.expand(len(choices), -1)
        if not self.cell_count:
            return base_indices
        # A cell's extra symbols go to its blocks in round-robin order.
        offsets = torch.arange(LEVELS[-1] * self._unit_size)
        extra_starts = (block_starts + base_counts)[self._build_cell_blocks()].int()
        extra_indices = extra_starts[:, offsets % _CELL_BLOCK_COUNT] + (offsets // _CELL_BLOCK_COUNT).int()
        is_sent = offsets < self._count_extra_symbols(choices)[..., None]
        return torch.cat([base_indices, extra_indices.masked_select(is_sent).view(len(choices), -1)], 1)

    def _get_max_block_count(self) -> int:
        """Return the most symbols that the layout can assign to one block."""
        max_extra_count = ceil_div(LEVELS[-1] * self._unit_size, _CELL_BLOCK_COUNT)
        return ceil_div(self._base_count, self._block_count) + max_extra_count

    def _count_extra_symbols(self, choices: Tensor) -> Tensor:
        return torch.tensor(LEVELS)[choices] * self._unit_size

    def _compute_base_counts(self) -> Tensor:
        return (self._base_count + self._block_count - 1 - torch.arange(self._block_count)) // self._block_count

    def _build_cell_blocks(self) -> Tensor:
        """Return each cell's block indices, [cell_count, 9]. Consecutive cells lie far apart in the image.

        Cells are segments of a serpentine scan of strips three blocks high, so all are complete for any image shape.
        """
        row_count, column_count = self._grid
        rows = torch.arange(row_count)[:, None]
        columns = torch.arange(column_count)
        strips = rows // _CELL_SIDE
        positions = torch.where(strips % 2 == 0, columns, column_count - 1 - columns)
        scan_order = ((strips * column_count + positions) * _CELL_SIDE + rows % _CELL_SIDE).flatten().argsort()
        interleaver = build_interleaver(self.cell_count)
        return scan_order[: self.cell_count * _CELL_BLOCK_COUNT].view(-1, _CELL_BLOCK_COUNT)[interleaver]


def _compute_unit_size(mean_count: float, mean_level: int) -> int:
    """Return a level's size in symbols, if blocks send `mean_count` symbols and cells `mean_level` units on average."""
    headroom_limit = (BLOCK_SYMBOL_COUNT - 3 - mean_count) / (LEVELS[-1] - mean_level)
    return int(_CELL_BLOCK_COUNT * min(_ADAPTIVE_FRACTION * mean_count / mean_level, headroom_limit))
