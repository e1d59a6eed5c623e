"""Maximum a posteriori decoding of token codewords: likelihoods, candidate pruning and the language prior."""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received, compute_energy, normalize_power, to_symbols, to_values
from semlink.tasks.text.language_model import BigramModel

MAX_CANDIDATE_COUNT = 160
RESCORE_TOP_K = 16
PRUNING_LOG_MARGIN = 16.0  # Prune candidates whose log-probability is more than this margin below the maximum.
MAX_LIKELIHOOD_SNR = 100.0
CHUNK_POSITION_COUNT = 64  # The scores of this many positions fit in the CPU cache.
_GRID_WIDTH = 128
# The forward-backward algorithm runs on overlapping segments, since the prior's influence decays within a few tokens.
_SEGMENT_LENGTH = 128
_SEGMENT_MARGIN = 12
_MIN_LOG_POSTERIOR = -1e4


class Shortlist(NamedTuple):
    """Each position's most probable tokens. Every field is a grid with one row: [batch, 1, position_count, ...]."""

    ids: Tensor
    log_posteriors: Tensor
    log_snr: Tensor  # One value per position: the centered logarithm of its symbols' total SNR.


def compute_evidence(received: Received, rate: int) -> Tensor:
    """Return [batch, position_count, 3 · rate], whose product with (c, |c|²) is ln p(y | c) up to a constant."""
    symbols, snr = (tensor.unflatten(1, (rate, -1)).mT for tensor in received)
    snr = snr.clamp_max(MAX_LIKELIHOOD_SNR)
    return torch.cat([to_values(2 * snr * symbols), -snr], -1)


def build_codeword_table(codebook: Tensor, log_prior: Tensor, rate: int) -> Tensor:
    """Return a column (c, |c|², ln p) for each token's codeword c, padded to a multiple of `_GRID_WIDTH` columns."""
    codewords = normalize_power(to_symbols(codebook[:, : 2 * rate]))
    columns = torch.cat([to_values(codewords), compute_energy(codewords), log_prior[:, None]], -1)
    table = F.pad(columns.T, (0, -len(codebook) % _GRID_WIDTH)).contiguous()
    table[-1, len(codebook) :] = -1e30
    return table


def find_unique_candidates(evidence: Tensor, table: Tensor, token_count: int) -> Tensor:
    """Return each position's only token that survives pruning, or −1 if several do.

    With the scores arranged as a grid, a token is unique if exactly one row maximum and one column maximum survive,
    and those two give its id.
    """
    grid = (F.pad(evidence, (0, 1), value=1.0) @ table).view(evidence.shape[0], -1, _GRID_WIDTH)
    maxima = torch.cat([grid.amax(2), grid.amax(1)], 1)
    survives = (maxima >= maxima.amax(1, keepdim=True) - PRUNING_LOG_MARGIN).float()
    id_offsets = torch.cat([torch.arange(0, token_count, _GRID_WIDTH), torch.arange(_GRID_WIDTH)]).to(survives)
    return torch.where(survives.sum(1) == 2, (survives * id_offsets).sum(1), -1.0)


def list_candidates(unique_ids: Tensor, evidence: Tensor, table: Tensor, token_count: int) -> Tensor:
    """Return the ids that survive pruning, [position_count, candidate_count], padded with −1.

    `unique_ids` comes from `find_unique_candidates`, and only its ambiguous positions are searched.
    """
    candidates = unique_ids.short()[:, None]
    ambiguous_positions = (candidates[:, 0] < 0).nonzero()[:, 0]
    if not len(ambiguous_positions):
        return candidates
    candidates = F.pad(candidates, (0, MAX_CANDIDATE_COUNT - 1), value=-1)
    candidate_count = 1
    for positions in ambiguous_positions.split(CHUNK_POSITION_COUNT):
        scores = torch.addmm(table[-1], evidence[positions], table[:-1])[:, :token_count]
        thresholds = scores.amax(1, keepdim=True) - PRUNING_LOG_MARGIN
        survivor_count = int((scores >= thresholds).count_nonzero(1).max())
        top_scores, ids = scores.topk(min(MAX_CANDIDATE_COUNT, survivor_count))
        candidates[positions, : ids.shape[1]] = ids.short().masked_fill_(top_scores < thresholds, -1)
        candidate_count = max(candidate_count, ids.shape[1])
    return candidates[:, :candidate_count]


def build_shortlist(language_model: BigramModel, candidates: Tensor, evidence: Tensor, table: Tensor) -> Shortlist:
    """Keep the `RESCORE_TOP_K` most probable of `candidates`, [batch, position_count, count], under the prior."""
    batch_size, position_count, _ = candidates.shape
    top_ids = []
    top_scores = []
    for row, start in product(range(batch_size), range(0, position_count, _SEGMENT_LENGTH)):
        segment = slice(max(0, start - _SEGMENT_MARGIN), start + _SEGMENT_LENGTH + _SEGMENT_MARGIN)
        interior = slice(start - segment.start, start - segment.start + _SEGMENT_LENGTH)
        ids = candidates[row, segment].long()
        ids = ids[:, : int((ids >= 0).sum(1).max())]
        scores = (table[:-1].T[ids] @ evidence[row, segment, :, None])[..., 0].masked_fill(ids < 0, -torch.inf)
        if ids.shape[1] > 1:
            scores = scores + language_model.compute_log_context(ids, scores)
        top = scores[interior].log_softmax(-1).topk(min(ids.shape[1], RESCORE_TOP_K))
        top_ids.append(ids[interior].gather(1, top.indices).clamp_min(0))
        top_scores.append(top.values.clamp_min(_MIN_LOG_POSTERIOR))
    grid_shape = (batch_size, 1, position_count, -1)
    rate = evidence.shape[-1] // 3
    log_snr = (-evidence[..., -rate:].sum(-1)).log1p() - 3
    return Shortlist(
        ids=_concatenate_padded(top_ids, 0).view(grid_shape),
        log_posteriors=_concatenate_padded(top_scores, _MIN_LOG_POSTERIOR).view(grid_shape),
        log_snr=log_snr.view(grid_shape),
    )


def _concatenate_padded(matrices: list[Tensor], padding_value: float) -> Tensor:
    """Concatenate the rows of `matrices`, each padded to the largest width."""
    if len(matrices) == 1:
        return matrices[0]
    width = max(matrix.shape[1] for matrix in matrices)
    return torch.cat([F.pad(matrix, (0, width - matrix.shape[1]), value=padding_value) for matrix in matrices])
