"""An image's scale as side information.

Normalizing a message to unit power divides it by a scale that depends on the content. The receiver needs that scale, so
it crosses the channel too: u = ln(scale) is sent as the phases exp(j·k·u) of a few symbols.
"""

import torch
from torch import Tensor

from semlink.radio.signal import Received, to_values

_FREQUENCIES = torch.tensor([1.0, 3.0, 4.0, 7.0, 10.0, 14.0])
SCALE_CODEWORD_LENGTH = len(_FREQUENCIES)
_GRID = torch.linspace(-4.0, 2.0, 1201)  # Shorter than the code's period, 2π.
SCALE_RANGE = (_GRID[0].exp().item(), _GRID[-1].exp().item())
_LOG_PRIOR = -3 * torch.log1p(((_GRID + 0.15) / 0.35).square())  # Most images are near u = 0, and flat ones far below.
_CODEWORDS = to_values(torch.exp(1j * _GRID[:, None] * _FREQUENCIES)).T
_SYMBOLS_PER_REPETITION = 4096
_MAX_REPETITIONS = 64


def count_scale_symbols(total_count: int) -> int:
    """Return how many of a message's `total_count` symbols carry its scale. Larger messages repeat the codeword."""
    return SCALE_CODEWORD_LENGTH * min(_MAX_REPETITIONS, 1 + total_count // _SYMBOLS_PER_REPETITION)


def encode_scale(scale: Tensor, symbol_count: int) -> Tensor:
    """Return [batch, symbol_count] unit-power symbols for `scale`, [batch, 1]."""
    phases = scale.log().clamp(_GRID[0].item(), _GRID[-1].item()) * _FREQUENCIES.to(scale)
    return torch.polar(torch.ones_like(phases), phases).repeat(1, symbol_count // SCALE_CODEWORD_LENGTH)


def decode_scale(received: Received) -> Tensor:
    """Return exp E[u | y], [batch, 1], under ln p(y | u) = 2 Σ snr · Re(y · exp(−j·k·u)) + constant."""
    combined = (received.symbols * received.snr).unflatten(1, (-1, SCALE_CODEWORD_LENGTH)).sum(1)
    correlation = to_values(combined) @ _CODEWORDS.to(received.snr)
    posterior = (2 * correlation + _LOG_PRIOR.to(correlation)).softmax(-1)
    return (posterior @ _GRID.to(correlation)).exp()[:, None]


def encode_scales(scales: Tensor, symbol_count: int) -> Tensor:
    """Return one message's `scales`, [n], in `symbol_count` symbols each. They are interleaved against fading."""
    return encode_scale(scales[:, None], symbol_count).T.flatten()


def decode_scales(received: Received, scale_count: int) -> Tensor:
    """Invert `encode_scales`."""
    return decode_scale(Received(*(field.view(-1, scale_count).T for field in received)))[:, 0]
