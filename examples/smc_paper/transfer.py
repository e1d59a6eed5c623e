"""From segmentation to detection and back, and from day to dusk: the paper's Fig. 6(b) to (d)."""

from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from examples.smc_paper.fine_tuner import InMemoryFineTuner, TaskData
from examples.smc_paper.networks import DENSE_IMAGE_SIDE, build_deeplab, build_unet
from semlink.components.lesson import Score
from semlink.data.augmentation import create_views
from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.evaluation.aggregation import aggregate_metrics
from semlink.tasks.base import Sample
from semlink.tasks.dense.base import DenseTask
from semlink.tasks.dense.detection import DetectionTask
from semlink.tasks.dense.segmentation import SceneTask, SegmentationTask
from semlink.training.components.dense import compute_dense_statistics

RETRAINING_RATE = 4e-4


def run_cross_task_experiment(data_directory: Path, step_count: int, output_directory: Path) -> dict[str, Any]:
    """Each task's fully trained U-Net is the other task's base, and its own SVCCA target."""
    backbone = build_unet()
    data_by_task = {
        task_class.name: _load_task_data(data_directory / "pennfudan", task_class, view_count=24)
        for task_class in (SegmentationTask, DetectionTask)
    }
    networks = {}
    for task_name, data in data_by_task.items():
        fine_tuner = InMemoryFineTuner(backbone.create_network(), data, RETRAINING_RATE, keeps_head=False)
        networks[task_name] = fine_tuner.retrain(3 * step_count)

    report = {}
    for base_task, new_task in permutations(data_by_task):
        fine_tuner = InMemoryFineTuner(networks[base_task], data_by_task[new_task], RETRAINING_RATE, keeps_head=False)
        report[f"{base_task} to {new_task}"] = fine_tuner.compare_splits(
            list(backbone.stages), networks[new_task], step_count * 3 // 2, output_directory / f"unet-{new_task}.png"
        )
    return report


def run_cross_domain_experiment(data_directory: Path, step_count: int, output_directory: Path) -> dict[str, Any]:
    backbone = build_deeplab()
    day_data = _load_task_data(data_directory / "camvid-day", SceneTask, view_count=8)
    day_tuner = InMemoryFineTuner(backbone.create_network(), day_data, RETRAINING_RATE, keeps_head=False)
    base_network = day_tuner.retrain(3 * step_count)

    dusk_data = _load_task_data(data_directory / "camvid-dusk", SceneTask, view_count=16)
    dusk_tuner = InMemoryFineTuner(base_network, dusk_data, RETRAINING_RATE, keeps_head=True)
    dusk_step_count = step_count * 3 // 4
    split_report = dusk_tuner.compare_splits(
        list(backbone.stages), dusk_tuner.retrain(dusk_step_count), dusk_step_count, output_directory / "deeplab.png"
    )
    return {
        "base_by_day": day_tuner.score(base_network),
        "base_at_dusk": dusk_tuner.score(base_network),
        "split": split_report,
    }


def _load_task_data(directory: Path, task_class: type[DenseTask], view_count: int) -> TaskData:
    head_spec = task_class.head_spec
    train_dataset = TaskDataset(DatasetSpec(source=str(directory), split="train"), task_class)
    test_samples = list(TaskDataset(DatasetSpec(source=str(directory), split="test"), task_class))
    views = [view for sample in train_dataset for view in create_views(sample, view_count)]

    def compute_metrics(outputs: Tensor) -> Score:
        statistics = [
            compute_dense_statistics(head_spec, output, sample)
            for output, sample in zip(outputs, test_samples, strict=True)
        ]
        return aggregate_metrics(head_spec.metric, statistics) | {"n": len(test_samples)}

    return TaskData(
        inputs=_stack_pixels(views),
        targets=torch.stack([head_spec.build_target(view) for view in views]),
        test_inputs=_stack_pixels(test_samples),
        output_size=head_spec.get_output_size(head_spec.classes),
        batch_size=8,
        compute_loss=head_spec.compute_loss,
        compute_metrics=compute_metrics,
    )


def _stack_pixels(samples: list[Sample]) -> Tensor:
    size = (DENSE_IMAGE_SIDE, DENSE_IMAGE_SIDE)
    return torch.from_numpy(np.array([sample.get_image().resize(size) for sample in samples]))
