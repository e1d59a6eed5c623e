"""Sample statistics for closed-form initialization."""

import torch
from torch import Tensor


def compute_eigenbasis(
    samples: Tensor, weights: Tensor | None = None, *, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, ascending, and the eigenvectors, as columns, of the covariance of `samples`.

    `samples` is [sample_count, size], and is assumed to have zero mean. `weights`, [sample_count, 1], sum to 1.
    The decomposition runs in `dtype`, by default that of `samples`.
    """
    covariance = samples.T @ samples / len(samples) if weights is None else (weights * samples).T @ samples
    variances, vectors = torch.linalg.eigh(covariance.to(dtype or covariance.dtype))
    return variances, vectors
