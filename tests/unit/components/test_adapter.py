"""The low-rank adapter, its loss and `Lesson`, on a small convolutional network."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from semlink.components.adapter import LowRankAdapter, compute_component_loss
from semlink.components.deltas import dequantise, quantise
from semlink.components.lesson import Lesson
from semlink.components.splitting import sweep_splits

INPUTS = torch.randn(16, 1, 5, 5, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(16) % 3


class ThreeClassLesson(Lesson):
    """Uses only the documented interface."""

    learning_rate = 0.1

    def draw(self, rng):
        indices = torch.randperm(len(INPUTS))
        return INPUTS[indices], TARGETS[indices]

    def task_loss(self, outputs, targets):
        return F.cross_entropy(outputs, targets)

    def score(self, network):
        return {"accuracy": (network(INPUTS).argmax(1) == TARGETS).float().mean().item()}


@pytest.fixture
def base_network():
    torch.manual_seed(0)
    second_stage = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())
    return nn.Sequential(nn.Conv2d(1, 3, 3), second_stage, nn.Linear(4, 2)).eval()


@pytest.fixture
def lesson(base_network):
    *stages, head = base_network
    return ThreeClassLesson(stages, head, outputs=3, keeps_head=True, seed=1)


def test_initial_weights_reproduce_the_base_network(base_network):
    *stages, head = base_network
    adapter = LowRankAdapter(stages, head, split=1, output_size=3)
    adapter.merge_deltas(adapter.create_initial_weights(rank=2))
    torch.testing.assert_close(adapter(INPUTS), F.pad(base_network(INPUTS), (0, 1)))


def test_quantized_adapter_fits_a_new_class(lesson):
    weights = lesson.learn(split=1, steps=300, noise_weight=0)
    assert lesson.score(lesson.extension(1, dequantise(quantise(weights)))) == {"accuracy": 1}


def test_training_does_not_change_the_base_network(base_network, lesson):
    expected_state = copy.deepcopy(base_network.state_dict())
    lesson.extension(1, lesson.learn(split=1, steps=10, noise_weight=0.2))
    lesson.retrain(steps=10)
    torch.testing.assert_close(base_network.state_dict(), expected_state, rtol=0, atol=0)


def test_lesson_is_deterministic_and_restores_the_global_rng_state(lesson):
    def run_sweep():
        def build_component(split):
            return lesson.extension(split, lesson.learn(split, steps=3, noise_weight=0.2)), 1

        return sweep_splits(lesson, lesson.retrain(3), build_component, threshold=0.9)

    first_report = run_sweep()
    torch.rand(1)
    expected_state = torch.get_rng_state()
    assert run_sweep() == first_report
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_noise_term_estimates_the_hessian_trace(base_network):
    *stages, head = base_network
    adapter = LowRankAdapter(stages, head, split=1, output_size=2)
    weights = {name: 0.1 * torch.randn(shape) for name, shape in adapter.get_weight_shapes(rank=1).items()}
    weight_vector = torch.cat([weight.flatten() for weight in weights.values()])
    general_features = adapter.general_stages(INPUTS)
    base_features = adapter.specific_stages(general_features)

    def compute_task_loss(logits):
        return logits.square().mean()

    def compute_loss_at(vector):
        segments = vector.split([weight.numel() for weight in weights.values()])
        reshaped = {name: segment.view_as(weights[name]) for name, segment in zip(weights, segments, strict=True)}
        return compute_task_loss(adapter.forward_with_weights(reshaped, general_features, base_features)[0])

    hessian = torch.autograd.functional.hessian(compute_loss_at, weight_vector)
    expected_term = weight_vector.square().mean() / 2 * hessian.trace()
    noisy_losses = [
        compute_component_loss(
            adapter, weights, INPUTS, compute_task_loss, distance_weight=0, noise_weight=1, noise_snr_db=0
        ).item()
        for _ in range(1000)
    ]
    estimated_term = np.mean(noisy_losses) - compute_loss_at(weight_vector).item()
    assert estimated_term == pytest.approx(expected_term.item(), rel=0.1)
