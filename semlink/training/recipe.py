"""A training recipe, as read from a TOML file or a preset."""

import hashlib
import math
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from semlink.data.dataset import DatasetSpec
from semlink.errors import InputError
from semlink.layers.shared import Architecture
from semlink.models.identity import PREDECESSOR_TASKS
from semlink.radio.settings import TRAINING_SNR_RANGE_DB, ChannelSettings
from semlink.utils.validation import validate_model

PRESETS_DIRECTORY = Path(__file__).parent / "presets"
_FIELDS_WITHOUT_EFFECT_ON_WEIGHTS = {"validate_every", "validation_snr_db", "curve_snr_db", "save_every_s"}

type UnitInterval = Annotated[float, Field(ge=0, le=1)]
type TaskModuleName = Annotated[str, Field(pattern=r"^[^.]+\.")]  # A task and a module of it: "image.codec".


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TrainingSet(DatasetSpec):
    """One of a task's training sets.

    `batch` is the batch size, and `share` the set's sampling weight. `crop` is the side of random square crops.
    `views` replaces each image with that many augmented views, for tasks with masks or boxes.
    `rate` is the set's nominal rate, by default the task's default rate.
    """

    batch: int = Field(gt=0)
    share: float = Field(1.0, gt=0)
    crop: int | None = Field(None, gt=0)
    views: int | None = Field(None, gt=0)
    rate: float | None = None


class TaskRecipe(_Section):
    """The first `validation` set calibrates the scores, and each one gives quality curves for inputs of its size.

    `options` are added to the vocabulary of a task that the model does not have yet.
    """

    train: list[TrainingSet] = Field(min_length=1)
    validation: list[DatasetSpec] = []
    loss_weight: float = 1.0
    learning_rate_factor: float = 1.0
    options: dict[str, bool] = {}


class TrainingChannel(_Section):
    """A channel with the sampling weight `share`. Each message's SNR is sampled uniformly from the range `snr_db`."""

    share: float = Field(1.0, gt=0)
    snr_db: tuple[float, float] = TRAINING_SNR_RANGE_DB
    settings: ChannelSettings = ChannelSettings()


class Stage(_Section):
    """Each step samples two of `tasks` by weight. A fraction `usual_rate_share` of batches has the nominal rate.

    The learning rates decay linearly over the last fraction `decay` of the steps. They end at `floors` times their
    peaks: the first factor for the shared layers, and the second for the task-specific parameters.
    """

    name: str
    steps: int = Field(gt=0)
    tasks: dict[str, float] = Field(min_length=1)
    learning_rate: float = Field(gt=0)
    shared_learning_rate: float | None = None
    frozen: list[Literal["image", "text", "decoder"] | TaskModuleName] = []
    warmup_steps: int = 50
    decay: UnitInterval = 0.0
    usual_rate_share: UnitInterval = 0.5
    channels: list[TrainingChannel] = []  # Overrides the recipe's channels.
    floors: tuple[UnitInterval, UnitInterval] = (0.0, 0.0)

    def sample_tasks(self, rng: np.random.Generator) -> list[str]:
        """Sample two tasks by weight without replacement, or the only task."""
        names = list(self.tasks)
        weights = np.array(list(self.tasks.values()))
        indices = rng.choice(len(names), min(2, len(names)), replace=False, p=weights / weights.sum())
        return [names[index] for index in indices]

    def compute_task_probability(self, task_name: str) -> float:
        """Return the probability that `sample_tasks` includes the task."""
        task_weight = self.tasks[task_name]
        total_weight = sum(self.tasks.values())
        other_weights = [weight for name, weight in self.tasks.items() if name != task_name]
        second_probability = sum(
            weight / total_weight * task_weight / (total_weight - weight) for weight in other_weights
        )
        return min(1, task_weight / total_weight + second_probability)


class Recipe(_Section):
    """The top-level table. Field names and their order are hashed into the fingerprint of stored training states."""

    seed: int = Field(0, ge=0)
    architecture: Architecture = Architecture()
    optimiser: Literal["muon", "adamw"] = "muon"
    weight_decay: float = 0.02
    adaptation_weight: float = 0.001
    validate_every: int = Field(500, gt=0)
    validation_snr_db: list[float] = [0.0, 12.0]
    curve_snr_db: list[float] = [-20.0, -10.0, -6.0, -3.0, 0.0, 3.0, 6.0, 12.0, 18.0]  # For rate "auto".
    save_every_s: float = 60
    hub: dict[str, str] = {}
    channels: list[TrainingChannel] = Field([TrainingChannel()], min_length=1)
    tasks: dict[str, TaskRecipe]
    stages: list[Stage] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_stage_tasks(self) -> Self:
        missing_tasks = {name for stage in self.stages for name in stage.tasks} - set(self.tasks)
        if missing_tasks:
            raise ValueError(f"a stage trains {', '.join(sorted(missing_tasks))}, which [tasks] does not define")
        return self

    def compute_fingerprint(self, stage_index: int) -> str:
        """Hash every field that affects the weights up to the end of this stage, so not later stages or their tasks."""
        stages = self.stages[: stage_index + 1]
        tasks = {
            name: self.tasks[name].model_copy(update={"validation": []}) for stage in stages for name in stage.tasks
        }
        truncated_recipe = self.model_copy(update={"stages": stages, "tasks": tasks})
        serialized = truncated_recipe.model_dump_json(exclude=_FIELDS_WITHOUT_EFFECT_ON_WEIGHTS, exclude_defaults=True)
        return hashlib.sha256(serialized.encode()).hexdigest()

    def select_task(self, task_name: str) -> Recipe:
        """Return a single-task recipe with the task's expected batch count in this recipe, and no frozen layers.

        A task that starts from another one needs that task's stages first, and then keeps its frozen modules.
        """
        if task_name not in self.tasks:
            raise InputError(f"the recipe has no task {task_name!r}: it has {', '.join(self.tasks)}", parameter="only")
        tasks = {task_name: self.tasks[task_name]}
        stages = []
        source_name = PREDECESSOR_TASKS.get(task_name, "")
        has_source = source_name in self.tasks and self.tasks[task_name].options.get("photo_codecs")
        if has_source:
            source = self.select_task(source_name)
            tasks = source.tasks | tasks
            stages = source.stages
        for stage in self.stages:
            if task_name in stage.tasks:
                step_count = math.ceil(stage.steps * stage.compute_task_probability(task_name))
                frozen = stage.frozen if has_source else []
                stages.append(stage.model_copy(update={"tasks": {task_name: 1}, "frozen": frozen, "steps": step_count}))
        return self.model_copy(update={"tasks": tasks, "stages": stages})

    def resolve_dataset(self, spec: DatasetSpec, data_directory: Path | None) -> DatasetSpec:
        """Resolve `spec.source` under `data_directory`, then in the `hub` table. Otherwise it is a path or hub id."""
        if data_directory and (data_directory / spec.source).exists():
            source = str(data_directory / spec.source)
        else:
            source = self.hub.get(spec.source, spec.source)
        return spec.model_copy(update={"source": source})


def read_recipe(config: str) -> Recipe:
    """Read a preset by name, or a TOML file by path."""
    preset_paths = {path.stem: path for path in sorted(PRESETS_DIRECTORY.glob("*.toml"))}
    try:
        return validate_model(Recipe, tomllib.loads(preset_paths.get(config, Path(config)).read_text("utf-8-sig")))
    except OSError as error:
        raise InputError(f"{config!r} is neither a readable file nor a preset ({', '.join(preset_paths)})") from error
    except ValueError as error:
        raise InputError(f"{config}: {error}") from error
