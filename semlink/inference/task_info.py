"""Builds and reads the description of a task that a receiver offers."""

from collections.abc import Sequence

from semlink.io.images import MAX_PIXELS, MAX_SIDE
from semlink.schemas.curves import Curves
from semlink.schemas.requests import MAX_TEXT_CHARACTERS
from semlink.schemas.responses import InputLimits, RateRange, TaskInfo
from semlink.tasks.base import Rates
from semlink.tasks.decoder import TaskDecoder
from semlink.tasks.registry import build_unknown_task_error

_LIMITS_BY_INPUT = {
    "text": InputLimits(characters=MAX_TEXT_CHARACTERS),
    "image": InputLimits(pixels=MAX_PIXELS, side=MAX_SIDE),
}


def build_task_info(task_name: str, decoder: TaskDecoder, digest: str, curves: list[Curves]) -> TaskInfo:
    """Describe `decoder`, which serves `task_name`. `digest` is that of its base task."""
    task = decoder.base_task
    rates = decoder.rates
    limits = InputLimits()
    for input_name in task.inputs:
        limits.update(_LIMITS_BY_INPUT[input_name])
    return TaskInfo(
        name=task_name,
        reads=task.name,
        digest=digest,
        kind=decoder.result_class.name,
        inputs=list(task.inputs),
        rate_unit=rates.unit,
        rates=RateRange(default=rates.default, lowest=rates.lowest, highest=rates.highest),
        exit_layer=task.exit_layer,
        labels=decoder.labels,
        curves=curves,
        limits=limits,
    )


def find_task_info(task_name: str, task_infos: Sequence[TaskInfo]) -> TaskInfo:
    for task_info in task_infos:
        if task_info["name"] == task_name:
            return task_info
    raise build_unknown_task_error(task_name, [task_info["name"] for task_info in task_infos])


def get_task_rates(task_info: TaskInfo) -> Rates:
    return Rates(task_info["rate_unit"], **task_info["rates"])
