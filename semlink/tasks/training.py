"""The interface for training a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from semlink.layers.shared import Architecture, Core, Encoded
from semlink.radio.signal import Received
from semlink.tasks.base import Example, Task, Vocabulary


class TaskTraining[TaskType: Task](ABC):
    """The task-specific steps of training, in the order in which the trainer calls them. All state is in `task`."""

    def __init__(self, task: TaskType) -> None:
        self.task = task

    @classmethod
    def build_vocabulary(cls, architecture: Architecture, texts: Sequence[str], labels: Sequence[str]) -> Vocabulary:
        """Return the JSON description of the training data that the task's constructor needs."""
        return {}

    @abstractmethod
    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        """Set the parameters to the best solution without the Transformers, which then learn the residual."""

    def initialize_from_model(
        self, tasks: Mapping[str, Task], examples: list[Example], rng: np.random.Generator
    ) -> None:
        """Initialize a task that was just added to `tasks`. A task that can start from another one overrides this."""
        self.initialize_from_data(examples, rng)

    def get_hidden_matrices(self) -> list[Tensor]:
        """Return the task's weight matrices that use the optimizer of the shared layers' matrices."""
        return []

    def augment_example(self, example: Example, crop_side: int | None, rng: np.random.Generator) -> Example:
        """Return a random variant of a training example."""
        return example

    @abstractmethod
    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        """Decode `received`, and return the training loss."""

    def fit_class_statistics(self, core: Core, examples: list[Example]) -> None:  # noqa: B027
        """Store the statistics of the training data that components need, once the parameters are final."""

    def fit_calibration(self, core: Core, batches: list[Example], rng: np.random.Generator) -> None:  # noqa: B027
        """Calibrate the task's scores on held-out `batches`."""
