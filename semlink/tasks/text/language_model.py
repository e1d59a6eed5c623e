"""The language prior of the text task: a bigram model, with exact inference over a lattice of candidate tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RANK = 48
COUNT_STEPS_PER_NAT = 16  # A pair's log count is quantized to one byte, at this resolution.
_MAX_PAIRS_PER_TOKEN = 24


class BigramModel(nn.Module):
    """p(b | a) = the discounted relative frequency of a stored pair + a's backoff mass · softmax(u_a · v_b + c_b).

    Only frequent pairs are stored, sorted by their first token. `boundary_id` marks the start and the end of a text.
    """

    previous_embeddings: Tensor  # u
    next_embeddings: Tensor  # v
    bias: Tensor  # c
    log_backoff: Tensor  # Includes the softmax's normalizer.
    log_count: Tensor
    successor_counts: Tensor  # The number of stored pairs that start with each token.
    successor_ids: Tensor
    pair_counts: Tensor

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.boundary_id = token_count
        for name in ("previous_embeddings", "next_embeddings"):
            self.register_buffer(name, torch.zeros(token_count + 1, RANK))
        for name in ("bias", "log_backoff", "log_count"):
            self.register_buffer(name, torch.zeros(token_count + 1))
        self.register_buffer("successor_counts", torch.zeros(token_count + 1, dtype=torch.int32))
        self.register_buffer("successor_ids", torch.zeros(_MAX_PAIRS_PER_TOKEN * token_count, dtype=torch.int16))
        self.register_buffer("pair_counts", torch.zeros(_MAX_PAIRS_PER_TOKEN * token_count, dtype=torch.uint8))

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return [..., 2 · RANK]: each token's embeddings u and v."""
        return torch.cat([F.embedding(ids, self.previous_embeddings), F.embedding(ids, self.next_embeddings)], -1)

    @torch.no_grad()
    def compute_log_context(self, candidates: Tensor, log_likelihoods: Tensor) -> Tensor:
        """Return ln p(token, y at all other positions) up to a constant, by the forward-backward algorithm.

        `candidates` holds ids, [position_count, candidate_count], padded with −1. `log_likelihoods` is ln p(y | token).
        """
        likelihoods = log_likelihoods.softmax(-1)[:, None].unbind()
        boundary = torch.full_like(candidates[:1], -1)
        boundary[0, 0] = self.boundary_id
        lattice = torch.cat([boundary, candidates, boundary])
        transitions = self._compute_transitions(lattice[:-1], lattice[1:])
        initial_belief = (boundary >= 0).float()
        forward = _pass_messages(initial_belief, transitions.unbind(), likelihoods)
        backward = _pass_messages(initial_belief, transitions.mT.unbind()[::-1], likelihoods[::-1]).flip(0)
        return forward.log() + backward.log()

    def _compute_transitions(self, previous_ids: Tensor, next_ids: Tensor) -> Tensor:
        """Return p(next | previous), [position_count, candidate_count, candidate_count]."""
        position_count, candidate_count = previous_ids.shape
        logits = self.previous_embeddings[previous_ids] @ self.next_embeddings[next_ids].mT
        transitions = logits.add_(self.log_backoff[previous_ids][..., None]).add_(self.bias[next_ids][:, None]).exp_()

        # List the stored pairs that start at each row of `transitions`.
        unique_ids, unique_indices = previous_ids.flatten().unique(return_inverse=True)
        pairs, pair_totals = self._select_pairs(unique_ids, next_ids)
        pair_starts = pair_totals.cumsum(0) - pair_totals
        rows, pair_indices = _expand_ranges(pair_starts[unique_indices], pair_totals[unique_indices])

        # Look up each pair's column, which is −1 if its second token is not a candidate at that position.
        column_table = previous_ids.new_full((position_count, self.boundary_id + 2), -1, dtype=torch.int16)
        column_table.scatter_(1, next_ids + 1, torch.arange(candidate_count).to(column_table).expand_as(next_ids))
        positions = torch.arange(position_count, device=previous_ids.device).repeat_interleave(candidate_count)
        table_indices = (positions * column_table.shape[1]).index_select(0, rows)
        table_indices += (self.successor_ids[pairs].long() + 1).index_select(0, pair_indices)
        columns = column_table.view(-1).index_select(0, table_indices)
        matches = (columns >= 0).nonzero()[:, 0]

        log_pair_counts = self.pair_counts[pairs] / COUNT_STEPS_PER_NAT
        probabilities = (log_pair_counts - self.log_count[unique_ids].repeat_interleave(pair_totals)).exp()
        targets = rows.index_select(0, matches) * candidate_count + columns.index_select(0, matches)
        transitions.view(-1).index_add_(
            0, targets, probabilities.index_select(0, pair_indices.index_select(0, matches))
        )
        return transitions.clamp_min_(1e-12)

    def _select_pairs(self, unique_ids: Tensor, next_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of the stored pairs from `unique_ids` to any of `next_ids`, and their count for each id.

        At low SNR the same frequent tokens are candidates at every position, and few of their successors are.
        """
        is_candidate = next_ids.new_zeros(self.boundary_id + 2, dtype=torch.bool)
        is_candidate.index_fill_(0, next_ids.flatten() + 1, True)
        sizes = self.successor_counts[unique_ids].long() * (unique_ids >= 0)
        rows, pairs = _expand_ranges(self.successor_counts.cumsum(0)[unique_ids] - sizes, sizes)
        selected = is_candidate[self.successor_ids[pairs].long() + 1].nonzero()[:, 0]
        return pairs[selected], rows[selected].bincount(minlength=len(unique_ids))


def _pass_messages(belief: Tensor, transitions: Sequence[Tensor], likelihoods: Sequence[Tensor]) -> Tensor:
    """Return the message that reaches each position in one pass over the lattice, starting from `belief`."""
    messages = []
    for transition, likelihood in zip(transitions, likelihoods, strict=False):
        messages.append(belief @ transition)
        belief = messages[-1] * likelihood
        belief = belief / belief.sum()
    return torch.cat(messages)


def _expand_ranges(starts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate the ranges [start, start + size). Return each element's range index, and its value."""
    range_indices = torch.repeat_interleave(sizes)
    values = (starts - sizes.cumsum(0) + sizes).index_select(0, range_indices)
    return range_indices, values.add_(torch.arange(len(values), device=values.device))
