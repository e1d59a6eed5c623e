"""The channel code of a block's class: a spherical code whose size and energy grow with the block's level."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.radio.signal import Received, compute_energy, to_symbols, to_values
from semlink.tasks.image.adaptive.layout import AdaptiveLayout
from semlink.tasks.image.spiral_code import compute_symbol_price

# A level's tier allows the first classes only, because a weak block gains less from a class than its index costs.
TIER_CLASS_COUNTS = torch.tensor([1, 16, 64, 256])
TIER_SYMBOL_COUNTS = torch.tensor([0, 3, 4, 6])
CLASS_COUNT = int(TIER_CLASS_COUNTS[-1])
MAX_CODEWORD_LENGTH = int(TIER_SYMBOL_COUNTS[-1])
_TIER_ENERGIES = torch.tensor([0, 10.5, 14, 16.5])  # Over the noise power, for about 1% of errors.
_TIER_THRESHOLDS = torch.tensor([6.0, 15, 33])  # A block's cost over that of one bit of its class.


def assign_tiers(layout: AdaptiveLayout) -> Tensor:
    """Return each level's tier: the largest that is worth its symbols and its energy."""
    price = compute_symbol_price(layout.spec.threshold)
    bit_cost = 0.7 * price + 2 * 2.2 * _compute_margin(layout)
    block_costs = layout.count_nominal_symbols().double() * (4 * layout.spec.snr + price)
    tiers = torch.bucketize((block_costs / bit_cost).float(), _TIER_THRESHOLDS)
    affordable_tiers = torch.bucketize(layout.count_block_symbols() // 2, TIER_SYMBOL_COUNTS, right=True) - 1
    return torch.minimum(tiers, affordable_tiers)


def compute_class_energies(tiers: Tensor, layout: AdaptiveLayout) -> Tensor:
    """Return each level's codeword energy, in symbols of power 1. A stronger block loses more by a wrong class."""
    importance = (layout.count_nominal_symbols() / layout.spec.symbols_per_block) ** 0.25
    return _TIER_ENERGIES[tiers] * importance * _compute_margin(layout) / layout.spec.snr


class ClassCode(nn.Module):
    """`codewords` is [tiers, classes, values], with a norm of 1, and zeros past a tier's size and length."""

    codewords: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("codewords", torch.zeros(len(TIER_CLASS_COUNTS), CLASS_COUNT, 2 * MAX_CODEWORD_LENGTH))

    def design_codewords(self, step_count: int) -> None:
        """Spread each tier's codewords on the sphere, by gradient descent on a union bound."""
        for tier in range(1, len(TIER_CLASS_COUNTS)):
            points = torch.randn(int(TIER_CLASS_COUNTS[tier]), 2 * int(TIER_SYMBOL_COUNTS[tier]), requires_grad=True)
            optimizer = torch.optim.Adam([points], 0.03)
            for _ in range(step_count):
                with torch.enable_grad():
                    directions = F.normalize(points, dim=1)
                    cosines = directions @ directions.T - 2 * torch.eye(len(points))
                    (_TIER_ENERGIES[tier] / 2 * cosines).logsumexp((0, 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
            self.codewords[tier, : len(points), : points.shape[1]] = F.normalize(points.detach(), dim=1)

    def build_codebooks(self, tiers: Tensor, energies: Tensor) -> list[Tensor]:
        """Return each level's codewords, [classes, MAX_CODEWORD_LENGTH] symbols, on the CPU."""
        return [
            to_symbols(self.codewords[tier, : TIER_CLASS_COUNTS[tier]].cpu() * energy.sqrt())
            for tier, energy in zip(tiers, energies, strict=True)
        ]


def compute_class_scores(received: Received, codebook: Tensor) -> Tensor:
    """Return ln p(y | class) − ln p(y | zeros), [blocks, classes], from the codewords' first symbols, [blocks, n]."""
    codewords = codebook[:, : received.snr.shape[1]]
    correlation = to_values(received.symbols * received.snr) @ to_values(codewords).T
    return 2 * correlation - received.snr @ compute_energy(codewords).T


def _compute_margin(layout: AdaptiveLayout) -> float:
    """Return the factor on `_TIER_ENERGIES`. It covers at least a channel 6 dB below the tuned SNR."""
    return float(5.4 * layout.energy_surplus**0.3)
