"""Random batches of a task's preprocessed training examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from semlink.tasks.base import Example, Task, collate, count_values, group_by_shape
from semlink.training.recipe import TrainingSet


@dataclass(frozen=True)
class PreprocessedSet:
    """One training set's examples, in memory."""

    config: TrainingSet
    examples: list[Example]


class BatchSampler:
    """Samples a set by its `share`, then a shape by its total value count, which favors long texts, then examples."""

    def __init__(self, task: Task, training_sets: list[PreprocessedSet]) -> None:
        self._rates = task.rates
        self._task_training = task.create_training()
        self._sets = training_sets
        self._shape_groups_by_set = [group_by_shape(training_set.examples) for training_set in training_sets]

    def list_examples(self) -> list[Example]:
        return [example for training_set in self._sets for example in training_set.examples]

    def sample_batch(self, rng: np.random.Generator, usual_rate_share: float = 0.5) -> tuple[Example, float]:
        """Return an augmented batch, and the rate to send it at."""
        set_index = sample_index([training_set.config.share for training_set in self._sets], rng)
        config = self._sets[set_index].config
        examples = self._sets[set_index].examples
        shape_groups = self._shape_groups_by_set[set_index]
        value_counts = [len(group) * count_values(examples[group[0]]) for group in shape_groups]
        group = shape_groups[sample_index(value_counts, rng)]
        if config.crop:  # Different crops of one image are different examples.
            positions = rng.choice(len(group), config.batch, replace=True)
        else:
            positions = rng.choice(len(group), min(config.batch, len(group)), replace=False)
        augmented_examples = [
            self._task_training.augment_example(examples[group[position]], config.crop, rng) for position in positions
        ]
        return collate(augmented_examples), self._rates.sample_training_rate(rng, config.rate, usual_rate_share)


def sample_index(weights: Sequence[float], rng: np.random.Generator) -> int:
    """Sample an index with probability proportional to its weight."""
    return int(rng.choice(len(weights), p=np.divide(weights, sum(weights))))
