"""Fine-tunes any staged network: a low-rank adapter, or all parameters as the reference."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT
from tqdm import tqdm

from semlink.components.adapter import (
    DISTANCE_WEIGHT,
    AdapterWeights,
    LowRankAdapter,
    compute_component_loss,
    create_initial_head,
)
from semlink.components.seeding import fork_seeded_rng

type Network = Callable[[Tensor], Tensor]
type Score = dict[str, Any]


class Lesson(ABC):
    """A fine-tuning problem: a base network as `stages` and a linear `head`, with new data, a loss and metrics.

    The new head has `outputs` outputs. With `keeps_head`, the leading ones are initialized from the base head.
    Training is deterministic in `seed`, and restores the global RNG state.
    """

    rank = 4
    learning_rate = 5e-3
    retraining_rate = 2e-3  # The stages' learning rate in `retrain`.

    def __init__(
        self, stages: Sequence[nn.Module], head: nn.Linear, outputs: int, *, keeps_head: bool, seed: int = 0
    ) -> None:
        self.stages = stages
        self.head = head
        self.outputs = outputs
        self.keeps_head = keeps_head
        self.seed = seed

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Sample a batch of the first stage's inputs, and its targets."""

    @abstractmethod
    def task_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of the new head's outputs."""

    @abstractmethod
    def score(self, network: Network) -> Score:
        """Return the metrics on held-out data, the main metric first."""

    def samples(self, activations: Any) -> Tensor:
        """Reshape a stage's output to [samples, features], for SVCCA."""
        return activations.flatten(1)

    def extension(self, split: int, values: AdapterWeights | None = None) -> LowRankAdapter:
        """Return the base network with an adapter on the stages from `split` on, and the weights `values` merged."""
        adapter = LowRankAdapter(self.stages, self.head, split, self.outputs, keeps_head=self.keeps_head)
        if values is not None:
            adapter.merge_deltas(values)
        return adapter

    def compute_main_metric(self, split: int, weights: AdapterWeights) -> float:
        """Return the main held-out metric of an adapter with `weights`."""
        return float(next(iter(self.score(self.extension(split, weights)).values())))

    def learn(
        self, split: int, steps: int, noise_weight: float, distance_weight: float = DISTANCE_WEIGHT
    ) -> AdapterWeights:
        """Train an adapter on the stages from `split` on, and return its weights."""
        with fork_seeded_rng(self.seed):
            return self._train_adapter(split, steps, noise_weight, distance_weight)

    def retrain(self, steps: int) -> nn.Sequential:
        """Return a copy of all stages with a new head, with every parameter fine-tuned."""
        head = create_initial_head(self.head, self.head.in_features, self.outputs, keeps_head=self.keeps_head)
        network = copy.deepcopy(nn.Sequential(*self.stages, head)).eval().requires_grad_()

        def compute_loss(inputs: Tensor, targets: Tensor) -> Tensor:
            return self.task_loss(network(inputs), targets)

        parameter_groups: list[dict[str, Any]] = [
            {"params": network[:-1].parameters(), "lr": self.retraining_rate},
            {"params": network[-1].parameters()},
        ]
        with fork_seeded_rng(self.seed):
            self._minimize_loss(compute_loss, parameter_groups, steps, progress_label="full network")
        return network.requires_grad_(False)

    def _train_adapter(
        self, split: int, step_count: int, noise_weight: float, distance_weight: float = DISTANCE_WEIGHT
    ) -> AdapterWeights:
        adapter = self.extension(split)
        weights = {name: weight.requires_grad_() for name, weight in adapter.create_initial_weights(self.rank).items()}

        def compute_loss(inputs: Tensor, targets: Tensor) -> Tensor:
            return compute_component_loss(
                adapter,
                weights,
                inputs,
                lambda outputs: self.task_loss(outputs, targets),
                distance_weight=distance_weight,
                noise_weight=noise_weight,
            )

        self._minimize_loss(compute_loss, weights.values(), step_count, progress_label="component")
        return {name: weight.detach() for name, weight in weights.items()}

    def _minimize_loss(
        self,
        compute_loss: Callable[[Tensor, Tensor], Tensor],
        parameters: ParamsT,
        step_count: int,
        progress_label: str,
    ) -> None:
        rng = np.random.default_rng(self.seed)
        optimizer = torch.optim.AdamW(parameters, self.learning_rate, fused=True)
        # Linear warm-up over 1/20 of the steps, then linear decay to zero.
        scheduler = LambdaLR(optimizer, lambda step: min(20 * (step + 1), step_count - step) / step_count)
        for _ in tqdm(range(step_count), progress_label, unit="step", leave=False, disable=None):
            compute_loss(*self.draw(rng)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
