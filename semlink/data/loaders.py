"""Opens a data set: a table file, a directory of tables or images, or a hub id. Only a hub id uses the network."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

from semlink.data.splits import UNSPLIT, choose_default_split, find_split_directories, group_tables, select_split
from semlink.data.tables import (
    LOADING_ERRORS,
    TABLE_SUFFIXES,
    ColumnNames,
    convert_rows,
    convert_table,
    load_with_cache,
    read_tables,
)
from semlink.errors import InputError
from semlink.io.csv_reader import find_tables, normalize_column_name
from semlink.io.directories import DirectoryListing
from semlink.io.files import read_file
from semlink.io.images import is_image_file, select_images

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_DOCUMENTATION_STEMS = ("readme", "license")
_PATH_COLUMN = "filename"  # file_name, or a suffix as in mask_file_name, after `normalize_column_name`.

type Splits = tuple[Collection[str], Callable[[str], datasets.Dataset]]  # The names, and a function that loads one.


@dataclass(frozen=True)
class OpenedTable:
    """`split` is None if the source has no splits. `warnings` names the files that were not used."""

    table: datasets.Dataset
    split: str | None
    warnings: list[str]


def open_data_source(
    source: str, split: str | None, names: ColumnNames, roles: Collection[str] = ("image",)
) -> OpenedTable:
    """Return the rows of `split`, by default the held-out one. `roles` are the columns that the caller needs."""
    path = Path(source).expanduser() if source.startswith("~/") else Path(source)
    if source and path.is_dir():
        listing = DirectoryListing(path)
        splits, load_split = _open_directory(listing, names, roles)
        warnings = listing.describe_skipped()
        if split is None:
            split = choose_default_split(splits)
            if len(splits) > 1:
                warnings.append(f"reading the split {split!r} of {source}, which has {', '.join(splits)}")
        return OpenedTable(select_split(split, splits, load_split), split, warnings)
    if source and path.exists():
        return OpenedTable(select_split(split or UNSPLIT, [UNSPLIT], lambda _: read_tables([path], names)), split, [])
    if not _is_hub_id(source):
        raise InputError(f"cannot open the data set {source!r}: there is no such file or directory")
    try:
        table = datasets.load_dataset(source, split=split)
    except (*LOADING_ERRORS, RuntimeError) as error:
        raise InputError(f"cannot open the data set {source!r}: {error}") from error
    if isinstance(table, datasets.DatasetDict):
        split = choose_default_split(table)
        table = select_split(split, table, table.__getitem__)
    return OpenedTable(table, split, [])


def _is_hub_id(source: str) -> bool:
    """A mistyped path must not be sent to the hub, and a builder's name would load the working directory."""
    if source.startswith("hf://"):
        return True
    owner, separator, name = source.partition("/")
    return not (
        source in _PACKAGED_DATASETS_MODULES
        or source.startswith((".", "~"))
        or "/" in name
        or "\\" in source
        or not owner
        or (separator and (not name or Path(owner).is_dir()))
        or any(source.lower().endswith(suffixes) for suffixes in TABLE_SUFFIXES)
    )


def _open_directory(listing: DirectoryListing, names: ColumnNames, roles: Collection[str]) -> Splits:
    files = listing.files
    card = files.get("README.md")
    if card and (text := read_file(card)).startswith(b"---") and b"data_files:" in text:
        if re.search(rb"^configs:.*(\n[ -].*)*://", text, re.MULTILINE):
            raise InputError(f"{card} declares remote data_files, and a local data set must not use the network")
        return _open_with_builder(listing)
    metadata_names = [
        name
        for name, path in files.items()
        if path.name.lower() in _METADATA_NAMES and re.search(rb"file[ _-]?name", read_file(path), re.IGNORECASE)
    ]
    if metadata_names:
        return _open_described_images(listing, metadata_names, names)
    candidates = [name for name, path in files.items() if path.stem.lower() not in _DOCUMENTATION_STEMS]
    groups = ([name for name in candidates if name.lower().endswith(suffixes)] for suffixes in TABLE_SUFFIXES)
    table_names = next(filter(None, groups), list[str]())
    can_embed_images = any(name.lower().endswith((".parquet", ".arrow")) for name in table_names)
    if table_names and (can_embed_images or "image" not in roles):
        return _open_tables(listing, table_names, names)
    if any(map(is_image_file, files.values())):
        return _open_images(listing, needs_labels="label" in roles)
    return _open_tables(listing, table_names, names) if table_names else _open_with_builder(listing)


def _open_tables(listing: DirectoryListing, table_names: list[str], names: ColumnNames) -> Splits:
    suffix = PurePosixPath(table_names[0]).suffix
    listing.skip_files(sorted(listing.files.keys() - table_names), f"the data set is the {suffix} files")
    groups = group_tables(table_names)
    splits = {split: group for split, group in groups.items() if split} or {UNSPLIT: groups.pop(None)}
    listing.skip_files(groups.get(None, []), "the path names no split, as the other tables' paths do")
    return splits, lambda split: read_tables([listing.files[name] for name in splits[split]], names)


