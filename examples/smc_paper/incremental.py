"""50 classes of CIFAR-100, then 10 to 50 more: the paper's Fig. 5, Table I, Fig. 6(a) and Fig. 7."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.smc_paper.delivery import measure_analog_curve, plot_curves
from examples.smc_paper.fine_tuner import InMemoryFineTuner, TaskData, run_batched
from examples.smc_paper.networks import StagedBackbone
from semlink.components.adapter import DISTANCE_WEIGHT
from semlink.components.lesson import Score
from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.tasks.labels import ClassificationTask

BASE_CLASS_COUNT = 50
TRAIN_ROW_COUNT = 8000
TEST_ROW_COUNT = 3000
NOISE_WEIGHTS = (0, 0.05, 0.2, 0.5)


@dataclass(frozen=True)
class _LabeledInputs:
    inputs: Tensor
    labels: Tensor


def run_incremental_experiment(
    backbone: StagedBackbone,
    data_directory: Path,
    step_count: int,
    plot_path: Path,
    *,
    retraining_rate: float,
    sweep_noise_weights: bool,
) -> dict[str, Any]:
    train = _load_cifar100(data_directory, "train", TRAIN_ROW_COUNT)
    test = _load_cifar100(data_directory, "test", TEST_ROW_COUNT)
    base_data = _select_classes(train, test, BASE_CLASS_COUNT, batch_size=32)
    base_tuner = InMemoryFineTuner(backbone.create_network(), base_data, retraining_rate, keeps_head=False)
    base_network = base_tuner.retrain(step_count)
    report: dict[str, Any] = {"base": base_tuner.score(base_network), "increments": []}

    # These components adapt only the last stage, so its inputs are computed once.
    train_features = replace(train, inputs=run_batched(base_network[:-2], train.inputs))
    test_features = replace(test, inputs=run_batched(base_network[:-2], test.inputs))
    component_step_count = step_count * 3 // 4

    def create_last_stage_tuner(class_count: int) -> InMemoryFineTuner:
        data = _select_classes(train_features, test_features, class_count, batch_size=64)
        return InMemoryFineTuner(nn.Sequential(*list(base_network)[-2:]), data, retraining_rate=0, keeps_head=True)

    for class_count in range(BASE_CLASS_COUNT + 10, 101, 10):
        data = _select_classes(train, test, class_count, batch_size=32)
        full_tuner = InMemoryFineTuner(base_network, data, retraining_rate, keeps_head=True)
        last_stage_tuner = create_last_stage_tuner(class_count)
        retrained_network = full_tuner.retrain(step_count)
        row = {"classes": class_count, "retrained": full_tuner.score(retrained_network)}
        for name, distance_weight in {"with_distance": DISTANCE_WEIGHT, "without_distance": 0}.items():
            weights = last_stage_tuner.learn(0, component_step_count, noise_weight=0, distance_weight=distance_weight)
            adapter, size_bytes = last_stage_tuner.create_quantized_adapter(0, weights)
            row |= {name: last_stage_tuner.score(adapter), "bytes": size_bytes}
        report["increments"].append(row)
    report["split"] = full_tuner.compare_splits(list(backbone.stages), retrained_network, step_count, plot_path)

    if sweep_noise_weights:
        last_stage_tuner = create_last_stage_tuner(BASE_CLASS_COUNT + 10)
        report["noise"] = {}
        for noise_weight in NOISE_WEIGHTS:
            weights = last_stage_tuner.learn(0, component_step_count, noise_weight)
            report["noise"][f"β = {noise_weight}"] = measure_analog_curve(last_stage_tuner, 0, weights, trial_count=2)
        plot_curves(report["noise"], plot_path.with_stem(f"{plot_path.stem}-noise"))
    return report


def _select_classes(train: _LabeledInputs, test: _LabeledInputs, class_count: int, batch_size: int) -> TaskData:
    train_mask = train.labels < class_count
    test_mask = test.labels < class_count

    def compute_metrics(logits: Tensor) -> Score:
        return {"accuracy": (logits.argmax(1) == test.labels[test_mask]).float().mean().item(), "n": len(logits)}

    return TaskData(
        inputs=train.inputs[train_mask],
        targets=train.labels[train_mask],
        test_inputs=test.inputs[test_mask],
        output_size=class_count,
        batch_size=batch_size,
        compute_loss=F.cross_entropy,
        compute_metrics=compute_metrics,
    )


def _load_cifar100(data_directory: Path, split: str, row_count: int) -> _LabeledInputs:
    spec = DatasetSpec(source=str(data_directory / "cifar100"), split=split)
    dataset = TaskDataset(spec, ClassificationTask).sample_rows(row_count)
    class_indices = {name: index for index, name in enumerate(dataset.class_names or [])}
    pixels = torch.from_numpy(np.array([sample.image for sample in dataset]))
    return _LabeledInputs(inputs=pixels, labels=torch.tensor([class_indices[label] for label in dataset.get_labels()]))
