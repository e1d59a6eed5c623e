"""The receiver's estimate of the blocks' levels, from their codewords, their base symbols and their neighbors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received, compute_energy
from semlink.tasks.image.adaptive.block_plans import BlockPlans
from semlink.tasks.image.adaptive.class_code import MAX_CODEWORD_LENGTH, compute_class_scores
from semlink.tasks.image.adaptive.layout import LEVELS, AdaptiveLayout
from semlink.tasks.image.level_code import MIN_POSTERIOR, build_interleaver, compute_level_scores
from semlink.tasks.image.level_trellis import LevelTrellis

_LEVEL_DISTANCES = (torch.arange(len(LEVELS)) - torch.arange(len(LEVELS))[:, None]).abs()
_NEIGHBOR_PRIOR = F.normalize(0.02 + torch.exp(-0.9 * _LEVEL_DISTANCES), p=1, dim=1)
_MAX_PAYLOAD_EVIDENCE = 4.0  # In nats. It is bounded because a block may be unlike its level, as in a flat image.
_MIN_SHORTCUT_POSTERIOR = 0.99  # If all levels reach it and the sums agree, forward-backward is skipped.
_PAYLOAD_EVIDENCE_WEIGHT = 0.5
_PAYLOAD_EVIDENCE_LENGTH = 12


class DetectedLevels(NamedTuple):
    """For each block: its level index, that level's probability, and the index of its first symbol after the base.

    `is_aligned` marks the blocks whose `extra_offsets` are probably right.
    """

    levels: Tensor
    confidence: Tensor
    extra_offsets: Tensor
    is_aligned: Tensor


@torch.no_grad()
def detect_levels(
    level_section: Received, base: Received, gain: float, plans: BlockPlans, layout: AdaptiveLayout
) -> DetectedLevels:
    """Decode one message's levels. `base` is [blocks, base_count], and its analog symbols were multiplied by `gain`."""
    scores = compute_level_scores(level_section, layout.level_amplitude).float()
    scores = scores + _score_base_symbols(base, gain, plans)
    scores = scores.nan_to_num(0, 0, 0).clamp(-1e6, 1e6)  # Arbitrary symbols must still give levels of the right sum.
    posterior = scores.softmax(1).T.reshape(-1, *layout.spec.grid)
    neighbor_totals = F.avg_pool2d(posterior, 3, 1, 1, divisor_override=1) - posterior
    scores = scores + (neighbor_totals.flatten(1).T.clamp_min(1e-6) @ _NEIGHBOR_PRIOR).log()

    interleaver = build_interleaver(layout.spec.block_count)
    trellis = LevelTrellis(layout.spec.block_count, layout.mean_level, LEVELS)
    interleaved_scores = scores[None, interleaver].double()
    choices = trellis.find_best_choices(interleaved_scores)
    path_levels = choices[0, interleaver.argsort()]
    local_posterior, local_levels = scores.softmax(1).max(1)
    path_posterior = local_posterior
    if local_posterior.min() < _MIN_SHORTCUT_POSTERIOR or not path_levels.equal(local_levels):
        log_posterior = trellis.compute_log_posterior(interleaved_scores, choices)
        path_posterior = log_posterior.exp()[0, interleaver.argsort()].float()

    is_aligned = path_posterior > MIN_POSTERIOR
    levels = path_levels.where(is_aligned, local_levels)
    confidence = path_posterior.where(is_aligned, local_posterior)
    return DetectedLevels(levels, confidence, layout.compute_extra_offsets(path_levels), is_aligned)


def _score_base_symbols(base: Received, gain: float, plans: BlockPlans) -> Tensor:
    """Return [blocks, levels] log-likelihoods, with the analog symbols modeled as Gaussian."""
    symbols = base.symbols[:, :_PAYLOAD_EVIDENCE_LENGTH]
    snr = base.snr[:, :_PAYLOAD_EVIDENCE_LENGTH]
    code = plans.plans
    linear_powers = code.amplitudes.square().unflatten(-1, (-1, 2)).sum(-1)
    powers = torch.cat([linear_powers, code.radii.square().flatten(-2)], -1).gather(-1, code.symbol_order).mean(0)
    received_energy = compute_energy(symbols) * snr
    class_section = Received(symbols[:, :MAX_CODEWORD_LENGTH], snr[:, :MAX_CODEWORD_LENGTH])
    level_scores = []
    for level_powers, codebook, start in zip(powers, plans.codebooks, plans.class_symbol_counts.tolist(), strict=True):
        signal_snr = gain**2 * level_powers[: snr[:, start:].shape[1]] * snr[:, start:]
        analog_scores = received_energy[:, start:] * signal_snr / (1 + signal_snr) - signal_snr.log1p()
        class_scores = compute_class_scores(class_section, codebook)
        level_scores.append(class_scores.amax(1) - math.log(len(codebook)) + analog_scores.sum(1))
    scores = _PAYLOAD_EVIDENCE_WEIGHT * torch.stack(level_scores, 1)
    return (scores - scores.amax(1, keepdim=True)).clamp_min(-_MAX_PAYLOAD_EVIDENCE)
