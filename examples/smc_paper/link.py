"""The shipped class components on test images: against full retraining, and after analog or digital delivery."""

from pathlib import Path
from typing import Any

from examples.smc_paper.delivery import measure_analog_curve, measure_digital_curve, plot_curves
from semlink.components.component import Component
from semlink.components.file_format import list_shipped_components
from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.data.feature_cache import load_cached_backbones
from semlink.layers.backbones import Backbones
from semlink.models.checkpoint import load_model
from semlink.models.unified import UnifiedModel
from semlink.settings import read_settings
from semlink.tasks.labels import ClassificationTask
from semlink.training.components.classification import ClassificationFineTuner
from semlink.training.components.factory import create_fine_tuner

STEP_COUNT_BY_CLASS_COUNT = {100: 2500, 60: 1500}  # As in `make components`. Delivery is measured on the last.


def run_link_experiment(data_directory: Path, output_directory: Path) -> dict[str, Any]:
    model = load_model()
    backbones = load_cached_backbones(read_settings())
    report: dict[str, Any] = {}
    for class_count, step_count in STEP_COUNT_BY_CLASS_COUNT.items():
        name = f"classes-{class_count}"
        fine_tuner = _create_cifar100_fine_tuner(name, model, backbones, data_directory, class_count)
        shipped_component = Component(list_shipped_components()[name].read_bytes(), model)
        report[name] = {
            "shipped": fine_tuner.score(shipped_component.adapter),
            "retrained": fine_tuner.score(fine_tuner.retrain(step_count)),
        }

    unregularized_component = fine_tuner.build_component(step_count, noise_weight=0)
    report[name]["β = 0"] = fine_tuner.score(unregularized_component.adapter)
    fine_tuner.trial_count = 1
    split = shipped_component.metadata.split
    shipped_weights = shipped_component.weights
    unregularized_weights = unregularized_component.weights
    report["delivery"] = {
        "analog, β = 0.2": measure_analog_curve(fine_tuner, split, shipped_weights, trial_count=5),
        "analog, β = 0": measure_analog_curve(fine_tuner, split, unregularized_weights, trial_count=5),
        "digital, quantized to fit": measure_digital_curve(fine_tuner, split, [shipped_weights, unregularized_weights]),
    }
    plot_curves(report["delivery"], output_directory / "delivery.png")
    return report


def _create_cifar100_fine_tuner(
    name: str, model: UnifiedModel, backbones: Backbones, data_directory: Path, class_count: int
) -> ClassificationFineTuner:
    """Return a fine-tuner that scores on the test split."""
    train_spec = DatasetSpec(source=str(data_directory / "cifar100"), split="train[:30000]", classes=(0, class_count))
    test_dataset = TaskDataset(train_spec.model_copy(update={"split": "test"}), ClassificationTask)
    fine_tuner = create_fine_tuner(name, model, train_spec, backbones)
    assert isinstance(fine_tuner, ClassificationFineTuner)
    fine_tuner.held_out = fine_tuner.encode_labeled_dataset(test_dataset, backbones)
    return fine_tuner
