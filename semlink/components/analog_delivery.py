"""Analog delivery, as in the SMC paper: the adapter weights are the channel symbols, so they are installed noisy."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.components.adapter import AdapterWeights, WeightShapes
from semlink.errors import ConflictError, InputError
from semlink.radio.signal import Received, compute_energy, to_symbols, to_values
from semlink.utils.math import ceil_div


def modulate_weights(weights: AdapterWeights) -> tuple[Tensor, float]:
    """Return unit-power symbols of two values each, in sorted name order, and the scale that they were divided by."""
    values = torch.cat([weights[name].flatten() for name in sorted(weights)])
    symbols = to_symbols(F.pad(values, (0, len(values) % 2)))
    scale = max(compute_energy(symbols).mean().sqrt().item(), 1e-12)
    return symbols / scale, scale


def demodulate_weights(received: Received, scale: float, shapes: WeightShapes, min_snr_db: float) -> AdapterWeights:
    """Invert `modulate_weights`. Raise ConflictError if the mean noise power gives an SNR below `min_snr_db`."""
    names = sorted(shapes)
    value_counts = [shapes[name].numel() for name in names]
    value_count = sum(value_counts)
    expected_count = ceil_div(value_count, 2)
    if len(received.symbols) != expected_count:
        raise InputError(
            f"expected {expected_count:,} symbols for {value_count:,} values, got {len(received.symbols):,}"
        )
    snr_db = round(-10 * math.log10(max(received.snr.reciprocal().mean().item(), 1e-12)), 2)
    if snr_db < min_snr_db:
        raise ConflictError(
            f"the analog weights were received at {snr_db:g} dB, below the manifest's min_snr_db of {min_snr_db:g} dB",
            code="snr_too_low",
            parameter="min_snr_db",
        )
    flat_weights = to_values(received.symbols * scale)[:value_count].split(value_counts)
    return {name: weight.view(shapes[name]) for name, weight in zip(names, flat_weights, strict=True)}


def simulate_awgn_delivery(weights: AdapterWeights, snr_db: float, seed: int) -> AdapterWeights:
    """Return `weights` after analog delivery over AWGN at `snr_db`."""
    from semlink.radio.channel import Channel  # Imports Numba, which would add 80 MB to a receiver.

    symbols, scale = modulate_weights(weights)
    shapes = {name: weight.shape for name, weight in weights.items()}
    return demodulate_weights(Channel(snr_db=snr_db)(symbols, seed=seed), scale, shapes, min_snr_db=-math.inf)
