"""Short runs of the paper's five tasks that vary one factor: the adaptation loss, joint training or the exit depth."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from semlink.data.feature_cache import load_cached_backbones
from semlink.io.output_guard import OutputGuard
from semlink.layers.shared import DECODER_LAYER_COUNT, DecoderAdapter, Encoded
from semlink.models.checkpoint import load_model, save_model
from semlink.models.unified import ModelMetadata, UnifiedModel
from semlink.radio.channel import Channel
from semlink.settings import read_settings
from semlink.training.recipe import Recipe, Stage, read_recipe
from semlink.training.sampler import BatchSampler
from semlink.training.trainer import Trainer

TASK_NAMES = ("retrieval", "vqa", "text", "image", "sentiment")
SEEDS = (0, 1, 2)
_PAPER_BATCH_SIZE = 32
_TIMED_MESSAGE_COUNT = 60


class AblationStudy:
    """Every run starts from the tasks' closed-form initialization, with shared layers initialized from its seed.

    All loss weights are 1, as in the paper. Metrics are from the recipe's validation sets. Finished runs are reused.
    """

    def __init__(self, data_directory: Path, output_directory: Path, step_count: int) -> None:
        self._data_directory = data_directory
        self._output_directory = output_directory
        self._backbones = load_cached_backbones(read_settings())
        self._samplers: dict[str, BatchSampler] = {}
        self._recipe = _build_recipe(step_count)
        # One step at a negligible learning rate saves the closed-form initialization.
        frozen_stage = self._recipe.stages[0].model_copy(
            update={"steps": 1, "learning_rate": 1e-9, "shared_learning_rate": 1e-9}
        )
        initial_recipe = self._recipe.model_copy(update={"stages": [frozen_stage]})
        self._initial_model = load_model(self._create_trainer("start", initial_recipe, None).train())

    def compare_adaptation_loss(self) -> dict[str, Any]:
        """The paper's Table I, plus each task trained alone on as many batches as it gets in joint training."""
        report: dict[str, Any] = {"start": self._read_metrics("start")}
        for condition, adaptation_weight in {"with": 1, "without": 0}.items():
            runs = []
            for seed in SEEDS:
                recipe = self._recipe.model_copy(update={"seed": seed, "adaptation_weight": adaptation_weight})
                runs.append(self._train_and_validate(f"{condition}-{seed}", recipe))
            report[condition] = {name: [metrics[name] for metrics in runs] for name in runs[0]}
        report["alone"] = {}
        for task_name in TASK_NAMES:
            report["alone"] |= self._train_and_validate(f"alone-{task_name}", self._recipe.select_task(task_name))
        return report

    def compare_exit_depths(self) -> list[dict[str, float]]:
        """Train one model with a random decoder depth in each step, and measure it at every depth."""
        recipe = self._recipe.model_copy(
            update={
                "architecture": self._recipe.architecture.model_copy(update={"exit_layer": DECODER_LAYER_COUNT}),
                "stages": [stage.model_copy(update={"steps": 2 * stage.steps}) for stage in self._recipe.stages],
                "adaptation_weight": 0,
            }
        )
        init_path = self._write_initial_model("exits", recipe)
        self._create_trainer("exits", recipe, init_path, _RandomDepthTrainer).train()
        trainer = self._create_trainer("exits", recipe, init_path)
        rows = []
        for depth in range(DECODER_LAYER_COUNT + 1):
            with limit_decoder_depth(trainer.model, depth):
                metrics = trainer.validate(list(TASK_NAMES))
                times_ms = {f"{name} ms": self._measure_decode_time_ms(trainer.model, name) for name in TASK_NAMES}
            rows.append({"depth": depth, **metrics, **times_ms})
        return rows

    def _train_and_validate(self, run_name: str, recipe: Recipe) -> dict[str, float]:
        self._create_trainer(run_name, recipe, self._write_initial_model(run_name, recipe)).train()
        return self._read_metrics(run_name)

    def _create_trainer(
        self, run_name: str, recipe: Recipe, init_path: Path | None, trainer_class: type[Trainer] = Trainer
    ) -> Trainer:
        run_directory = self._output_directory / run_name
        return trainer_class(recipe, run_directory, self._data_directory, self._backbones, init_path, self._samplers)

    def _write_initial_model(self, run_name: str, recipe: Recipe) -> Path:
        torch.manual_seed(recipe.seed)
        vocabularies = {task_name: self._initial_model.get_task(task_name).vocabulary for task_name in recipe.tasks}
        model = UnifiedModel(ModelMetadata(architecture=recipe.architecture, tasks=vocabularies))
        task_state = self._initial_model.tasks.state_dict()
        for name, module in self._initial_model.tasks.named_modules():
            if isinstance(module, DecoderAdapter):
                del task_state[f"{name}.gates"]  # Their shape depends on the exit layer.
        model.tasks.load_state_dict(task_state, strict=False)
        path = self._output_directory / f"{run_name}.init.safetensors"
        OutputGuard().check_derived(path, lambda existing_path: bool(load_model(existing_path)))
        save_model(model, path)
        return path

    def _read_metrics(self, run_name: str) -> dict[str, float]:
        log_lines = (self._output_directory / run_name / "log.jsonl").read_text().splitlines()
        return dict(json.loads(log_lines[-1])["validation"])

    @torch.no_grad()
    def _measure_decode_time_ms(self, model: UnifiedModel, task_name: str) -> float:
        """Return the receiver's median CPU time for one message."""
        task = model.get_task(task_name)
        rng = np.random.default_rng(0)
        times_ms = []
        for _ in range(_TIMED_MESSAGE_COUNT):
            batch, _ = self._samplers[task_name].sample_batch(rng)
            inputs = {key: value[:1] for key, value in batch.items()}
            received = Channel()(task.encode(model.core, inputs, task.rates.default)[0])
            start_time = time.process_time()
            task.decode(model.core, received, task.rates.default, task.get_shape(inputs))
            times_ms.append(1000 * (time.process_time() - start_time))
        return round(float(np.median(times_ms)), 2)


