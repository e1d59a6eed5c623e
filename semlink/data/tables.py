"""Reads table files, and finds their columns by role."""

import glob
import hashlib
import io
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from semlink.data.splits import concatenate_tables
from semlink.errors import InputError
from semlink.io.csv_reader import CsvTable, find_tables, normalize_column_name, read_text

type ColumnNames = dict[str, tuple[str, ...]]  # The accepted column names for each role.

DEFAULT_COLUMN_NAMES: ColumnNames = {
    "text": ("text", "sentence", "question"),
    "image": ("image", "img"),
    "label": ("label", "fine_label", "multiple_choice_answer"),
    "mask": ("mask", "annotation"),
    "boxes": ("boxes",),
}
# A directory's data set is the files of the first group that it has.
TABLE_SUFFIXES = ((".parquet",), (".arrow",), (".jsonl", ".ndjson"), (".csv", ".tsv"), (".json",), (".txt",))
LOADING_ERRORS = (OSError, ValueError, datasets.exceptions.DatasetsError)


def find_column(names: tuple[str, ...], header: list[str]) -> int | None:
    """Return the index in `header` of the first of `names` that it has, comparing normalized names."""
    normalized_header = [normalize_column_name(name) for name in header]
    for name in map(normalize_column_name, names):
        if name in normalized_header:
            return normalized_header.index(name)
    return None


def load_with_cache[Loaded](sources: list[str], load: Callable[..., Loaded]) -> Loaded:
    """Call `load(cache_dir=...)` with a cache directory for `sources` alone, and rebuild that once if loading fails."""
    cache_directory = Path(
        datasets.config.HF_DATASETS_CACHE, "semlink", hashlib.sha256(ascii(sources).encode()).hexdigest()[:16]
    )
    try:
        return load(cache_dir=str(cache_directory))
    except LOADING_ERRORS:
        shutil.rmtree(cache_directory, ignore_errors=True)
        return load(cache_dir=str(cache_directory))


def read_tables(paths: list[Path], names: ColumnNames) -> datasets.Dataset:
    """Concatenate files of one format. `datasets.load_dataset` is avoided, since it reports each use to a server."""
    suffix = paths[0].suffix.lower()
    patterns = [glob.escape(str(path.absolute())) for path in paths]
    try:
        if suffix == ".parquet":
            return load_with_cache(patterns, partial(datasets.Dataset.from_parquet, patterns))
        if suffix in (".jsonl", ".ndjson"):
            return _read_json_lines(paths, names)
        if suffix == ".json":
            return load_with_cache(patterns, partial(datasets.Dataset.from_json, patterns))
        if suffix == ".arrow":
            return concatenate_tables([datasets.Dataset.from_file(str(path)) for path in paths])
    except (*LOADING_ERRORS, TypeError, StopIteration) as error:
        raise InputError(f"cannot read {', '.join(map(str, paths[:3]))}: {error.__cause__ or error}") from error
    read_table = read_lines if suffix == ".txt" and names == DEFAULT_COLUMN_NAMES else read_csv
    return concatenate_tables([read_table(path, names) for path in paths])


def read_lines(path: Path, names: ColumnNames) -> datasets.Dataset:
    """A line is a message, unless the file is a table whose header names text and labels, or has tabs."""
    first_cells = _read_first_line(path).split("\t")
    has_tsv_header = len(first_cells) > 1 and "text" in _find_role_columns(names, first_cells)
    table = _find_table(path, names, role_count=2)
    if has_tsv_header or (table and not table.may_follow_data):
        return read_csv(path, names)
    lines = (line.strip() for line in io.StringIO(read_text(path), newline=None))
    return datasets.Dataset.from_dict({"text": [line for line in lines if line]})


