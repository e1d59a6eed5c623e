"""The channel code of the levels that set symbol counts: eight biorthogonal codewords, each in two symbols."""

import torch
from torch import Tensor

from semlink.radio.signal import Received, to_symbols, to_values

LEVEL_SYMBOL_COUNT = 2
MIN_POSTERIOR = 0.6  # Symbols are erased unless their alignment has this probability.
_MAX_SCORE = 1e7  # Whatever was received, the trellis must still tell possible paths from impossible ones.
_HADAMARD = torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
_CODEWORDS = to_symbols(torch.cat([_HADAMARD, -_HADAMARD]) / 2)


def encode_levels(choices: Tensor, amplitude: float) -> Tensor:
    """Return [..., 2 · cells] symbols for level indices `choices`, [..., cells]. A codeword's energy is amplitude²."""
    return _CODEWORDS[choices].flatten(-2) * amplitude


def compute_level_scores(received: Received, amplitude: float) -> Tensor:
    """Return each level's log-likelihood up to a constant, [..., cells, 8], on the CPU."""
    weighted = to_values(received.symbols.detach() * received.snr).unflatten(-1, (-1, 2 * LEVEL_SYMBOL_COUNT)).cpu()
    scores = 2 * amplitude * (weighted @ to_values(_CODEWORDS).T).double()
    return scores.nan_to_num().clamp(-_MAX_SCORE, _MAX_SCORE)


def build_interleaver(cell_count: int) -> Tensor:
    """Return a permutation in which consecutive cells lie far apart, so that every group samples the whole image."""
    return (torch.arange(cell_count, dtype=torch.float64) * (5**0.5 - 1) / 2).frac().argsort()