class _RandomDepthTrainer(Trainer):
    def compute_task_loss(self, task_name: str, rng: np.random.Generator) -> tuple[Tensor, Encoded]:
        with limit_decoder_depth(self.model, int(rng.integers(DECODER_LAYER_COUNT + 1))):
            return super().compute_task_loss(task_name, rng)


class _IdentityLayer(nn.Module):
    def forward(self, tokens: Tensor, *conditioning: object) -> Tensor:
        return tokens


@contextmanager
def limit_decoder_depth(model: UnifiedModel, depth: int) -> Iterator[None]:
    """Replace the shared decoder's layers after the first `depth` with identities. The model must run in eager mode."""
    decoder = model.core.decoder
    layers = decoder.layers
    decoder.layers = nn.ModuleList(layer if index < depth else _IdentityLayer() for index, layer in enumerate(layers))
    try:
        yield
    finally:
        decoder.layers = layers


def _build_recipe(step_count: int) -> Recipe:
    """Return the shipped recipe's data with the paper's tasks, batch size and loss weights, in one joint stage."""
    shipped_recipe = read_recipe("shipped")
    shipped_recipe.tasks["image"] = shipped_recipe.tasks["image-fast"]  # The paper sends CIFAR-10, not photos.
    tasks = {name: shipped_recipe.tasks[name].model_copy(update={"loss_weight": 1}) for name in TASK_NAMES}
    for name, task in tasks.items():
        if name != "retrieval":  # The triplet loss needs larger batches, to have positive pairs in each.
            task.train = [
                dataset.model_copy(update={"batch": min(dataset.batch, _PAPER_BATCH_SIZE)})
                for dataset in task.train
                if not dataset.crop
            ]
    stage = Stage(
        name="joint",
        steps=step_count,
        tasks=dict.fromkeys(TASK_NAMES, 1),
        learning_rate=6e-4,
        shared_learning_rate=1.5e-3,
        decay=0.8,
    )
    return shipped_recipe.model_copy(
        update={
            "tasks": tasks,
            "stages": [stage],
            "adaptation_weight": 1,
            "curve_snr_db": [],
            "validate_every": 10**9,
            "validation_snr_db": [0, 12],
        }
    )
