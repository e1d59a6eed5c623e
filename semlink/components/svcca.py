"""SVCCA: the similarity of two networks' representations after each stage, and the split point that it suggests."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_RETAINED_VARIANCE = 0.99


class Similarity(NamedTuple):
    """The first and the mean canonical correlation, and both again with the samples shuffled.

    With few samples per dimension, even independent features correlate. The shuffled control measures that bias.
    """

    first: float
    mean: float
    shuffled_first: float
    shuffled_mean: float

    @property
    def adjusted_mean(self) -> float:
        """The mean correlation, rescaled so that the shuffled control is 0."""
        return (self.mean - self.shuffled_mean) / max(1 - self.shuffled_mean, 1e-9)


def compute_svcca(first: Tensor, second: Tensor, rng: torch.Generator) -> Similarity:
    """Compare two [samples, features] matrices: the singular values of U₁ᵀU₂, where U spans each principal subspace."""
    first_basis = _compute_principal_basis(first)
    second_basis = _compute_principal_basis(second)
    correlations = torch.linalg.svdvals(first_basis.T @ second_basis)
    control = torch.linalg.svdvals(first_basis.T @ second_basis[torch.randperm(len(second_basis), generator=rng)])
    return Similarity(
        first=correlations[0].item(),
        mean=correlations.mean().item(),
        shuffled_first=control[0].item(),
        shuffled_mean=control.mean().item(),
    )


@torch.no_grad()
def compare_stages(
    base_stages: Sequence[nn.Module],
    target_stages: Sequence[nn.Module],
    batches: Iterable[Tensor],
    extract_samples: Callable[[Any], Tensor],
    rng: torch.Generator,
) -> list[Similarity]:
    """Return the similarity after each stage. `extract_samples` reshapes a stage's output to [samples, features]."""
    base_samples: list[list[Tensor]] = [[] for _ in base_stages]
    target_samples: list[list[Tensor]] = [[] for _ in target_stages]
    for batch in batches:
        for stages, samples_by_stage in [(base_stages, base_samples), (target_stages, target_samples)]:
            activations = batch
            for stage, samples in zip(stages, samples_by_stage, strict=True):
                activations = stage(activations)
                samples.append(extract_samples(activations))
    return [
        compute_svcca(torch.cat(base).float(), torch.cat(target).float(), rng)
        for base, target in zip(base_samples, target_samples, strict=True)
    ]


def select_split_by_threshold(similarities: Sequence[Similarity], threshold: float) -> int:
    """Return the index of the first stage whose `adjusted_mean` is below `threshold`, or else of the last stage."""
    for index, similarity in enumerate(similarities):
        if similarity.adjusted_mean < threshold:
            return index
    return len(similarities) - 1


def _compute_principal_basis(features: Tensor) -> Tensor:
    directions, singular_values, _ = torch.linalg.svd((features - features.mean(0)).double(), full_matrices=False)
    variances = singular_values.square()
    return directions[:, : int((variances.cumsum(0) < _RETAINED_VARIANCE * variances.sum()).sum()) + 1]
