"""Opens SigMF recordings. This module locates the sample bytes, and sigmf's reader converts them.

sigmf's own file access ignores `core:header_bytes` in several layouts, pairs an archive's first dataset with its last
metadata file, and loads a compressed dataset whole.
"""

import hashlib
import io
import json
import logging
import lzma
import posixpath
import tarfile
import warnings
import weakref
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from sigmf import SigMFFile
from sigmf.error import SigMFError
from sigmf.keys import SIGMF_ARCHIVE_EXTS
from sigmf.sigmffile import dtype_info, fromfile, get_dataset_filename_from_metadata, get_sigmf_filenames

from semlink.errors import InputError
from semlink.io.sigmf_metadata import get_capture_starts, normalize_metadata
from semlink.io.sigmf_types import SigmfMetadata

_READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, SigMFError)
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_BLOCK_BYTES = 2**20


class _Dataset(NamedTuple):
    stream: IO[bytes]
    byte_count: int


class SigmfReader:
    """One recording with one channel. `paths` lists its files, starting with the metadata file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)
        with _report_errors(path):
            self.paths = [find_metadata_file(path)]
            self.metadata, self._open_dataset = self._read_metadata(self.paths[0])

    def open_samples(self) -> int:
        """Check the dataset against the metadata, and return its sample count."""
        fields = self.metadata["global"]
        with _report_errors(self._path):
            channel_count = fields.get("core:num_channels", 1)
            if channel_count != 1:
                raise ValueError(
                    f"it has {channel_count} channels (core:num_channels), and the signal must be one stream"
                )
            self._stream, byte_count = self._open_dataset()
            if "core:sha512" in fields and _hash_stream(self._stream) != fields["core:sha512"].lower():
                raise ValueError("the dataset's hash does not match core:sha512")
            self._sample_bytes = dtype_info(fields["core:datatype"])["sample_size"]
            return self._locate_segments(byte_count - fields.get("core:trailing_bytes", 0))

    def read_samples(self, start: int, count: int) -> np.ndarray:
        """Return `count` samples from the index `start`. Integers are scaled to [-1, 1)."""
        buffer = io.BytesIO()
        stop = start + count
        with _report_errors(self._path):
            while start < stop:
                segment = bisect_right(self._segment_starts, start) - 1
                segment_stop = min(stop, self._segment_starts[segment + 1])
                self._stream.seek(self._skipped_bytes[segment] + start * self._sample_bytes)
                buffer.write(self._stream.read((segment_stop - start) * self._sample_bytes))
                start = segment_stop
            converter = SigMFFile(global_info={"core:datatype": self.metadata["global"]["core:datatype"]})
            converter.set_data_file(data_buffer=buffer, skip_checksum=True)
            with np.errstate(over="ignore"):
                return np.asarray(converter.read_samples(0, count))

    def _locate_segments(self, byte_count: int) -> int:
        """A segment is a run of samples between two headers. `byte_count` excludes the trailing bytes."""
        captures = self.metadata["captures"]
        self._segment_starts = [0]
        self._skipped_bytes = [captures[0].get("core:header_bytes", 0)]
        for start, capture in zip(get_capture_starts(self.metadata)[1:], captures[1:], strict=True):
            if header_bytes := capture.get("core:header_bytes"):
                self._segment_starts.append(start)
                self._skipped_bytes.append(self._skipped_bytes[-1] + header_bytes)
        sample_count, remainder = divmod(byte_count - self._skipped_bytes[-1], self._sample_bytes)
        if sample_count < self._segment_starts[-1]:
            raise ValueError("the dataset is shorter than core:header_bytes and core:trailing_bytes require")
        if remainder and self.metadata["global"].get("core:trailing_bytes"):
            raise ValueError(f"the dataset does not contain an integer number of {self._sample_bytes}-byte samples")
        if remainder:  # An interrupted capture.
            logging.getLogger(__name__).warning(f"ignoring a partial sample of {remainder} bytes at the dataset's end")
        self._segment_starts.append(sample_count)
        return int(sample_count)

    def _read_metadata(self, path: Path) -> tuple[SigmfMetadata, Callable[[], _Dataset]]:
        if path.name.lower().endswith(tuple(SIGMF_ARCHIVE_EXTS)):
            return self._read_archive(path)
        if path.suffix == ".sigmf-meta":
            metadata = normalize_metadata(json.loads(path.read_bytes()), path)
            return metadata, lambda: self._open_file(get_dataset_filename_from_metadata(path, metadata), metadata)
        converted = fromfile(path)  # WAV, BLUE and Signal Hound files become non-conforming datasets.
        metadata = normalize_metadata(dict(converted.ordered_metadata()), path)
        return metadata, lambda: self._open_file(converted.data_file, metadata)

    def _open_file(self, path: Path | None, metadata: SigmfMetadata) -> _Dataset:
        if path is None:
            raise _create_missing_dataset_error(metadata)
        self.paths.append(path)
        return _Dataset(self._resources.enter_context(path.open("rb")), path.stat().st_size)

    def _read_archive(self, path: Path) -> tuple[SigmfMetadata, Callable[[], _Dataset]]:
        members = self._list_zip(path) if path.suffix.lower() == ".zip" else self._list_tar(path)
        # macOS stores each file's attributes as a further member, ._NAME.
        members = {name: member for name, member in members.items() if not posixpath.basename(name).startswith("._")}
        names = [name for name in members if name.endswith(".sigmf-meta")]
        if not names:
            raise ValueError("the archive has no .sigmf-meta file")
        if len(names) > 1:
            raise ValueError(f"the archive has {len(names)} recordings, such as {names[0]!r}: extract it and name one")
        metadata = normalize_metadata(json.loads(members[names[0]]().stream.read()), path)

        def open_dataset() -> _Dataset:
            dataset_name = metadata["global"].get("core:dataset")
            if dataset_name:
                expected_name = posixpath.join(posixpath.dirname(names[0]), dataset_name)
            else:
                expected_name = names[0].removesuffix("meta") + "data"
            # An archive whose members were renamed is still unambiguous if it has one dataset.
            suffixes = (".sigmf-data", dataset_name or ".sigmf-data")
            candidates = (
                [expected_name] if expected_name in members else [name for name in members if name.endswith(suffixes)]
            )
            if len(candidates) != 1:
                raise _create_missing_dataset_error(metadata)
            return members[candidates[0]]()

        return metadata, open_dataset

    def _list_zip(self, path: Path) -> dict[str, Callable[[], _Dataset]]:
        archive = self._resources.enter_context(zipfile.ZipFile(path))
        if corrupt_name := archive.testzip():
            raise ValueError(f"the member {corrupt_name!r} fails its CRC")

        def create_opener(member: zipfile.ZipInfo) -> Callable[[], _Dataset]:
            return lambda: _Dataset(self._resources.enter_context(archive.open(member)), member.file_size)

        return {member.filename: create_opener(member) for member in archive.infolist()}

    def _list_tar(self, path: Path) -> dict[str, Callable[[], _Dataset]]:
        archive = self._resources.enter_context(tarfile.TarFile.open(path))
        members = [member for member in archive if member.isfile()]
        while archive.fileobj.read(_BLOCK_BYTES):  # A decompressor verifies its checksum only at the end.
            pass

        def open_member(member: tarfile.TarInfo) -> _Dataset:
            stream = archive.extractfile(member)
            assert stream is not None
            return _Dataset(stream, member.size)

        return {member.name: partial(open_member, member) for member in members}


def find_metadata_file(path: Path) -> Path:
    """Return the file that holds the metadata of the recording that `path` names, in sigmf's order of precedence."""
    if path.name.lower().endswith(tuple(SIGMF_ARCHIVE_EXTS)) and path.is_file():
        return path
    names: dict[str, Path] = get_sigmf_filenames(path)
    if path.suffix != ".sigmf-collection":
        for candidate in (names["meta_fn"], names["archive_fn"]):
            if candidate.is_file():
                return candidate
    if names["collection_fn"].is_file():
        raise ValueError("it is a collection: name one of its recordings")
    if path.suffix == ".sigmf-data" or not path.is_file():
        raise ValueError(f"there is no file {names['meta_fn'] if path.is_file() or not path.suffix else path}")
    return path


def _create_missing_dataset_error(metadata: SigmfMetadata) -> ValueError:
    if metadata["global"].get("core:metadata_only"):
        return ValueError("it has no samples (core:metadata_only)")
    return ValueError(f"its {metadata['global'].get('core:dataset', '.sigmf-data')} file is missing")


def _hash_stream(stream: IO[bytes]) -> str:
    digest = hashlib.sha512()
    while block := stream.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


@contextmanager
def _report_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (*_READ_ERRORS, *_ARCHIVE_ERRORS) as error:
        raise InputError(f"cannot read {path} as SigMF: {error}") from error
