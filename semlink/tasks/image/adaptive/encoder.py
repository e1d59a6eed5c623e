"""The transmitter's half of the adaptive codec: from one image's coefficients to its message."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from semlink.radio.signal import compute_energy
from semlink.tasks.image.adaptive.allocation import Allocation, allocate_blocks
from semlink.tasks.image.adaptive.block_plans import BlockPlans
from semlink.tasks.image.adaptive.class_bases import SYMMETRY_COUNT, ClassBases
from semlink.tasks.image.adaptive.class_code import MAX_CODEWORD_LENGTH
from semlink.tasks.image.adaptive.lapped_dct import DC_COUNT
from semlink.tasks.image.adaptive.layout import WATER_LEVEL_UNIT, AdaptiveLayout
from semlink.tasks.image.level_code import encode_levels
from semlink.tasks.image.low_pass import build_low_pass_code
from semlink.tasks.image.scale_code import encode_scales
from semlink.tasks.image.spiral_code import encode_coefficients

_CHUNK_BLOCK_COUNT = 2048


def encode_message(coefficients: Tensor, class_bases: ClassBases, plans: BlockPlans, layout: AdaptiveLayout) -> Tensor:
    """Return the symbols, of mean power 1, for [rows, columns, 768] `coefficients`."""
    device = coefficients.device
    ac = coefficients.flatten(0, 1)[:, DC_COUNT:]
    allocation = allocate_blocks(ac, class_bases, plans, layout)
    extra_offsets = layout.compute_extra_offsets(allocation.levels)
    blocks = torch.arange(layout.spec.block_count)

    low_pass_code = build_low_pass_code(layout.spec, layout.low_pass_count)
    low_pass_scales = low_pass_code.measure_scales(coefficients[..., :DC_COUNT])
    low_pass = low_pass_code.encode(coefficients[..., :DC_COUNT], low_pass_scales, allocation.water_level)
    payload = low_pass.new_zeros(layout.section_sizes[-1])
    for chunk in blocks.split(_CHUNK_BLOCK_COUNT):
        symbols = _encode_blocks(ac[chunk], chunk, allocation, class_bases, plans)
        positions = torch.arange(symbols.shape[1])
        levels = allocation.levels[chunk, None]
        is_sent = positions < plans.analog_symbol_counts[levels]
        block_positions = positions + plans.class_symbol_counts[levels]
        indices = layout.compute_symbol_indices(chunk, extra_offsets[chunk], block_positions)
        payload[indices[is_sent]] = symbols[is_sent]

    # Only the analog symbols are normalized, so that the content cannot weaken the side information.
    levels = encode_levels(allocation.levels, layout.level_amplitude)
    class_symbols = pad_sequence(plans.codebooks, batch_first=True)[allocation.levels, allocation.classes]
    side_energy = layout.section_sizes[0] + float(compute_energy(levels).sum() + compute_energy(class_symbols).sum())
    analog_energy = compute_energy(low_pass).sum() + torch.view_as_real(payload).square().sum()
    gain = ((layout.spec.symbol_count - side_energy) / analog_energy).sqrt()
    payload = payload * gain
    positions = torch.arange(MAX_CODEWORD_LENGTH).expand(layout.spec.block_count, -1)
    is_sent = positions < plans.class_symbol_counts[allocation.levels, None]
    indices = layout.compute_symbol_indices(blocks, extra_offsets, positions)
    payload[indices[is_sent]] = class_symbols[is_sent].to(device)

    scalars = [gain * math.sqrt(2 * layout.spec.snr), gain.new_tensor(allocation.water_level / WATER_LEVEL_UNIT)]
    scales = encode_scales(torch.cat([torch.stack(scalars), low_pass_scales]), layout.spec.scale_symbol_count)
    return torch.cat([scales, levels.to(device), low_pass * gain, payload])


def _encode_blocks(
    ac: Tensor, blocks: Tensor, allocation: Allocation, class_bases: ClassBases, plans: BlockPlans
) -> Tensor:
    """Return the analog symbols of `blocks`, [blocks, n], with unused ones after each block's count."""
    classes = allocation.classes[blocks]
    bases = classes // SYMMETRY_COUNT
    plan = plans.plans.select(bases, allocation.levels[blocks]).move_to(ac.device)
    components = class_bases.compute_components(ac, classes.to(ac.device))
    components = components.gather(1, plans.component_order[bases, : plan.std.shape[1]].to(ac.device))
    components = F.pad(components, (0, plan.std.shape[1] - components.shape[1]))
    return encode_coefficients(components / allocation.water_level, plan)
