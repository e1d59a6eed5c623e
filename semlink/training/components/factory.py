"""Selects and configures the fine-tuner for a data set."""

from dataclasses import replace

from semlink.data.dataset import DatasetSpec, TaskDataset, find_available_roles
from semlink.errors import InputError
from semlink.layers.backbones import Backbones
from semlink.models.unified import UnifiedModel
from semlink.tasks.registry import get_extensible_class
from semlink.training.components.base import FineTunerConfig, TaskFineTuner
from semlink.training.components.classification import ClassificationFineTuner, merge_labels
from semlink.training.components.dense import DenseFineTuner


def create_fine_tuner(
    name: str,
    model: UnifiedModel,
    dataset_spec: DatasetSpec,
    backbones: Backbones,
    *,
    reads: str | None = None,
    provides: str | None = None,
    seed: int = 0,
) -> TaskFineTuner:
    """Return a fine-tuner for the component `name`, with its data prepared.

    Boxes train a detector, and labels a classifier. Masks adapt the task `reads` to a new domain.
    """
    roles = find_available_roles(dataset_spec)
    task_name = (provides or name).lower()
    fine_tuner: TaskFineTuner
    if reads or ("boxes" in roles and task_name != "classification"):
        config = _create_dense_config(name, reads, task_name, seed)
        dataset = TaskDataset(dataset_spec, get_extensible_class(config.kind))
        fine_tuner = DenseFineTuner(model, config)
    elif "mask" in roles and "label" not in roles:
        raise InputError(
            "the data has masks, so reads must name the task of their classes: segmentation for people, or scene",
            parameter="reads",
        )
    else:
        reads = "classification" if "image" in roles else "sentiment"
        if "image" in roles and not provides:
            task_name = reads
        dataset = TaskDataset(dataset_spec, get_extensible_class(reads))
        base_labels = model.get_task(reads).labels if task_name == reads else []
        labels = merge_labels(base_labels, dataset.get_labels())
        config = FineTunerConfig(name=name, reads=reads, provides=task_name, kind=reads, labels=labels, seed=seed)
        fine_tuner = ClassificationFineTuner(model, config)
    fine_tuner.prepare_data(dataset, backbones)
    return fine_tuner


def _create_dense_config(name: str, reads: str | None, provides: str, seed: int) -> FineTunerConfig:
    """Configure domain adaptation of the task `reads`, or without `reads` a detector on segmentation's symbols."""
    kind = reads or "detection"
    labels = list(get_extensible_class(kind).head_spec.classes)
    config = FineTunerConfig(
        name=name, reads=reads or "segmentation", provides=provides, kind=kind, labels=labels, seed=seed
    )
    if reads:  # The base head is already close, and a larger learning rate overfits a few images.
        return replace(config, learning_rate=1e-3)
    return replace(config, adapted_stage_count=5, rank=16)