def read_csv(path: Path, names: ColumnNames) -> datasets.Dataset:
    """Read a table with a text column. A header that names both text and labels is preferred."""
    if not read_text(path).strip():
        raise InputError(f"{path} is empty")
    table = _find_table(path, names, role_count=2) or _find_table(path, names, role_count=1)
    other_header = _find_other_header(path, names, table)
    if table is None or other_header:
        actual = ", ".join(other_header) if other_header else repr(_read_first_line(path)[:80].strip())
        raise InputError(
            f"{path} has no header that names a text column: expected {' or '.join(names['text'])}; found {actual}. "
            "Specify the column as text=NAME",
            code="missing_column",
            parameter="columns",
        )
    if table.may_follow_data and _count_filled_cells(table.header) == 1:
        raise InputError(
            f"{path} has several lines above {table.header[0]!r}, which may be its header or a row: "
            "specify the header as text=NAME, or put an empty line between the title and the header",
            code="invalid_csv",
            parameter="columns",
        )
    role_columns = _find_role_columns(names, table.header)
    for index in role_columns.values():
        if table.header.count(table.header[index]) > 1:
            raise InputError(f"{path} has two columns named {table.header[index]}: rename one", code="invalid_csv")
    return convert_table(path, table, role_columns)


def convert_table(path: Path, table: CsvTable, required_columns: dict[str, int]) -> datasets.Dataset:
    """Return the named columns. `required_columns` maps roles to the columns whose cells must not be empty."""
    columns: dict[str, list[str]] = {name: [] for name in table.header if name}
    for line_number, cells in table.iter_cells(path, [table.header.index(name) for name in columns]):
        row = dict(zip(columns, cells, strict=True))
        for role, index in required_columns.items():
            if not row[table.header[index]]:
                raise InputError(f"line {line_number} of {path} has no {role}")
        for name, cell in row.items():
            columns[name].append(cell)
    return datasets.Dataset.from_dict(columns)


def _read_json_lines(paths: list[Path], names: ColumnNames) -> datasets.Dataset:
    """Arrow's JSON reader would convert values, such as a label that looks like a date."""
    rows = []
    for path in paths:
        for line_number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
            if not line.strip():
                continue
            try:
                rows.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {line_number} of {path.name} is not JSON: {error.msg}") from None
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError("expected one JSON object on each line")
    return convert_rows(rows, names)


def convert_rows(rows: list[dict[str, Any]], names: ColumnNames) -> datasets.Dataset:
    """Return `rows` as a table. A column with no role, or with scalars of several types, becomes text."""
    role_names = {normalize_column_name(name) for accepted_names in names.values() for name in accepted_names}
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        value_types = {type(value) for value in values if value is not None}
        has_role = normalize_column_name(name) in role_names
        if not has_role or (len(value_types) > 1 and value_types <= {str, int, float, bool}):
            values = [None if value is None else str(value) for value in values]
        columns[name] = values
    return datasets.Dataset.from_dict(columns)


def _find_table(path: Path, names: ColumnNames, role_count: int) -> CsvTable | None:
    """Return the first table whose header names `role_count` of the roles text and label, including text."""

    def is_header(header: list[str]) -> bool:
        role_columns = _find_role_columns(names, header)
        return "text" in role_columns and len(role_columns) == role_count

    return next(find_tables(path, is_header), None)


def _find_other_header(path: Path, names: ColumnNames, table: CsvTable | None) -> list[str] | None:
    """Return the file's actual header if `table` is None or its header is a data row.

    A row with a cell such as "question" is data if an earlier row has at least as many cells.
    """
    min_cell_count = 2
    if table is not None:
        min_cell_count = _count_filled_cells(table.header)
        if min_cell_count == 1 or len(_find_role_columns(names, table.header)) > 1:
            return None
    first_table = next(find_tables(path, lambda header: _count_filled_cells(header) >= min_cell_count), None)
    if first_table is None or (table is not None and first_table.header == table.header):
        return None
    return first_table.header


def _read_first_line(path: Path) -> str:
    return io.StringIO(read_text(path).strip(), newline=None).readline().removesuffix("\n")


def _count_filled_cells(header: list[str]) -> int:
    return sum(map(bool, header))


def _find_role_columns(names: ColumnNames, header: list[str]) -> dict[str, int]:
    return {role: index for role in ("text", "label") if (index := find_column(names[role], header)) is not None}
