"""The analog code and the cost model of every class at every level, for one layout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.tasks.image.adaptive.class_bases import SYMMETRY_COUNT, ClassBases
from semlink.tasks.image.adaptive.class_code import (
    CLASS_COUNT,
    TIER_CLASS_COUNTS,
    TIER_SYMBOL_COUNTS,
    ClassCode,
    assign_tiers,
    compute_class_energies,
)
from semlink.tasks.image.adaptive.layout import AdaptiveLayout
from semlink.tasks.image.spiral_code import CodePlan, build_cost_model, design_code, rank_symbols


class BlockPlans(NamedTuple):
    """`plans` is [bases, levels, ...], on each basis's `component_order`. `codebooks` and the counts are by level.

    `weights`, [bases, components, 2 · levels], and `offsets`, [classes, 2 · levels], model each level's cost and then
    each level's energy. A class outside a level's tier has an infinite cost.
    """

    plans: CodePlan
    component_order: Tensor
    codebooks: list[Tensor]
    class_symbol_counts: Tensor
    analog_symbol_counts: Tensor
    weights: Tensor
    offsets: Tensor
    unplanned_variances: Tensor  # [bases, levels]: the total variance of the components after the plan's last.


def build_block_plans(class_bases: ClassBases, class_code: ClassCode, layout: AdaptiveLayout) -> BlockPlans:
    """Return the plans, on the CPU. A level's gain puts the last of its nominal symbols at the layout's threshold."""
    spectra, component_order = class_bases.sort_spectra()
    tiers = assign_tiers(layout)
    class_symbol_counts = TIER_SYMBOL_COUNTS[tiers]
    analog_symbol_counts = layout.count_block_symbols() - class_symbol_counts
    gains, symbol_order = rank_symbols(spectra, layout.spec.threshold)
    level_gains = gains[:, (layout.count_nominal_symbols() - class_symbol_counts - 1).clamp_min(0)]
    std = spectra[:, None] * level_gains[..., None]
    plans = design_code(std, symbol_order[:, None], analog_symbol_counts.expand(len(spectra), -1))

    model = build_cost_model(plans)
    cost_weights = order_weights(model.cost_weights, component_order, 1)
    weights = torch.cat([cost_weights, order_weights(model.energy_weights, component_order, 0)], -1)
    codeword_energies = compute_class_energies(tiers, layout)
    class_energies = 2 * layout.spec.snr * codeword_energies
    offsets = torch.cat([model.cost_offset + class_energies, model.energy_offset + class_energies], 1)
    offsets = expand_offsets(offsets, tiers)
    unplanned_variances = std[..., plans.std.shape[-1] :].square().sum(-1).float()
    return BlockPlans(
        plans,
        component_order,
        class_code.build_codebooks(tiers, codeword_energies),
        class_symbol_counts,
        analog_symbol_counts,
        weights,
        offsets,
        unplanned_variances,
    )


def expand_offsets(offsets: Tensor, tiers: Tensor) -> Tensor:
    """Convert [bases, n] to [classes, n]. The first columns are the levels' costs, infinite outside their `tiers`."""
    expanded = offsets.repeat_interleave(SYMMETRY_COUNT, 0)
    expanded[:, : len(tiers)].masked_fill_(torch.arange(CLASS_COUNT)[:, None] >= TIER_CLASS_COUNTS[tiers], torch.inf)
    return expanded


def order_weights(weights: Tensor, component_order: Tensor, unplanned_weight: float) -> Tensor:
    """Convert [bases, levels, planned components] to [bases, components, levels], in the components' stored order."""
    padded = F.pad(weights, (0, component_order.shape[1] - weights.shape[-1]), value=unplanned_weight).mT
    return padded.gather(1, component_order.argsort()[..., None].expand_as(padded))
