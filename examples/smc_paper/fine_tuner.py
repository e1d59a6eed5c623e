"""The fine-tuner that the experiments share, for data that is in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from semlink.components.adapter import AdapterWeights, LowRankAdapter
from semlink.components.deltas import dequantise, quantise
from semlink.components.lesson import Lesson, Network, Score
from semlink.components.splitting import SplitReport, plot_splits, sweep_splits

SIMILARITY_THRESHOLD = 0.9
_MAX_SVCCA_SAMPLES_PER_BATCH = 192


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """One task's data and loss. `compute_metrics` scores the head's outputs for all of `test_inputs`."""

    inputs: Tensor
    targets: Tensor
    test_inputs: Tensor
    output_size: int
    batch_size: int
    compute_loss: Callable[[Tensor, Tensor], Tensor]
    compute_metrics: Callable[[Tensor], Score]


class NetworkSplitReport(SplitReport):
    """`stages` has the stage names, and `model_bytes` the size of the full network in 8 bits."""

    stages: list[str]
    model_bytes: int


class InMemoryFineTuner(Lesson):
    """Fine-tunes `network`, whose last module is its head, on `data`."""

    rank = 8
    learning_rate = 3e-3

    def __init__(self, network: nn.Sequential, data: TaskData, retraining_rate: float, *, keeps_head: bool) -> None:
        *stages, head = network
        assert isinstance(head, nn.Linear)
        super().__init__(stages, head, data.output_size, keeps_head=keeps_head)
        self.data = data
        self.retraining_rate = retraining_rate

    def draw(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        indices = torch.from_numpy(rng.integers(len(self.data.inputs), size=self.data.batch_size))
        return self.data.inputs[indices], self.data.targets[indices]

    def task_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.data.compute_loss(outputs.float(), targets)

    def score(self, network: Network) -> Score:
        return self.data.compute_metrics(run_batched(network, self.data.test_inputs).float())

    def samples(self, activations: Any) -> Tensor:
        """Treat each position of a feature map, and each token, as a sample, and subsample them."""
        features = activations[-1] if isinstance(activations, tuple) else activations
        is_channels_first = features.ndim == 4 and features.shape[2] == features.shape[3]
        rows = (features.movedim(1, -1) if is_channels_first else features).flatten(0, -2)
        return rows[torch.linspace(0, len(rows) - 1, min(len(rows), _MAX_SVCCA_SAMPLES_PER_BATCH)).long()]

    def create_quantized_adapter(self, split: int, weights: AdapterWeights) -> tuple[LowRankAdapter, int]:
        """Return the network after lossless delivery of `weights` in 8 bits, and their size in bytes."""
        tensors = quantise(weights)
        return self.extension(split, dequantise(tensors)), len(save(tensors))

    def compare_splits(
        self, stage_names: list[str], target: nn.Sequential, step_count: int, plot_path: Path
    ) -> NetworkSplitReport:
        def build_component(split: int) -> tuple[LowRankAdapter, int]:
            return self.create_quantized_adapter(split, self.learn(split, step_count, noise_weight=0))

        report = sweep_splits(self, target, build_component, SIMILARITY_THRESHOLD)
        plot_splits(report, plot_path)
        model_bytes = sum(parameter.numel() for parameter in target.parameters())
        return {**report, "stages": stage_names, "model_bytes": model_bytes}


@torch.no_grad()
def run_batched(network: Network, inputs: Tensor) -> Tensor:
    return torch.cat([network(batch) for batch in inputs.split(64)])
