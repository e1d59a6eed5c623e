"""SVCCA, and the split that it selects."""

import pytest
import torch
from torch import nn

from semlink.components.svcca import compare_stages, compute_svcca, select_split_by_threshold


def test_svcca_recovers_known_correlations_under_an_affine_map():
    rng = torch.Generator().manual_seed(0)
    features, noise = torch.randn(2, 20_000, 3, generator=rng)
    correlations = torch.tensor([0.9, 0.6, 0.3])
    correlated_features = correlations * features + (1 - correlations**2).sqrt() * noise
    mixing_matrix = torch.tensor([[2.0, 1, 0], [0, 1, 1], [1, 0, 2]])
    similarity = compute_svcca(features, correlated_features @ mixing_matrix + 5, rng)
    expected = {"first": 0.9, "mean": 0.6, "shuffled_first": 0, "shuffled_mean": 0}
    assert similarity._asdict() == pytest.approx(expected, abs=0.03)


def test_threshold_selects_the_first_stage_that_differs():
    torch.manual_seed(0)
    shared_stage = nn.Conv2d(3, 16, 3)
    base_stages, target_stages = (
        [shared_stage, nn.Sequential(nn.Flatten(), nn.Linear(64, 4)), nn.Tanh()] for _ in range(2)
    )
    batches = [torch.randn(2000, 3, 4, 4)]
    similarities = compare_stages(base_stages, target_stages, batches, nn.Flatten(), torch.Generator())
    assert select_split_by_threshold(similarities, 0.9) == 1
