"""Dynamic programming over the rate map's levels, under the constraint that each group of cells has a known sum."""

import numpy as np
import torch
from torch import Tensor

from semlink.utils.math import ceil_div

_MAX_GROUP_SIZE = 32
_IMPOSSIBLE_SCORE = -1e30


class LevelTrellis:
    """Consecutive cells form groups whose levels average `mean_level`. The state is a group's partial sum.

    `scores` are [batch, cell_count, levels], and `choices` are [batch, cell_count] indices into `levels`.
    `levels` increase from 0, and include `mean_level`.
    """

    def __init__(self, cell_count: int, mean_level: int, levels: tuple[int, ...]) -> None:
        self._levels = levels
        self._mean_level = mean_level
        self._group_count = ceil_div(cell_count, _MAX_GROUP_SIZE)
        self._group_size = ceil_div(cell_count, self._group_count)
        cell_indices = np.arange(cell_count)
        group_indices = cell_indices * self._group_count // cell_count
        group_starts = np.searchsorted(group_indices, group_indices)
        self._slot_indices = group_indices * self._group_size + cell_indices - group_starts

    def find_best_choices(self, scores: Tensor) -> Tensor:
        """Return the choices with the highest total score (the Viterbi algorithm)."""
        grouped_scores = self._group_scores(scores)
        metrics = self._compute_path_metrics(grouped_scores, np.maximum)
        row_indices = np.arange(metrics.shape[1])[:, None]
        remaining = np.full((metrics.shape[1], 1), metrics.shape[2] - 1)
        choices = []
        for previous_metrics, cell_scores in zip(metrics[-2::-1], grouped_scores[::-1], strict=True):
            candidates = previous_metrics[row_indices, np.maximum(remaining - self._levels, 0)] + cell_scores
            choices.append(np.where(remaining >= self._levels, candidates, -np.inf).argmax(1))
            remaining = remaining - np.take(self._levels, choices[-1])[:, None]
        return self._ungroup(np.stack(choices[::-1]))

    def compute_log_posterior(self, scores: Tensor, choices: Tensor) -> Tensor:
        """Return ln P that each cell's level and the sum before it are both right (the forward-backward algorithm).

        `scores` are log-likelihoods.
        """
        grouped_scores = self._group_scores(scores)
        forward = self._compute_path_metrics(grouped_scores, np.logaddexp)
        backward = self._compute_path_metrics(grouped_scores[::-1], np.logaddexp)
        grouped_choices = self._group_scores(torch.nn.functional.one_hot(choices, len(self._levels)).double()).argmax(
            -1
        )
        levels = np.take(self._levels, grouped_choices)
        steps, rows = np.indices(grouped_choices.shape)
        partial_sums = levels.cumsum(0)
        log_joint = forward[steps, rows, partial_sums - levels] + grouped_scores[steps, rows, grouped_choices]
        log_joint += backward[len(grouped_choices) - 1 - steps, rows, partial_sums[-1] - partial_sums]
        return self._ungroup(log_joint - forward[-1, :, -1])

    def _group_scores(self, scores: Tensor) -> np.ndarray:
        """Return [group size, batch · groups, levels]. A short group is padded with a cell fixed at the mean level."""
        padding_scores = np.where(np.equal(self._levels, self._mean_level), 0, _IMPOSSIBLE_SCORE)
        padded = np.tile(padding_scores, (len(scores), self._group_count * self._group_size, 1))
        padded[:, self._slot_indices] = scores.numpy()
        return padded.reshape(-1, self._group_size, len(self._levels)).swapaxes(0, 1)

    def _ungroup(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.T.reshape(-1, self._group_count * self._group_size)[:, self._slot_indices])

    def _compute_path_metrics(self, grouped_scores: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Return [group size + 1, groups, total + 1]: the combined score of the paths to each partial sum."""
        total = len(grouped_scores) * self._mean_level
        margin = self._levels[-1]  # Negative partial sums, which stay impossible.
        metrics = np.full((len(grouped_scores) + 1, grouped_scores.shape[1], margin + total + 1), _IMPOSSIBLE_SCORE)
        metrics[0, :, margin] = 0
        predecessors = margin + np.arange(total + 1) - np.array(self._levels)[:, None]
        for step, cell_scores in enumerate(grouped_scores):
            metrics[step + 1, :, margin:] = combine.reduce(metrics[step][:, predecessors] + cell_scores[..., None], 1)
        return metrics[..., margin:]
