"""Opens a data set for evaluation, and matches its labels to the task's."""

import sys

from tqdm import tqdm

from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.errors import InputError
from semlink.schemas.responses import TaskInfo
from semlink.tasks.registry import get_task_class


def open_dataset(spec: DatasetSpec, task_name: str, task_info: TaskInfo) -> TaskDataset:
    """Open a data set for one of a receiver's tasks. Rows with a label that the task lacks are reported on stderr."""
    result_class = get_task_class(task_info["kind"])
    dataset = TaskDataset(spec, result_class)
    task_labels = {label.casefold() for label in task_info["labels"]}
    if result_class.target_field != "label" or not task_labels:
        return dataset
    abbreviations = _match_abbreviations({label.casefold() for label in dataset.get_labels()}, task_labels)
    if abbreviations:
        dataset.rename_labels(abbreviations)
        pairs = ", ".join(f"{abbreviation!r} as {label!r}" for abbreviation, label in sorted(abbreviations.items()))
        tqdm.write(f"Reading the label {pairs}.", sys.stderr)
    row_labels = dataset.get_labels()
    known_indices = [index for index, label in enumerate(row_labels) if label.casefold() in task_labels]
    if not known_indices:
        raise InputError(
            f"no label in the data, such as {row_labels[0]!r}, is a label of {task_name}, such as "
            f"{min(task_labels)!r}: map each in label_map, as DATA_LABEL=MODEL_LABEL",
            parameter="label_map",
        )
    unknown_labels = [label for label in row_labels if label.casefold() not in task_labels]
    if unknown_labels:
        handling = "are excluded" if result_class.closed_labels else "count as wrong"
        tqdm.write(
            f"{len(unknown_labels):,} rows have a label that {task_name} lacks, such as {unknown_labels[0]!r}. "
            f"They {handling}. A label map renames labels.",
            sys.stderr,
        )
        if result_class.closed_labels:
            dataset.keep_rows(known_indices)
    return dataset


def _match_abbreviations(data_labels: set[str], task_labels: set[str]) -> dict[str, str]:
    """Map labels such as neg and pos, only if they are prefixes of all the task's labels, one to one."""
    if len(data_labels) != len(task_labels):
        return {}
    label_map = {}
    for abbreviation in data_labels - task_labels:
        candidates = [label for label in task_labels if label.startswith(abbreviation)]
        if len(candidates) == 1:
            label_map[abbreviation] = candidates[0]
    return label_map if set(label_map.values()) == task_labels - data_labels else {}
