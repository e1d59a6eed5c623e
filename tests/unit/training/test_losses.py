"""The domain-adaptation loss."""

import pytest
import torch

from semlink.layers.shared import Encoded
from semlink.training.losses import compute_adaptation_loss

X_AXIS_FEATURES = torch.tensor([[5.0, 0]] * 3)
Y_AXIS_FEATURES = torch.tensor([[0, 900.0]] * 2)
REFERENCE = Encoded(values=X_AXIS_FEATURES, shared=X_AXIS_FEATURES, private=X_AXIS_FEATURES)


def test_loss_is_minus_one_for_parallel_shared_and_orthogonal_private_features():
    encoded = Encoded(values=Y_AXIS_FEATURES, shared=7 * X_AXIS_FEATURES, private=Y_AXIS_FEATURES)
    assert compute_adaptation_loss(REFERENCE, encoded) == pytest.approx(-1, abs=1e-5)


def test_loss_is_one_for_orthogonal_shared_and_parallel_private_features():
    encoded = Encoded(values=Y_AXIS_FEATURES, shared=Y_AXIS_FEATURES, private=X_AXIS_FEATURES)
    assert compute_adaptation_loss(REFERENCE, encoded) == pytest.approx(1, abs=1e-5)
