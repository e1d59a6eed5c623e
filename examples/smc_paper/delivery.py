"""A component's accuracy after its own delivery over AWGN: analog, or digital in the same number of symbols."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from semlink.components.adapter import AdapterWeights
from semlink.components.analog_delivery import simulate_awgn_delivery
from semlink.components.lesson import Lesson
from semlink.radio.link_adaptation import select_mcs_by_threshold
from semlink.radio.settings import ChannelSettings

type AccuracyBySnr = dict[int, float]

_SNRS_DB = (-8, -6, -4, -2, 0, 2, 4, 8, 12)
_ROUNDING_OFFSETS = (0.5, 0.35, 0.2)  # An offset below 0.5 gives the quantizer a dead zone.


def measure_analog_curve(fine_tuner: Lesson, split: int, weights: AdapterWeights, trial_count: int) -> AccuracyBySnr:
    """Return the accuracy at each SNR, averaged over `trial_count` noise realizations."""
    curve = {}
    for snr_db in _SNRS_DB:
        deliveries = (simulate_awgn_delivery(weights, snr_db, seed) for seed in range(trial_count))
        curve[snr_db] = float(np.mean([fine_tuner.compute_main_metric(split, noisy) for noisy in deliveries]))
    return curve


def measure_digital_curve(fine_tuner: Lesson, split: int, candidates: list[AdapterWeights]) -> AccuracyBySnr:
    """Use analog delivery's symbol count with each SNR's MCS, with no block errors, no CRC and an ideal entropy code.

    Each point is the maximum over `candidates` and `_ROUNDING_OFFSETS`.
    """
    curve = {}
    for snr_db in _SNRS_DB:
        mcs, repetition_count = select_mcs_by_threshold(ChannelSettings(snr_db=snr_db))
        bits_per_value = mcs.bits_per_symbol * mcs.code_rate / repetition_count / 2
        curve[snr_db] = max(
            fine_tuner.compute_main_metric(split, _quantize_to_budget(weights, bits_per_value, rounding_offset))
            for weights in candidates
            for rounding_offset in _ROUNDING_OFFSETS
        )
    return curve


def plot_curves(curves: dict[str, AccuracyBySnr], path: Path) -> None:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), "o-", label=label)
    axes.set(xlabel="SNR of the component's delivery (dB)", ylabel="accuracy")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def _quantize_to_budget(weights: AdapterWeights, bits_per_value: float, rounding_offset: float) -> AdapterWeights:
    """Return `weights` after the finest uniform quantizer whose entropy is at most `bits_per_value`."""
    value_count = sum(weight.numel() for weight in weights.values())
    max_magnitude = max(weight.abs().max().item() for weight in weights.values())
    for step_size in np.geomspace(0.01, 2, 150) * max_magnitude:
        results = {name: _quantize_tensor(weight, step_size, rounding_offset) for name, weight in weights.items()}
        if sum(entropy_bits for _, entropy_bits in results.values()) <= bits_per_value * value_count:
            break
    return {name: reconstruction for name, (reconstruction, _) in results.items()}


def _quantize_tensor(weight: Tensor, step_size: float, rounding_offset: float) -> tuple[Tensor, float]:
    """Return the reconstruction from each level's centroid, and the total entropy of the levels in bits."""
    levels = weight.sign() * (weight.abs() / step_size + rounding_offset).floor()
    _, level_indices, counts = levels.unique(return_inverse=True, return_counts=True)
    centroids = torch.bincount(level_indices.flatten(), weight.flatten()) / counts
    return centroids[level_indices], -(counts * (counts / counts.sum()).log2()).sum().item()
