"""Fits the adaptive codec's closed-form path to sample images: the border filter, the classes and their code."""

import torch
from torch import Tensor

from semlink.tasks.image.adaptive.block_plans import expand_offsets, order_weights
from semlink.tasks.image.adaptive.class_bases import BASIS_COUNT, SYMMETRY_COUNT, ClassBases, apply_symmetries
from semlink.tasks.image.adaptive.codec import AdaptiveCodec
from semlink.tasks.image.adaptive.lapped_dct import DC_COUNT, ROTATED_COUNT, LappedDct
from semlink.tasks.image.lapped_transform import center_blocks, split_into_blocks
from semlink.tasks.image.message_spec import PHOTO_BLOCK_SIDE
from semlink.tasks.image.spiral_code import build_cost_model, compute_symbol_price, design_code, rank_symbols

_MAX_STEP_COUNT = 400
_MAX_BLOCK_COUNT = 240_000
_ITERATION_COUNT = 14
_CHUNK_BLOCK_COUNT = 512
_SHRINKAGE_BLOCK_COUNT = 30  # The weight of a covariance's diagonal, as a number of blocks.
# The operating points that the classes are fitted for: about 7 dB, at these symbol counts, in these tiers.
_THRESHOLD = 2.8
_SYMBOL_COUNTS = torch.tensor([5, 11, 17, 27, 40, 58, 88, 135])
_TIERS = torch.tensor([0, 1, 1, 2, 3, 3, 3, 3])


def fit_closed_form_path(codec: AdaptiveCodec, crops: list[Tensor]) -> None:
    """Fit `codec` to 8-bit `crops`, each [height, width, 3], in a time proportional to their number, up to a limit."""
    step_count = min(_MAX_STEP_COUNT, len(crops))
    _fit_border_filter(codec.transform, crops[:step_count])
    codec.class_code.design_codewords(_MAX_STEP_COUNT)
    fit_classes(
        codec.class_bases, torch.cat([_sample_blocks(codec, crop, _MAX_BLOCK_COUNT // len(crops)) for crop in crops])
    )


def fit_classes(class_bases: ClassBases, blocks: Tensor) -> None:
    """Run Lloyd's algorithm on [blocks, AC_COUNT], with the transmitter's own cost as the distance.

    Early iterations use a part of the blocks, and the last ones all of them.
    """
    blocks = blocks[torch.randperm(len(blocks))]
    for basis_index in range(BASIS_COUNT):
        seeds = blocks[torch.randint(len(blocks), (_SHRINKAGE_BLOCK_COUNT if basis_index else 5000,))]
        _fit_basis(class_bases, basis_index, seeds, seeds.abs().mean(1) + 0.1)
    for iteration in range(_ITERATION_COUNT):
        part_count = 1 if iteration >= _ITERATION_COUNT - 2 else max(1, len(blocks) // 40_000)
        part = blocks[iteration % part_count :: part_count]
        classes, gains = _assign_classes(class_bases, part)
        for basis_index in (classes // SYMMETRY_COUNT).unique().tolist():
            is_member = classes // SYMMETRY_COUNT == basis_index
            _fit_basis(
                class_bases, basis_index, apply_symmetries(part[is_member], classes[is_member]), gains[is_member]
            )


def _fit_border_filter(transform: LappedDct, crops: list[Tensor]) -> None:
    """Minimize a smoothed L1 norm of the coefficients, to which the linear code's error is roughly proportional."""
    log_filter = torch.zeros_like(transform.difference_filter, requires_grad=True)
    optimizer = torch.optim.Adam([log_filter], 0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(crops))
    for crop in crops:
        with torch.enable_grad():
            transform.difference_filter = log_filter.matrix_exp()
            coefficients = transform.analyze_planes(
                center_blocks(split_into_blocks(crop[None], PHOTO_BLOCK_SIDE), PHOTO_BLOCK_SIDE)
            )
            ((coefficients.square() + 0.02**2).sqrt().mean() - 0.0199).log().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    transform.difference_filter = log_filter.detach().matrix_exp()


def _sample_blocks(codec: AdaptiveCodec, crop: Tensor, block_count: int) -> Tensor:
    """Return random blocks of `crop`, in units of the water level that puts 6% of its coefficients above threshold."""
    blocks = codec.compute_coefficients(crop[None]).flatten(0, 2)[:, DC_COUNT:]
    magnitudes = blocks.abs().flatten()
    water_level = magnitudes.kthvalue(int(0.94 * len(magnitudes))).values / _THRESHOLD + 0.002
    return blocks[torch.randperm(len(blocks))[:block_count]] / water_level


def _assign_classes(class_bases: ClassBases, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return each block's class of least cost, and its gain."""
    spectra, component_order = class_bases.sort_spectra()
    gains, symbol_order = rank_symbols(spectra, _THRESHOLD)
    gains = gains[:, _SYMBOL_COUNTS - 1]
    plans = design_code(spectra[:, None] * gains[..., None], symbol_order[:, None], _SYMBOL_COUNTS.expand_as(gains))
    model = build_cost_model(plans)
    weights = order_weights(model.cost_weights, component_order, 1)
    offsets = expand_offsets(model.cost_offset + compute_symbol_price(_THRESHOLD) * _SYMBOL_COUNTS, _TIERS)
    costs = (
        class_bases.compute_weighted_energies(chunk, weights) + offsets for chunk in blocks.split(_CHUNK_BLOCK_COUNT)
    )
    choices = torch.cat([chunk_costs.flatten(1).min(1).indices for chunk_costs in costs])
    classes = choices // len(_TIERS)
    return classes, gains[classes // SYMMETRY_COUNT, choices % len(_TIERS)]


def _fit_basis(class_bases: ClassBases, basis_index: int, blocks: Tensor, gains: Tensor) -> None:
    """Set one basis and its spectrum from its members. A block's cost, and so its weight, grows with its gain."""
    normalized = blocks / gains[:, None]
    weights = gains**0.7 / (gains**0.7).sum()
    variances = weights @ normalized.square() + 1e-8
    rotated = normalized[:, :ROTATED_COUNT]
    shrinkage = min(0.5, _SHRINKAGE_BLOCK_COUNT / len(blocks))
    covariance = ((rotated.T * weights) @ rotated).lerp(variances[:ROTATED_COUNT].diag(), shrinkage)
    variances[:ROTATED_COUNT], class_bases.bases[basis_index] = torch.linalg.eigh(covariance)
    std = variances.clamp_min(1e-8).sqrt()
    class_bases.std[basis_index] = (std / std.mean()).clamp_min(1e-3)