def _open_images(listing: DirectoryListing, needs_labels: bool) -> Splits:
    """An image's label is the first directory in its path within the split, below any sole enclosing directory."""
    select_images(listing)
    prefixes = _find_split_prefixes(listing, list(listing.files))

    def load_split(split: str) -> datasets.Dataset:
        prefix = prefixes[split]
        images = {name.removeprefix(prefix): path for name, path in listing.files.items() if name.startswith(prefix)}
        top_names = {name.partition("/")[0] for name in images}
        if len(top_names) == 1 and all(name.count("/") > 1 for name in images):
            images = {name.removeprefix(f"{min(top_names)}/"): path for name, path in images.items()}
        columns = {"image": [str(path) for path in images.values()]}
        unlabeled = [path for name, path in images.items() if "/" not in name]
        if not unlabeled:
            columns["label"] = [name.partition("/")[0] for name in images]
        elif needs_labels:
            raise InputError(f"{unlabeled[0]} has no class: move it into a subdirectory named for its label")
        return datasets.Dataset.from_dict(columns)

    return prefixes, load_split


def _open_described_images(listing: DirectoryListing, metadata_names: list[str], names: ColumnNames) -> Splits:
    """Read the ImageFolder layout: each row of a metadata file has an image's `file_name`, relative to that file."""
    rows: list[tuple[str, dict[str, Any]]] = []
    used_names = set(metadata_names)
    path_columns = {normalize_column_name(name) + _PATH_COLUMN for name in ("", *names["image"], *names["mask"])}
    for metadata_name in metadata_names:
        for row in _read_metadata(listing.files[metadata_name], names):
            file_names = {
                column: _resolve_file_name(listing, metadata_name, row.pop(column))
                for column in list(row)
                if normalize_column_name(column) in path_columns
            }
            if not file_names:
                raise InputError(f"{listing.files[metadata_name]} has no file_name column", code="missing_column")
            for column, name in file_names.items():
                row[normalize_column_name(column).removesuffix(_PATH_COLUMN) or "image"] = str(listing.files[name])
            used_names.update(file_names.values())
            rows.append((next(iter(file_names.values())), row))
    listing.skip_files(sorted(listing.files.keys() - used_names), "no metadata file lists it")
    prefixes = _find_split_prefixes(listing, [name for name, _ in rows])

    def load_split(split: str) -> datasets.Dataset:
        return convert_rows([row for name, row in rows if name.startswith(prefixes[split])], names)

    return prefixes, load_split


def _read_metadata(path: Path, names: ColumnNames) -> datasets.Dataset:
    if path.suffix.lower() != ".csv":
        return read_tables([path], names)
    table = next(find_tables(path, lambda header: any(name.endswith(_PATH_COLUMN) for name in header)), None)
    if table is None:
        raise InputError(f"{path} has no file_name column", code="missing_column")
    return convert_table(path, table, {})


def _resolve_file_name(listing: DirectoryListing, metadata_name: str, file_name: object) -> str:
    name = posixpath.normpath(posixpath.join(posixpath.dirname(metadata_name), str(file_name).replace("\\", "/")))
    for form in ("NFC", "NFD"):  # macOS and most editors encode accents differently.
        if name not in listing.files:
            name = unicodedata.normalize(form, name)
    if name not in listing.files:
        raise InputError(
            f"{listing.files[metadata_name]} lists {file_name!r}, which is not a file in {listing.directory}"
        )
    return name


def _find_split_prefixes(listing: DirectoryListing, image_names: list[str]) -> dict[str, str]:
    """Return the path prefix of each split, and skip the images outside them."""
    prefixes = {split: f"{directory}/" for split, directory in find_split_directories(image_names).items()}
    prefixes = prefixes or {UNSPLIT: ""}
    outside = (name for name in dict.fromkeys(image_names) if not name.startswith(tuple(prefixes.values())))
    listing.skip_files(outside, "outside the split directories")
    return prefixes


def _open_with_builder(listing: DirectoryListing) -> Splits:
    """Leave archives, and the layout that a data set card declares, to `datasets`."""
    # A bare name could be a builder's, and with a last component NAME, a file NAME.py is rejected as a script.
    source = f"{listing.directory.resolve()}/."

    def load_splits(cache_dir: str) -> tuple[datasets.DatasetBuilder, datasets.DatasetDict]:
        builder = datasets.load_dataset_builder(source, cache_dir=cache_dir)
        builder.download_and_prepare()
        return builder, builder.as_dataset()

    try:
        builder, tables = load_with_cache([source], load_splits)
    except (*LOADING_ERRORS, RuntimeError) as error:
        message = f"cannot open the data set {listing.directory}: {error}"
        raise InputError("; ".join([message, *listing.describe_skipped()])) from error
    used_paths = {Path(path).resolve() for paths in builder.config.data_files.values() for path in paths}
    unused = (name for name, path in listing.files.items() if path.resolve() not in used_paths and name != "README.md")
    listing.skip_files(unused, "not a data file of the default configuration")
    splits = {name.lower(): table for name, table in tables.items()}
    return splits, splits.__getitem__
