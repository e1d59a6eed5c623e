"""The unified model: the shared core and every task's parameters."""

from typing import Self, cast

from pydantic import Field
from torch import nn

from semlink.errors import InputError
from semlink.io.tensor_file import VersionedMetadata
from semlink.layers.shared import Architecture, Core
from semlink.models.identity import RELEASED_DIGEST, RELEASED_TASK_DIGESTS, compute_task_digest
from semlink.schemas.curves import Curves
from semlink.tasks.base import Task, Vocabulary
from semlink.tasks.registry import build_unknown_task_error, get_task_class


class ModelMetadata(VersionedMetadata):
    """Everything that is needed to build the model before its tensors are loaded."""

    format: int = 2
    architecture: Architecture
    tasks: dict[str, Vocabulary]
    curves: dict[str, list[Curves]] = Field(default_factory=dict)


class UnifiedModel(nn.Module):
    """U-DeepSC: the shared core, and each task's adapters and head.

    `digest` identifies the whole file that the model was loaded from, and is empty if there is none.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        super().__init__()
        self.architecture = metadata.architecture
        self.core = Core(self.architecture)
        self.tasks = nn.ModuleDict()
        self.curves = dict(metadata.curves)
        self.digest = ""
        self._task_digests: dict[str, str] = {}
        for task_name, vocabulary in metadata.tasks.items():
            self.add_task(task_name, vocabulary)

    def add_task(self, task_name: str, vocabulary: Vocabulary) -> Task:
        """Create a task with initial parameters, replacing any task of that name."""
        if "." in task_name or hasattr(nn.ModuleDict(), task_name):
            raise InputError(
                f"task name {task_name!r} is not a valid PyTorch submodule name: choose another name, with no dot"
            )
        task = get_task_class(task_name)(self.architecture, vocabulary)
        self.tasks[task_name] = task
        self._task_digests.pop(task_name, None)
        return task

    def get_task(self, task_name: str) -> Task:
        if task_name not in self.tasks:
            raise build_unknown_task_error(task_name, self.tasks)
        return cast(Task, self.tasks[task_name])

    def get_metadata(self) -> ModelMetadata:
        vocabularies = {task_name: self.get_task(task_name).vocabulary for task_name in self.tasks}
        return ModelMetadata(architecture=self.architecture, tasks=vocabularies, curves=self.curves)

    def get_task_digest(self, task_name: str) -> str:
        """Return the digest of only what this task runs. It is cached until the next call of `train` or `eval`."""
        if task_name not in self._task_digests:
            self._task_digests[task_name] = compute_task_digest(self.get_task(task_name), self.core)
        return self._task_digests[task_name]

    def is_compatible(self, task_name: str, digest: str) -> bool:
        """Return whether a frame, component or gallery that records `digest` is valid for this model's task.

        `digest` is a task digest or, in older files, the digest of a whole checkpoint.
        """
        if task_name not in self.tasks or not digest:
            return False
        task_digest = self.get_task_digest(task_name)
        if digest == RELEASED_DIGEST:
            return task_digest == RELEASED_TASK_DIGESTS.get(task_name)
        return digest in (task_digest, self.digest)

    def train(self, mode: bool = True) -> Self:
        self._task_digests.clear()
        return super().train(mode)
