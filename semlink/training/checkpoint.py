"""A run's output directory: the resumable training state, the model file and the log."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field
from torch import Tensor
from tqdm import tqdm

from semlink.errors import ConflictError
from semlink.io.files import write_atomically
from semlink.io.output_guard import OutputGuard
from semlink.io.tensor_file import VersionedMetadata, pack_tensor_file, read_tensor_file
from semlink.models.checkpoint import SHIPPED_MODEL_PATH, restore_model, save_model
from semlink.models.identity import RELEASED_DIGEST
from semlink.models.migration import migrate_tensor_name
from semlink.models.unified import ModelMetadata, UnifiedModel
from semlink.training.recipe import Recipe

_OPTIMIZER_PREFIX = "optimiser/"


class TrainerState(VersionedMetadata):
    """A run that has completed `step` steps of the stage with the index `stage`.

    `recipe` is the recipe's fingerprint, and `init` the digest of the initial model file, if any. `losses` are those
    since the last report. `log_line` is this step's report, which is logged only after the state is saved.
    """

    format: int = 2
    model: ModelMetadata
    recipe: str
    init: str
    stage: int
    step: int
    losses: dict[str, list[float]] = Field(default_factory=dict)
    log_line: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainingCheckpoint:
    """`model` is in full precision, and `optimizer_state` is as `StageOptimizer.export_state` returns it."""

    model: UnifiedModel
    optimizer_state: dict[str, Tensor]
    state: TrainerState


def save_training_state(path: Path, checkpoint: TrainingCheckpoint) -> None:
    optimizer_tensors = {_OPTIMIZER_PREFIX + key: tensor for key, tensor in checkpoint.optimizer_state.items()}
    write_atomically(path, pack_tensor_file(checkpoint.state, checkpoint.model.state_dict() | optimizer_tensors))


def load_training_state(path: Path) -> TrainingCheckpoint:
    """Invert `save_training_state`. The parameter names of a format 1 file are migrated."""
    state, tensors, _ = read_tensor_file(path, TrainerState)
    model_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_OPTIMIZER_PREFIX)}
    model = restore_model(state.model, model_tensors, str(path))
    optimizer_state = {}
    for name in tensors.keys() - model_tensors.keys():
        parameter_name, state_key = name.removeprefix(_OPTIMIZER_PREFIX).split("/")
        if state.format == 1:
            parameter_name = migrate_tensor_name(model, parameter_name)
        optimizer_state[f"{parameter_name}/{state_key}"] = tensors[name]
    return TrainingCheckpoint(model=model, optimizer_state=optimizer_state, state=state)


class RunDirectory:
    """The files of one run. It never overwrites the files of another run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model.safetensors"
        self._state_path = path / "state.safetensors"
        self._log_path = path / "log.jsonl"

    def load_checkpoint(self, recipe: Recipe, init_path: Path | None, init_digest: str) -> TrainingCheckpoint | None:
        """Return the checkpoint to resume, or None for a new run. Raise ConflictError for another run's files."""
        if not self._state_path.exists():
            if self.model_path.exists():
                raise _create_conflict_error(f"{self.path} contains a model that training would overwrite")
            if self._log_path.exists():
                raise _create_conflict_error(f"{self._log_path} exists, but {self.path} has no run to resume")
            return None
        checkpoint = load_training_state(self._state_path)
        state = checkpoint.state
        # A run that started from an earlier release's shipped model has all its weights in its state.
        has_same_init = state.init == init_digest or (state.init == RELEASED_DIGEST and init_path == SHIPPED_MODEL_PATH)
        if state.recipe != recipe.compute_fingerprint(state.stage) or not has_same_init:
            raise _create_conflict_error(f"{self.path} contains a run with another recipe or initial model")
        OutputGuard([init_path] if init_path else []).check_named(self.model_path)
        return checkpoint

    def save_checkpoint(self, checkpoint: TrainingCheckpoint) -> None:
        save_training_state(self._state_path, checkpoint)

    def publish_report(self, model: UnifiedModel, log_line: str) -> None:
        """Save the model and append `log_line`, unless that happened before the run was interrupted."""
        log = self._log_path.read_bytes() if self._log_path.exists() else b""
        if log_line.encode() not in log.splitlines():
            tqdm.write(log_line)
            save_model(model, self.model_path)
            with self._log_path.open("ab") as file:
                file.write(log_line.encode() + b"\n")


def _create_conflict_error(cause: str) -> ConflictError:
    return ConflictError(f"{cause}: choose another output directory", parameter="output_directory")
