"""Transmitter impairments: quantization to a QAM constellation, and peak clipping."""

import torch
from torch import Tensor

from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import compute_energy, db_to_linear


def quantize_and_clip(symbols: Tensor, settings: ChannelSettings) -> Tensor:
    """Apply `settings.qam` and then `settings.clip_db`, where they are set."""
    if settings.qam is not None:
        symbols = quantize_to_qam(symbols, settings.qam)
    return symbols if settings.clip_db is None else clip_power(symbols, settings.clip_db)


def quantize_to_qam(symbols: Tensor, order: int) -> Tensor:
    """Round to the square QAM whose points have mean power 1, with a straight-through gradient."""
    level_count = round(order**0.5)
    step = (6 / (order - 1)) ** 0.5
    parts = torch.view_as_real(symbols.detach().resolve_conj())
    points = ((parts / step).floor().clamp(-level_count // 2, level_count // 2 - 1) + 0.5) * step
    return torch.view_as_complex(points) + (symbols - symbols.detach())


def clip_power(symbols: Tensor, peak_db: float) -> Tensor:
    """Limit |x|² to 10^(peak_db / 10), preserving the phase."""
    return symbols * (compute_energy(symbols) / db_to_linear(peak_db)).clamp_min(1).rsqrt()
