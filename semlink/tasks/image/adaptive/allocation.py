"""The transmitter's choice of the water level, and of each block's level and class."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from semlink.tasks.image.adaptive.block_plans import BlockPlans
from semlink.tasks.image.adaptive.class_bases import SYMMETRY_COUNT, ClassBases
from semlink.tasks.image.adaptive.layout import LEVELS, AdaptiveLayout
from semlink.tasks.image.level_code import build_interleaver
from semlink.tasks.image.level_trellis import LevelTrellis
from semlink.tasks.image.spiral_code import compute_symbol_price

_MIN_WATER_LEVEL = 0.001
_MAX_WATER_LEVEL = 0.35
_BLOCK_ENERGY_FRACTION = 0.8  # The levels and the low-pass image take the rest.
_BISECTION_STEP_COUNT = 10
_CHUNK_BLOCK_COUNT = 256
_PILOT_BLOCK_COUNT = 512
_PILOT_BASIS_COUNT = 2


class Allocation(NamedTuple):
    """`levels` are indices into `LEVELS`. They and `classes` are [blocks]."""

    water_level: float
    levels: Tensor
    classes: Tensor


@torch.no_grad()
def allocate_blocks(
    coefficients: Tensor, class_bases: ClassBases, plans: BlockPlans, layout: AdaptiveLayout
) -> Allocation:
    """Return the allocation of least expected distortion for one image's [blocks, AC_COUNT] `coefficients`."""
    interleaver = build_interleaver(layout.spec.block_count)
    weights = plans.weights.to(coefficients.device)

    # The classes depend little on the water level, so a pilot search over a few blocks and classes estimates it.
    pilot_coefficients = coefficients[interleaver[:_PILOT_BLOCK_COUNT]]
    pilot_energies = class_bases.compute_weighted_energies(pilot_coefficients, weights[:_PILOT_BASIS_COUNT]).cpu()
    pilot_level = _find_water_level(pilot_energies, plans.offsets[: pilot_energies.shape[1]], layout)

    basis_count = math.ceil(max(map(len, plans.codebooks)) / SYMMETRY_COUNT)
    candidates = [
        _select_classes(class_bases.compute_weighted_energies(chunk, weights[:basis_count]).cpu(), plans, pilot_level)
        for chunk in coefficients.split(_CHUNK_BLOCK_COUNT)
    ]
    classes, energies, offsets = (torch.cat(parts) for parts in zip(*candidates, strict=True))
    water_level = _find_water_level(energies, offsets, layout)

    costs = (energies / water_level**2 + offsets)[interleaver, 0, : len(LEVELS)]
    trellis = LevelTrellis(layout.spec.block_count, layout.mean_level, LEVELS)
    levels = trellis.find_best_choices(-costs[None].double())[0, interleaver.argsort()]
    return Allocation(water_level, levels, classes.gather(1, levels[:, None])[:, 0])


def _select_classes(energies: Tensor, plans: BlockPlans, water_level: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each block's best class at each level, and its weighted energies and offsets, [blocks, 1, 2 · levels]."""
    offsets = plans.offsets[: energies.shape[1]]
    classes = (energies[..., : len(LEVELS)] / water_level**2 + offsets[:, : len(LEVELS)]).min(1).indices
    indices = classes.repeat(1, 2)[:, None]
    return classes, energies.gather(1, indices), offsets.expand_as(energies).gather(1, indices)


def _find_water_level(energies: Tensor, offsets: Tensor, layout: AdaptiveLayout) -> float:
    """Return the lowest water level at which the blocks' best choices exceed neither the symbols nor the energy."""
    levels = torch.tensor(LEVELS, dtype=torch.float32)
    symbol_costs = compute_symbol_price(layout.spec.threshold) * layout.unit_size * levels
    energy_budget = _BLOCK_ENERGY_FRACTION * 2 * layout.spec.block_energy
    low = _MIN_WATER_LEVEL
    high = _MAX_WATER_LEVEL
    for _ in range(_BISECTION_STEP_COUNT):
        middle = math.sqrt(low * high)
        costs, block_energies = (energies / middle**2 + offsets).split(len(LEVELS), -1)
        choices = (costs + symbol_costs).flatten(1).min(1, keepdim=True).indices
        has_excess_symbols = levels[choices % len(LEVELS)].mean() > layout.mean_level
        has_excess_energy = block_energies.flatten(1).gather(1, choices).mean() > energy_budget
        low, high = (middle, high) if has_excess_symbols or has_excess_energy else (low, middle)
    return high
