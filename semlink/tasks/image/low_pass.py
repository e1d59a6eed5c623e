"""The analog code of the blocks' DC coefficients: one DCT over the whole image, with a power-law spectrum.

Its symbols depend on no level or class, so a coarse image arrives however much side information is lost.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received
from semlink.tasks.image.lapped_transform import build_dct_matrix
from semlink.tasks.image.message_spec import PHOTO_BLOCK_SIDE, MessageSpec
from semlink.tasks.image.scale_code import SCALE_RANGE
from semlink.tasks.image.spiral_code import (
    CodePlan,
    design_code,
    encode_coefficients,
    estimate_coefficients,
    rank_symbols,
)

# The spectra of typical photos' three opponent colors. The two chroma channels share a scale.
_TYPICAL_AMPLITUDES = (2.2, 0.5, 0.17)
# The mean color has a fixed scale, so that a saturated background does not inflate the others.
_MEAN_COLOR_STD = (0.4, 0.15, 0.1)
_LUMA, _CHROMA, _MEAN_COLOR = range(3)
_SCALE_UNIT = 2.5  # Scales are in this unit, so that the scale code's range covers saturated test patterns.
_MAX_DEVIATION = 20  # The scales keep every coefficient within this many standard deviations.
_GRID_SIZE = 2048


class LowPassCode:
    """Sends `dc`, [rows, columns, 3], in `symbol_count` symbols, which are designed for noise of variance 1.

    The code is designed for a typical photo, whose water level is `water_level`. It adapts to an image only through
    continuous functions of that image's `scales` and water level, which the receiver knows only approximately.
    """

    def __init__(self, spec: MessageSpec, symbol_count: int) -> None:
        self._grid = spec.grid
        rows, columns = ((torch.arange(size, dtype=torch.float64) + 0.35) / size for size in spec.grid)
        spectrum = rows.new_tensor(_TYPICAL_AMPLITUDES)[:, None, None] * (rows[:, None] + columns) ** -1.25
        spectrum[:, 0, 0] = rows.new_tensor(_MEAN_COLOR_STD) * PHOTO_BLOCK_SIDE * math.sqrt(spec.block_count)
        self._spectrum = spectrum.float()
        self._scale_indices = torch.tensor([_LUMA, _CHROMA, _CHROMA])[:, None, None].repeat(1, *spec.grid)
        self._scale_indices[:, 0, 0] = _MEAN_COLOR
        self._order = self._spectrum.flatten().argsort(descending=True, stable=True)
        self.water_level = 0.021 * (480 / spec.block_energy) ** 1.12
        std = spectrum.flatten()[self._order] / self.water_level
        self._plan = design_code(std, rank_symbols(std, spec.threshold)[1], torch.tensor(symbol_count))
        self.typical_energy = float(self._plan.amplitudes.square().sum() + self._plan.radii.square().sum())

    def measure_scales(self, dc: Tensor) -> Tensor:
        """Return the luma and the chroma scale, within the range of the scale code."""
        whitened = self._whiten_spectrum(dc.detach())
        groups = [whitened[self._scale_indices == index] for index in (_LUMA, _CHROMA)]
        scales = [torch.maximum(group.square().mean().sqrt(), group.abs().max() / _MAX_DEVIATION) for group in groups]
        return (torch.stack(scales) / _SCALE_UNIT).clamp(*SCALE_RANGE)

    def estimate_water_level(self, scales: Tensor) -> float:
        """Return a water level for an image of which only the `scales` are known."""
        return self.water_level * _SCALE_UNIT * scales.max().item()

    def encode(self, dc: Tensor, scales: Tensor, water_level: float) -> Tensor:
        plan = self._adapt_plan(scales, water_level)
        normalized = (self._whiten_spectrum(dc) / self._expand_scales(scales)).flatten()[self._order]
        return encode_coefficients(_resize_vector(normalized, len(plan.std)) * plan.std, plan)

    def decode(self, received: Received, scales: Tensor, water_level: float) -> tuple[Tensor, Tensor]:
        """Return the estimate of `dc`, and the expected squared error in a block."""
        plan = self._adapt_plan(scales, water_level)
        mean, variance = estimate_coefficients(received, plan, _GRID_SIZE)
        inverse_order = self._order.argsort()
        std = self._spectrum.to(mean) * self._expand_scales(scales)
        spectrum = _resize_vector(mean / plan.std, len(inverse_order))[inverse_order].view_as(std) * std
        errors = (
            _resize_vector(variance / plan.std.square(), len(inverse_order), 1)[inverse_order].view_as(std)
            * std.square()
        )
        row_dct, column_dct = (build_dct_matrix(size).to(mean) for size in self._grid)
        return (row_dct.T @ spectrum @ column_dct).permute(1, 2, 0), errors.sum() / math.prod(self._grid)

    def _expand_scales(self, scales: Tensor) -> Tensor:
        return F.pad(_SCALE_UNIT * scales, (0, 1), value=1)[self._scale_indices]

    def _whiten_spectrum(self, dc: Tensor) -> Tensor:
        row_dct, column_dct = (build_dct_matrix(size).to(dc) for size in self._grid)
        return row_dct @ dc.permute(2, 0, 1) @ column_dct.T / self._spectrum.to(dc)

    def _adapt_plan(self, scales: Tensor, water_level: float) -> CodePlan:
        plan = self._plan.move_to(scales.device)
        relative_scales = self._expand_scales(scales).flatten()[self._order] * self.water_level / water_level
        factors = _resize_vector((relative_scales**0.4).clamp(0.1, 8), len(plan.std))
        return plan._replace(amplitudes=plan.amplitudes * factors, radii=plan.radii * factors[: len(plan.radii), None])


@lru_cache(8)
def build_low_pass_code(spec: MessageSpec, symbol_count: int) -> LowPassCode:
    with torch.inference_mode(False):  # The cached tensors also serve training.
        return LowPassCode(spec, symbol_count)


def count_low_pass_symbols(spec: MessageSpec) -> int:
    """Return about how many symbols the low-pass image is worth."""
    return round(spec.block_count * min(0.09 * spec.symbols_per_block, 4.5))


def _resize_vector(values: Tensor, size: int, padding_value: float = 0) -> Tensor:
    """Truncate or pad a vector to `size`."""
    return F.pad(values, (0, size - len(values)), value=padding_value)
