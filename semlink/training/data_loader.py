"""Loads the training and validation sets that a recipe names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from semlink.components.seeding import fork_seeded_rng
from semlink.data.augmentation import create_views
from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.evaluation.context import EvaluationContext
from semlink.inference.receiver import Receiver
from semlink.layers.backbones import Backbones
from semlink.models.unified import UnifiedModel
from semlink.tasks.base import Example, Task
from semlink.tasks.registry import get_task_class
from semlink.training.recipe import Recipe
from semlink.training.sampler import BatchSampler, PreprocessedSet
from semlink.training.validation import Validator


class TaskDataLoader:
    """Preprocesses each task's training sets once, and caches the task's sampler in `samplers`."""

    def __init__(
        self,
        model: UnifiedModel,
        recipe: Recipe,
        data_directory: Path | None,
        backbones: Backbones,
        samplers: dict[str, BatchSampler] | None = None,
    ) -> None:
        self._model = model
        self._recipe = recipe
        self._data_directory = data_directory
        self._backbones = backbones
        self._samplers = {} if samplers is None else samplers

    def load_sampler(self, task_name: str) -> BatchSampler:
        """Return the task's sampler. If the model lacks the task, add it and initialize it from its data."""
        if task_name not in self._samplers:
            self._samplers[task_name] = self._create_sampler(task_name)
        return self._samplers[task_name]

    def create_validators(self, task_name: str) -> list[Validator]:
        """Return a validator for each of the task's validation sets."""
        return [
            Validator(EvaluationContext(Receiver(self._model), task_name, dataset, self._backbones), self._recipe.seed)
            for dataset in self._open_datasets(task_name, self._recipe.tasks[task_name].validation)
        ]

    def _create_sampler(self, task_name: str) -> BatchSampler:
        seed = self._recipe.seed
        configs = self._recipe.tasks[task_name].train
        datasets = self._open_datasets(task_name, configs)
        is_new_task = task_name not in self._model.tasks
        with fork_seeded_rng(seed):
            task = self._add_task(task_name, datasets) if is_new_task else self._model.get_task(task_name)
            training_sets = [
                PreprocessedSet(config, self._preprocess_dataset(task, dataset, config.views))
                for config, dataset in zip(configs, datasets, strict=True)
            ]
        sampler = BatchSampler(task, training_sets)
        if is_new_task:
            tasks = {name: self._model.get_task(name) for name in self._model.tasks}
            with fork_seeded_rng(seed), torch.no_grad():
                task.create_training().initialize_from_model(
                    tasks, sampler.list_examples(), np.random.default_rng(seed)
                )
        return sampler

    def _open_datasets(self, task_name: str, specs: Sequence[DatasetSpec]) -> list[TaskDataset]:
        task_class = get_task_class(task_name)
        return [TaskDataset(self._recipe.resolve_dataset(spec, self._data_directory), task_class) for spec in specs]

    def _add_task(self, task_name: str, datasets: list[TaskDataset]) -> Task:
        texts = [text for dataset in datasets for text in dataset.get_texts()]
        labels = [label for dataset in datasets for label in dataset.get_labels()]
        vocabulary = get_task_class(task_name).training_class.build_vocabulary(self._model.architecture, texts, labels)
        return self._model.add_task(task_name, vocabulary | self._recipe.tasks[task_name].options)

    def _preprocess_dataset(self, task: Task, dataset: TaskDataset, view_count: int | None) -> list[Example]:
        """Preprocess every sample, or `view_count` augmented views of each."""
        examples: list[Example] = []
        with tqdm(total=len(dataset), desc=f"{task.name}: features", unit="row", leave=False, disable=None) as progress:
            for samples in dataset.iter_chunks(8 if view_count else 1024):
                if view_count:
                    views = [view for sample in samples for view in create_views(sample, view_count)]
                    examples += task.preprocess(views, self._backbones)
                else:
                    examples += task.preprocess(samples, self._backbones)
                progress.update(len(samples))
        return examples
