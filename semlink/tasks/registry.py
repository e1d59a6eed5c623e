"""Looks up task classes by name."""

from collections.abc import Iterable

from semlink.errors import InputError, NotFoundError
from semlink.plugins import find_plugin_classes
from semlink.tasks.base import Task
from semlink.tasks.dense.detection import DetectionTask
from semlink.tasks.dense.segmentation import SceneTask, SegmentationTask
from semlink.tasks.heads import ExtensibleTask
from semlink.tasks.image.fast_task import FastImageTask
from semlink.tasks.image.task import ImageTask
from semlink.tasks.labels import ClassificationTask, SentimentTask
from semlink.tasks.retrieval.task import RetrievalTask
from semlink.tasks.text.task import TextTask
from semlink.tasks.vqa.task import QuestionOnlyTask, VqaTask

_BUILTIN_TASK_CLASSES: tuple[type[Task], ...] = (
    SentimentTask,
    TextTask,
    ImageTask,
    FastImageTask,
    RetrievalTask,
    VqaTask,
    ClassificationTask,
    SegmentationTask,
    SceneTask,
    DetectionTask,
    QuestionOnlyTask,
)
TASKS = {task_class.name: task_class for task_class in _BUILTIN_TASK_CLASSES}


def get_task_class(name: str) -> type[Task]:
    """Return the built-in or plugin task called `name`. Plugins are imported only if it is not built in."""
    if name in TASKS:
        return TASKS[name]
    plugin_classes: dict[str, type[Task]] = find_plugin_classes(Task, TASKS)
    if name not in plugin_classes:
        error = build_unknown_task_error(name, [*TASKS, *plugin_classes])
        raise error.with_message(f"{error}. SEMLINK_PLUGINS lists the modules that define custom tasks")
    return plugin_classes[name]


def get_extensible_class(name: str) -> type[ExtensibleTask]:
    """Return the task called `name`, which must support components."""
    task_class = get_task_class(name)
    if not issubclass(task_class, ExtensibleTask):
        extensible_names = [builtin.name for builtin in TASKS.values() if issubclass(builtin, ExtensibleTask)]
        raise InputError(f"the task {name} does not support components: use one of {', '.join(extensible_names)}")
    return task_class


def build_unknown_task_error(name: str, known_names: Iterable[str]) -> NotFoundError:
    message = f"unknown task {name[:80]!r}: the tasks are {', '.join(dict.fromkeys(known_names))}"
    return NotFoundError(message, code="unknown_task")
