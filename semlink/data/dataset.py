"""Presents a `datasets` table as the `Sample`s that a task reads."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import datasets
import numpy as np
from pydantic import BaseModel, ConfigDict

from semlink.data.loaders import open_data_source
from semlink.data.tables import DEFAULT_COLUMN_NAMES, ColumnNames, find_column
from semlink.errors import InputError
from semlink.io.files import read_file
from semlink.io.images import MAX_PIXELS, decode_image, decode_mask
from semlink.tasks.base import Sample, Task
from semlink.utils.batching import iter_bounded_batches

_MAX_REPORTED_LABELS = 10


class DatasetSpec(BaseModel):
    """Specifies rows of a data set. `split` accepts slices, and None means the held-out split.

    `classes` keeps the class indices in [first, stop). `columns` overrides the default column name of a role.
    `label_map` renames the data set's labels, ignoring letter case.
    """

    model_config = ConfigDict(extra="forbid")

    source: str
    split: str | None = "train"
    classes: tuple[int, int] | None = None
    columns: dict[Literal["text", "image", "label", "mask", "boxes"], str] = {}
    label_map: dict[str, str] = {}

    def get_column_names(self) -> ColumnNames:
        return DEFAULT_COLUMN_NAMES | {role: (name,) for role, name in self.columns.items()}


class TaskDataset:
    """The columns of a data set that a task needs: its inputs, and its target if it has one."""

    def __init__(self, spec: DatasetSpec, task_class: type[Task]) -> None:
        roles = (*task_class.inputs, task_class.target_field) if task_class.target_field else task_class.inputs
        opened = open_data_source(spec.source, spec.split, spec.get_column_names(), roles)
        for warning in opened.warnings:
            logging.getLogger(__name__).warning(warning)
        if not len(opened.table):
            raise InputError(f"the data set {spec.source!r} has no rows in the selected split")
        self._table = _select_role_columns(opened.table, roles, spec)
        self._row_indices = list(range(len(self._table)))  # In the unfiltered split, for ids and error messages.
        self._normalize_mask = task_class.metric.normalize_mask
        self._label_map: dict[str, str] = {}
        self.split = opened.split
        self.class_names: list[str] | None = getattr(self._table.features.get("label"), "names", None)
        if spec.label_map:
            self.rename_labels(spec.label_map)
        if spec.classes is not None:
            if self.class_names is None:
                raise InputError(f"{spec.source!r} has no numbered classes to select from", parameter="classes")
            class_range = range(*spec.classes)
            self.keep_rows([index for index, label in enumerate(self._read_column("label")) if label in class_range])

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Sample]:
        return (self._create_sample(row, index) for row, index in zip(self._table, self._row_indices, strict=True))

    def keep_rows(self, indices: list[int]) -> None:
        self._table = self._table.select(indices)
        self._row_indices = [self._row_indices[index] for index in indices]

    def rename_labels(self, label_map: Mapping[str, str]) -> None:
        """Replace each label that is a key of `label_map`, ignoring letter case. Calls compose."""
        label_map = {old.strip().casefold(): new.strip() for old, new in label_map.items()}
        labels = {label.casefold() for label in self.class_names or self.get_labels()}
        if unknown_labels := sorted(label_map.keys() - labels - {new.casefold() for new in self._label_map.values()}):
            examples = ", ".join(sorted(labels)[:_MAX_REPORTED_LABELS]) or "none for this task"
            raise InputError(
                f"cannot map the label {unknown_labels[0]!r}: the data set's labels include {examples}",
                parameter="label_map",
            )
        self._label_map = label_map | {old: label_map.get(new.casefold(), new) for old, new in self._label_map.items()}

    def sample_rows(self, count: int | None) -> Self:
        """Return a deterministic stratified sample of at most `count` rows, in their original order.

        The rows are sorted by label and divided into `count` equal intervals, and a random row is taken from each.
        A fixed stride would alias with any periodic order.
        """
        subset = copy.copy(self)
        if count is not None and count < len(self):
            order = np.arange(len(self))
            if labels := self._read_column("label"):
                order = np.argsort([str(label) for label in labels], kind="stable")
            edges = np.arange(count + 1) * len(self) // count
            subset.keep_rows(sorted(order[np.random.default_rng(0).integers(edges[:-1], edges[1:])].tolist()))
        return subset

    def slice_rows(self, row_slice: slice) -> Self:
        subset = copy.copy(self)
        subset.keep_rows(list(range(len(self))[row_slice]))
        return subset

    def get_texts(self) -> list[str]:
        return self._read_column("text")

    def get_labels(self) -> list[str]:
        return [self._resolve_label(label) for label in self._read_column("label")]

    def iter_chunks(self, max_row_count: int = 256, max_pixel_count: int = MAX_PIXELS) -> Iterator[list[Sample]]:
        """Yield the samples in order. To bound memory, a chunk ends once it exceeds `max_pixel_count`."""
        return iter_bounded_batches(self, max_row_count, max_pixel_count, _count_sample_pixels)

    def _read_column(self, role: str) -> list[Any]:
        return self._table[role][:] if role in self._table.column_names else []

    def _create_sample(self, row: dict[str, Any], row_index: int) -> Sample:
        row_name = f"row {row_index + 1}"
        for role, value in row.items():
            if value in (None, ""):
                raise InputError(f"{row_name} of the data set has no {role}")
        label = self._resolve_label(row["label"]) if "label" in row else ""
        image = decode_image(*_read_image_cell(row, "image", row_name)) if "image" in row else None
        mask = self._normalize_mask(decode_mask(*_read_image_cell(row, "mask", row_name))) if "mask" in row else None
        if image and mask and image.size != mask.size:
            raise InputError(f"{row_name} has an image of {image.size} pixels, but a mask of {mask.size}")
        return Sample(
            text=str(row.get("text", "")),
            image=image,
            label=label,
            id=f"{label.replace('/', ' ') or 'all'}/{row_index}.png",
            mask=mask,
            boxes=_parse_boxes(row["boxes"], image.size, row_name) if image and "boxes" in row else None,
        )

    def _resolve_label(self, label: int | str) -> str:
        if self.class_names is None:
            name = str(label).strip()
        elif label in range(len(self.class_names)):
            name = self.class_names[int(label)]
        else:
            raise InputError(f"this split has the label {label}, which is not a class index: are its labels withheld?")
        return self._label_map.get(name.casefold(), name)


def find_available_roles(spec: DatasetSpec) -> set[str]:
    """Return the fields of `Sample` that the data set has columns for."""
    column_names = spec.get_column_names()
    header = open_data_source(spec.source, spec.split, column_names).table.column_names
    return {role for role, names in column_names.items() if find_column(names, header) is not None}


def _count_sample_pixels(sample: Sample) -> int:
    return sample.image.width * sample.image.height if sample.image else 0


def _select_role_columns(table: datasets.Dataset, roles: tuple[str, ...], spec: DatasetSpec) -> datasets.Dataset:
    """Return one column per role, named after the role. Images stay encoded."""
    role_by_column = {_find_role_column(role, table.column_names, spec): role for role in roles}
    if len(role_by_column) < len(roles):
        raise InputError(f"one column of {spec.source!r} cannot be both {' and '.join(roles)}", parameter="columns")
    table = table.select_columns(list(role_by_column))
    table = table.rename_columns({column: role for column, role in role_by_column.items() if column != role})
    for role in {"image", "mask"} & set(roles):
        try:
            table = table.cast_column(role, datasets.Image(decode=False))
        except (TypeError, NotImplementedError) as error:
            raise InputError(f"the {role} column of {spec.source!r} does not contain images") from error
    text_type = getattr(table.features.get("text"), "dtype", "nested values")
    if "text" in roles and "string" not in text_type:
        raise InputError(f"the text column of {spec.source!r} contains {text_type}, not text")
    return table


def _find_role_column(role: str, header: list[str], spec: DatasetSpec) -> str:
    names = spec.get_column_names()[role]
    index = find_column(names, header)
    if index is None:
        raise InputError(
            f"{spec.source!r} has no {role} column: expected {' or '.join(names)}; found {', '.join(header)}. "
            f"Specify the column as {role}=NAME",
            code="missing_column",
            parameter="columns",
        )
    return header[index]


def _read_image_cell(row: dict[str, Any], role: str, row_name: str) -> tuple[bytes, str]:
    """Return the encoded image, and its name for error messages."""
    cell = row[role]
    if cell["bytes"]:
        return cell["bytes"], f"the {role} in {row_name}"
    return read_file(Path(cell["path"])), cell["path"]


def _parse_boxes(cell: Any, image_size: tuple[int, int], row_name: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        boxes = np.array(cell, float).reshape(len(cell), 4).clip(0, (*image_size, *image_size))
        if (boxes[:, 2:] - boxes[:, :2] > 1).all():
            return boxes
    raise InputError(
        f"the boxes in {row_name} are not a list of (x0, y0, x1, y1) in pixels, "
        "inside the image, with x0 < x1 and y0 < y1"
    )
