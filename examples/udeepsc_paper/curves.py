"""The paper's Fig. 4: five tasks from −6 to 18 dB, with every scheme."""

import json
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from semlink.data.dataset import DatasetSpec
from semlink.data.feature_cache import load_cached_backbones
from semlink.evaluation.experiment import Experiment
from semlink.evaluation.report import plot_curves
from semlink.inference.link import Link
from semlink.layers.backbones import Backbones
from semlink.models.checkpoint import SHIPPED_MODEL_PATH
from semlink.radio.settings import ChannelSettings
from semlink.settings import read_settings
from semlink.training.recipe import Stage, read_recipe
from semlink.training.trainer import Trainer


@dataclass(frozen=True)
class _TestSet:
    source: str
    split: str
    limit: int | None = None


# The limits bound the cost of the digital schemes, which run the backbone on every decoded image.
_TEST_SETS = {
    "image": _TestSet("cifar10", split="test", limit=1000),
    "text": _TestSet("europarl", split="test", limit=500),
    "sentiment": _TestSet("sst2", split="validation"),
    "retrieval": _TestSet("cars196", split="test[:2000]", limit=100),
    "vqa": _TestSet("vqa", split="test", limit=600),
}
_SCHEME_NAMES = ("semantic", "noiseless", "single-task", "digital", "capacity", "paper-digital")


def reproduce_figure_4(data_directory: Path, output_directory: Path) -> dict[str, str]:
    """Train the single-task models, sweep each task and plot the results. Existing runs and results are reused."""
    settings = read_settings()
    receiver = Link().receiver
    backbones = load_cached_backbones(settings)
    channels = [ChannelSettings(snr_db=snr_db) for snr_db in range(-6, 19, 3)]
    figure = Figure((15, 10), layout="constrained")
    for subplot_index, (task_name, test_set) in enumerate(_TEST_SETS.items(), 1):
        results_path = output_directory / task_name / "results.json"
        if not results_path.exists() or json.loads(results_path.read_text())[0]["model"] != receiver.model.digest:
            scheme_names = list(_SCHEME_NAMES)
            if task_name not in ("image", "text"):
                scheme_names.append("decide-then-send")
            dataset_spec = DatasetSpec(source=test_set.source, split=test_set.split)
            run_directory = output_directory / f"single-{task_name}"
            experiment = Experiment(
                task_name,
                read_recipe("shipped").resolve_dataset(dataset_spec, data_directory),
                channels,
                scheme_names=scheme_names,
                limit=test_set.limit,
                single_task_path=_train_single_task_model(task_name, data_directory, run_directory, backbones),
            )
            experiment.run(receiver, backbones, settings, output_directory=results_path.parent)
        axes = figure.add_subplot(2, 3, subplot_index)
        plot_curves(axes, json.loads(results_path.read_text()))
        axes.legend(fontsize="x-small", loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False)
    figure_path = output_directory / "fig4.png"
    figure.savefig(figure_path, dpi=100)
    return {"figure": str(figure_path)}


def _train_single_task_model(task_name: str, data_directory: Path, run_directory: Path, backbones: Backbones) -> Path:
    """Train from initialization, on as many batches of the task as the shipped model had.

    For `image` that takes most of an hour, so the shipped weights are fine-tuned for 500 steps instead.
    """
    recipe = read_recipe("shipped").select_task(task_name)
    recipe = recipe.model_copy(update={"curve_snr_db": [], "validate_every": 10**9})
    if task_name != "image":
        return Trainer(recipe, run_directory, data_directory, backbones).train()
    stage = Stage(
        name="alone", steps=500, tasks={task_name: 1}, learning_rate=2e-4, shared_learning_rate=4e-4, decay=0.9
    )
    recipe = recipe.model_copy(update={"stages": [stage], "tasks": {task_name: recipe.tasks["image-fast"]}})
    return Trainer(recipe, run_directory, data_directory, backbones, init_path=SHIPPED_MODEL_PATH).train()
