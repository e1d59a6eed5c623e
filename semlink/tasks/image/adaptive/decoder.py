"""The receiver's half of the adaptive codec: from one message to estimates of its blocks' coefficients."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received
from semlink.tasks.image.adaptive.block_plans import BlockPlans
from semlink.tasks.image.adaptive.class_bases import SYMMETRY_COUNT, ClassBases
from semlink.tasks.image.adaptive.class_code import MAX_CODEWORD_LENGTH, compute_class_scores
from semlink.tasks.image.adaptive.lapped_dct import AC_COUNT, COEFFICIENT_COUNT
from semlink.tasks.image.adaptive.layout import LEVELS, SCALE_COUNT, WATER_LEVEL_UNIT, AdaptiveLayout
from semlink.tasks.image.adaptive.level_detection import detect_levels
from semlink.tasks.image.low_pass import build_low_pass_code
from semlink.tasks.image.scale_code import decode_scales
from semlink.tasks.image.spiral_code import estimate_coefficients

_GRID_SIZE = 512


class BlockEstimates(NamedTuple):
    """Each field is [blocks, ...]. `error` is the expected root mean squared error of a sample."""

    coefficients: Tensor
    error: Tensor
    water_level: Tensor
    statistics: Tensor
    classes: Tensor


class MessageDecoder:
    """Decodes one message's side information and low-pass image at once, and any of its blocks on demand."""

    def __init__(self, received: Received, class_bases: ClassBases, plans: BlockPlans, layout: AdaptiveLayout) -> None:
        self._class_bases = class_bases
        self._plans = plans
        self._layout = layout
        scales, levels, low_pass, self._payload = received.split(layout.section_sizes)
        values = decode_scales(scales, SCALE_COUNT)
        self._gain = values[0] / math.sqrt(2 * layout.spec.snr)
        self._water_level = WATER_LEVEL_UNIT * values[1].item()
        low_pass_code = build_low_pass_code(layout.spec, layout.low_pass_count)
        dc, self._dc_variance = low_pass_code.decode(
            low_pass.remove_gain(self._gain), values[2:].detach(), self._water_level
        )
        self._dc = dc.flatten(0, 1)
        base_size = layout.base_count * layout.spec.block_count
        base = Received(*(field[:base_size].view(layout.base_count, -1).T.detach().cpu() for field in self._payload))
        levels = Received(*(field.detach().cpu() for field in levels))
        self._detected = detect_levels(levels, base, self._gain.item(), plans, layout)

    def estimate_blocks(self, blocks: Tensor) -> BlockEstimates:
        """Return the posterior means of the coefficients of `blocks`, which are indices in row-major order."""
        device = self._dc.device
        plans = self._plans
        levels = self._detected.levels[blocks]
        classes, class_posterior = self._detect_classes(blocks, levels)
        bases = classes // SYMMETRY_COUNT
        plan = plans.plans.select(bases, levels).move_to(device)

        start = plans.class_symbol_counts[levels]
        analog = self._read_symbols(blocks, start, plans.analog_symbol_counts[levels], plan.symbol_order.shape[1])
        mean, variance = estimate_coefficients(analog.remove_gain(self._gain), plan, _GRID_SIZE)
        level_confidence = self._detected.confidence[blocks]
        confidence = (class_posterior * level_confidence.sqrt()).to(device)[:, None]
        # With a wrong class, the estimate is noise, and the prior variance remains.
        wrong_class_variance = confidence * mean.detach().square() + plan.std.square()
        spiral_variance = (variance[:, : plan.radii.shape[1]] * (plan.radii[..., 0] > 0)).sum(1)
        planned_variance = (confidence * variance + (1 - confidence) * wrong_class_variance).sum(1)
        ac_variance = planned_variance + plans.unplanned_variances[bases, levels].to(device)

        components = F.pad(confidence * mean * self._water_level, (0, AC_COUNT - mean.shape[1]))
        components = components.gather(1, plans.component_order.argsort()[bases].to(device))
        ac = self._class_bases.compute_coefficients(components, classes.to(device))
        water_level = ac.new_full((len(blocks),), self._water_level)
        dc_variance = self._dc_variance.detach() / water_level.square()
        error = water_level * ((ac_variance + dc_variance) / COEFFICIENT_COUNT).sqrt()
        # Each is divided by its typical value, to center the network's inputs.
        magnitudes = torch.stack([ac_variance / 300, (spiral_variance + 1) / 30, dc_variance / 20, water_level * 30], 1)
        flags = torch.stack([1 - level_confidence * class_posterior, ~self._detected.is_aligned[blocks]], 1)
        statistics = torch.cat([F.one_hot(levels, len(LEVELS)).to(ac), magnitudes.log() / 2, flags.to(ac)], 1)
        return BlockEstimates(torch.cat([self._dc[blocks], ac], 1), error, water_level, statistics, classes.to(device))

    @torch.no_grad()
    def _detect_classes(self, blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each block's most likely class, and its probability."""
        lengths = self._plans.class_symbol_counts[levels]
        symbols, snr = (field.cpu() for field in self._read_symbols(blocks, 0 * lengths, lengths, MAX_CODEWORD_LENGTH))
        classes = torch.zeros_like(levels)
        posterior = torch.ones(len(blocks))
        for level, codebook in enumerate(self._plans.codebooks):
            is_member = levels == level
            scores = compute_class_scores(Received(symbols[is_member], snr[is_member]), codebook)
            posterior[is_member], classes[is_member] = scores.softmax(1).max(1)
        return classes, posterior

    def _read_symbols(self, blocks: Tensor, starts: Tensor, counts: Tensor, width: int) -> Received:
        """Return [blocks, width] symbols from each block's `starts`. Those past `counts`, or misaligned, are erased."""
        offsets = torch.arange(width)
        positions = starts[:, None] + offsets
        is_in_base = positions < self._layout.base_count
        is_usable = (offsets < counts[:, None]) & (is_in_base | self._detected.is_aligned[blocks, None])
        indices = self._layout.compute_symbol_indices(blocks, self._detected.extra_offsets[blocks], positions)
        indices = indices.where(is_usable, 0)
        return Received(self._payload.symbols[indices], self._payload.snr[indices] * is_usable.to(self._dc.device))
