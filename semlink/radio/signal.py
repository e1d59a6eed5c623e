"""Complex symbols: their power, their real-valued view, and the equalizer's output."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class Received(NamedTuple):
    """Equalized symbols x + w, [batch, symbols], and each symbol's linear SNR, 1 / E|w|².

    An SNR of zero marks an erasure, and infinity a noiseless symbol.
    """

    symbols: Tensor
    snr: Tensor

    @classmethod
    def from_numpy(cls, symbols: np.ndarray, snr: np.ndarray) -> Self:
        return cls(torch.from_numpy(symbols), torch.from_numpy(snr))

    @classmethod
    def from_noiseless(cls, symbols: Tensor) -> Self:
        """Return the output of an ideal channel."""
        return cls(symbols, torch.full_like(symbols.real, torch.inf))

    def split(self, sizes: list[int]) -> list[Self]:
        """Return views of consecutive sections of the symbols."""
        return list(map(type(self), self.symbols.split(sizes, -1), self.snr.split(sizes, -1), strict=True))

    def unbind(self) -> list[Self]:
        """Return a view of each message in the batch."""
        return list(map(type(self), self.symbols, self.snr, strict=True))

    def remove_gain(self, gain: Tensor | float) -> Self:
        """Return the observation of x / `gain`. Its `snr` is still the inverse of the noise power."""
        return type(self)(self.symbols / gain, self.snr * gain**2)


def to_symbols(values: Tensor) -> Tensor:
    """Pair consecutive real values along the last axis as complex symbols."""
    return torch.view_as_complex(values.unflatten(-1, (-1, 2)).contiguous())


def to_values(symbols: Tensor) -> Tensor:
    """Invert `to_symbols`."""
    return torch.view_as_real(symbols).flatten(-2)


def compute_energy(symbols: Tensor) -> Tensor:
    """Return |x|² for each symbol."""
    return symbols.real.square() + symbols.imag.square()


def normalize_power(symbols: Tensor) -> Tensor:
    """Scale each row independently to mean power 1 along the last axis."""
    return symbols * compute_energy(symbols).mean(-1, keepdim=True).clamp_min(1e-20).rsqrt()


def db_to_linear(decibels: float) -> float:
    """Return the power ratio."""
    return float(10 ** (decibels / 10))
