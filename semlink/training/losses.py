"""The domain-adaptation loss, equation 7 of the U-DeepSC paper."""

import torch.nn.functional as F
from torch import Tensor

from semlink.layers.shared import Encoded


def compute_adaptation_loss(first: Encoded, second: Encoded) -> Tensor:
    """Return ‖E_Aᵖᵀ E_Bᵖ‖_F − ‖E_Aˢᵀ E_Bˢ‖_F for two tasks' private (p) and shared (s) features.

    Each column of E is one message's mean feature, normalized to unit length, and each Frobenius norm is divided by
    the square root of its entry count. That bounds the loss to [−1, 1], whereas the paper's is unbounded below.
    """
    return _compute_rms_similarity(first.private, second.private) - _compute_rms_similarity(first.shared, second.shared)


def _compute_rms_similarity(first: Tensor, second: Tensor) -> Tensor:
    cosines = _pool_features(first) @ _pool_features(second).T
    return (cosines.square().mean() + 1e-12).sqrt()


def _pool_features(features: Tensor) -> Tensor:
    """Average [batch, ..., width] over the middle axes, and normalize each row."""
    return F.normalize(features.reshape(len(features), -1, features.shape[-1]).mean(1), dim=1)
