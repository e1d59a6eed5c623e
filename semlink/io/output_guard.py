"""Keeps a command from overwriting its inputs, or files that the user did not name as output."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from semlink.errors import InputError
from semlink.io.directories import DirectoryListing
from semlink.settings import read_settings

type Recognizer = Callable[[Path], bool]  # Returns whether a file's content shows that semlink wrote it.
type FileId = tuple[int, int]  # Device and inode, which symbolic and hard links to one file share.


class OutputGuard:
    """Checks output paths against `inputs`, which are files, directories or file descriptors."""

    def __init__(self, inputs: Iterable[Path | int] = ()) -> None:
        self._inputs = list(inputs)

    def with_inputs(self, inputs: Iterable[Path]) -> OutputGuard:
        return OutputGuard([*self._inputs, *inputs])

    def check_named(self, path: Path, recognize: Recognizer | None = None) -> None:
        """Check a path that the user named as output. It may replace any regular file but an input."""
        if not path.exists():
            return
        if not path.is_file():
            raise _create_conflict_error(f"the output {path} is not a regular file")
        file_id = _get_file_id(path)
        source = self._input_files.get(file_id)
        if source is None and not _is_previous_output(path, recognize):
            source = self._files_in_input_directories.get(file_id)
        if source is not None:
            raise _create_conflict_error(f"the output {path} would overwrite the input {source}")

    def check_derived(self, path: Path, recognize: Recognizer | None = None) -> None:
        """Check a path that semlink chose: a default, a sidecar, or a file in an output directory.

        It may replace only an earlier output, which `record_output` recorded or `recognize` accepts.
        """
        self.check_named(path, recognize)
        if os.path.lexists(path) and not _is_previous_output(path, recognize):
            raise InputError(
                f"{path} exists and is not a known output of semlink, so it is not overwritten: "
                "move it, or choose another output path",
                code="output_conflict",
            )

    @cached_property
    def _input_files(self) -> dict[FileId, str]:
        return {
            _get_file_id(source): "on stdin" if isinstance(source, int) else str(source)
            for source in self._inputs
            if os.path.isfile(source)  # noqa: PTH113 (it may be a file descriptor)
        }

    @cached_property
    def _files_in_input_directories(self) -> dict[FileId, str]:
        directories = [source for source in self._inputs if isinstance(source, Path) and source.is_dir()]
        paths = (path for directory in directories for path in DirectoryListing(directory).files.values())
        return {_get_file_id(path): str(path) for path in paths}


def record_output(path: Path) -> None:
    """Record the digest of a file whose content cannot show that semlink wrote it, so that a rerun may replace it."""
    with suppress(OSError, sqlite3.Error), _open_records() as records:  # Without a record, a rerun is rejected.
        records.execute("REPLACE INTO outputs VALUES (?, ?)", (_hash_path(path), _hash_content(path)))


@contextmanager
def guard_outputs(paths: Iterable[Path]) -> Iterator[None]:
    """Check derived paths before the block, and record those that it wrote."""
    paths = list(paths)
    for path in paths:
        OutputGuard().check_derived(path)
    try:
        yield
    finally:
        for path in filter(Path.exists, paths):
            record_output(path)


def _create_conflict_error(reason: str) -> InputError:
    return InputError(f"{reason}: choose another output path", code="output_conflict")


def _is_previous_output(path: Path, recognize: Recognizer | None) -> bool:
    with suppress(OSError, ValueError):
        if recognize is not None and recognize(path):
            return True
    with suppress(OSError, sqlite3.Error), _open_records() as records:
        record = records.execute("SELECT digest FROM outputs WHERE path = ?", (_hash_path(path),)).fetchone()
        return record is not None and record[0] == _hash_content(path)
    return False


@contextmanager
def _open_records() -> Iterator[sqlite3.Connection]:
    state_directory = read_settings().state
    state_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    with closing(sqlite3.connect(state_directory / "outputs-v1.sqlite", autocommit=True)) as records:
        records.execute("PRAGMA synchronous = OFF")
        records.execute("CREATE TABLE IF NOT EXISTS outputs (path BLOB PRIMARY KEY, digest BLOB)")
        yield records


def _get_file_id(source: Path | int) -> FileId:
    status = os.fstat(source) if isinstance(source, int) else source.stat()
    return status.st_dev, status.st_ino


def _hash_path(path: Path) -> bytes:
    return hashlib.sha256(os.fsencode(path.resolve())).digest()


def _hash_content(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
