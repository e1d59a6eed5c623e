"""Complex samples in .npy and SigMF files, read and written in chunks so that memory use is constant."""

import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from semlink.errors import InputError
from semlink.io.files import atomic_write_path
from semlink.io.output_guard import OutputGuard
from semlink.io.sigmf_types import SigmfFields, SigmfMetadata

CHUNK_SAMPLE_COUNT = 2**18
_ARCHIVE_FORMATS = {".sigmf": "tar", ".sigmf.gz": "gztar", ".sigmf.xz": "xztar", ".sigmf.zip": "zip"}
_PAIR_SUFFIXES = (".sigmf-meta", ".sigmf-data")
_MAX_TRAILER_BYTES = 4096


@dataclass(frozen=True)
class Recording:
    """A file's samples as one sequence, which `read_samples(start, count)` slices.

    `paths` starts with the metadata file. `gaps` maps an index to the number of samples lost before it.
    """

    shape: tuple[int, ...]
    read_samples: Callable[[int, int], np.ndarray]
    paths: list[Path]
    metadata: SigmfMetadata = field(default_factory=lambda: SigmfMetadata({"global": {}}))
    gaps: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def iter_chunks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = len(self) if stop is None else stop
        for index in range(start, stop, CHUNK_SAMPLE_COUNT):
            yield self.read_samples(index, min(CHUNK_SAMPLE_COUNT, stop - index))


def open_recording(path: Path, dtype: type = np.complex64) -> Recording:
    """Open a .npy file or a SigMF recording. An array with several axes is read row by row."""
    recording, is_complex = _open_npy(path) if is_npy(path) else _open_sigmf(path)
    if not len(recording):
        raise InputError(f"the signal in {path} is empty")
    if is_complex != (dtype is np.complex64):
        raise InputError(
            f"{path} holds {'complex' if is_complex else 'real'} samples: a signal is I + jQ, and its SNRs are real"
        )

    def read_samples(start: int, count: int) -> np.ndarray:
        with np.errstate(over="ignore"):  # An overflow becomes infinite, which the channel rejects.
            return np.array(recording.read_samples(start, count), dtype).reshape(-1)

    return replace(recording, read_samples=read_samples)


def read_global_fields(path: Path) -> SigmfFields:
    """Return SigMF's global object, or the JSON object after a .npy file's array. It needs no dataset."""
    if not is_npy(path):
        from semlink.io.sigmf_reader import SigmfReader  # Imports sigmf, which a .npy file does not need.

        return dict(SigmfReader(path).metadata["global"])
    array = read_array(path)
    with path.open("rb") as file, suppress(ValueError):
        file.seek(array.offset + array.nbytes)
        fields = json.loads(file.read(_MAX_TRAILER_BYTES))
        if isinstance(fields, dict):
            return fields
    return {}


@contextmanager
def open_recording_writer(
    path: Path, shape: tuple[int, ...], dtype: type, get_metadata: Callable[[], SigmfMetadata] | None
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends samples. The file appears only once all are written.

    `get_metadata` is called after the last sample. A .npy file stores its global object after the array, where
    `np.load` does not read.
    """
    little_endian = np.dtype(dtype).newbyteorder("<")
    with ExitStack() as stack:
        temporary_paths = [
            stack.enter_context(atomic_write_path(output_path)) for output_path in get_output_paths(path)
        ]
        stem, suffix = split_suffix(temporary_paths[0])
        archive_format = _ARCHIVE_FORMATS.get(suffix.lower())
        data_path = temporary_paths[-1]
        if archive_format:
            data_path = temporary_paths[0].with_name("members") / stem / f"{stem}.sigmf-data"
        data_path.parent.mkdir(parents=True, exist_ok=True)
        with data_path.open("wb") as file:
            if is_npy(path):
                npy.write_array_header_1_0(file, {"descr": little_endian.str, "fortran_order": False, "shape": shape})
            yield lambda samples: file.write(np.ascontiguousarray(samples, little_endian).data)
            metadata: SigmfMetadata = get_metadata() if get_metadata else {"global": {}}
            if is_npy(path):
                if metadata["global"]:
                    file.write(json.dumps(metadata["global"]).encode())
                return
        layout = {
            "core:datatype": "cf32_le" if dtype is np.complex64 else "rf32_le",
            "core:num_channels": math.prod(shape[1:]),
        }
        metadata = metadata | {"global": metadata["global"] | layout}
        metadata_path = data_path.with_suffix(".sigmf-meta") if archive_format else temporary_paths[0]
        _write_metadata(metadata_path, data_path, metadata)
        if archive_format:
            root = data_path.parent.parent
            Path(shutil.make_archive(str(root), archive_format, root, stem)).replace(temporary_paths[0])


def check_recording_path(path: Path, guard: OutputGuard) -> None:
    """Check the files of the recording that the user named as `path`. Either file of a complete pair names both."""
    output_paths = get_output_paths(path)
    is_complete = path in output_paths and all(map(os.path.exists, output_paths))
    for output_path in output_paths:
        if is_complete or output_path == path:
            guard.check_named(output_path)
        else:
            guard.check_derived(output_path, lambda _: _is_semlink_recording(output_paths[0]))


def get_output_paths(path: Path) -> list[Path]:
    """Return the files that writing the recording `path` creates, starting with the metadata file."""
    path = resolve_recording_path(path)
    return [path.with_suffix(suffix) for suffix in _PAIR_SUFFIXES] if path.suffix in _PAIR_SUFFIXES else [path]


def read_array(path: Path) -> np.memmap:
    """Return the numbers in a .npy file, memory-mapped."""
    try:
        array = npy.open_memmap(path, "r")
    except (OSError, ValueError, EOFError, TokenError) as error:
        raise InputError(f"cannot read {path} as .npy: {error}") from error
    if array.dtype.kind not in "cfiu":
        raise InputError(f"{path} holds {array.dtype}, not numbers")
    return array


def resolve_recording_path(path: Path) -> Path:
    """Return `path` with its suffix. A path with no .npy or SigMF suffix is the stem of a SigMF pair."""
    return path if is_npy(path) or is_sigmf(path) else path.with_name(f"{path.name}.sigmf-meta")


def split_suffix(path: Path) -> tuple[str, str]:
    """Return a file's stem and suffix. A compressed archive's suffix has two parts."""
    suffix = "".join(path.suffixes[-2:])
    suffix = suffix if suffix.lower() in _ARCHIVE_FORMATS else path.suffix
    return path.name.removesuffix(suffix), suffix


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def is_sigmf(path: Path) -> bool:
    return path.suffix in _PAIR_SUFFIXES or split_suffix(path)[1].lower() in _ARCHIVE_FORMATS


def _is_semlink_recording(path: Path) -> bool:
    return not read_global_fields(path).keys().isdisjoint({"semlink:frame", "semlink:snr"})


def _write_metadata(path: Path, data_path: Path, metadata: SigmfMetadata) -> None:
    from sigmf import SigMFFile

    recording = SigMFFile({"captures": [{"core:sample_start": 0}], "annotations": [], **metadata})
    with warnings.catch_warnings(action="ignore"):  # It counts annotations' samples without core:offset.
        recording.set_data_file(data_path)
    recording.tofile(path, skip_validate=True)  # `normalize_metadata` has validated what came from a file.


def _open_npy(path: Path) -> tuple[Recording, bool]:
    array = read_array(path)

    def read_samples(start: int, count: int) -> np.ndarray:
        remapped = read_array(path)  # A new mapping releases the pages that were already read.
        return (remapped.reshape(-1) if remapped.flags.c_contiguous else remapped.flat)[start : start + count]

    return Recording(array.shape, read_samples, [path]), array.dtype.kind == "c"


def _open_sigmf(path: Path) -> tuple[Recording, bool]:
    from semlink.io.sigmf_metadata import find_gaps, remove_storage_fields
    from semlink.io.sigmf_reader import SigmfReader

    reader = SigmfReader(path)
    sample_count = reader.open_samples()
    metadata = remove_storage_fields(reader.metadata)
    gaps = {index: length for index, length in find_gaps(metadata).items() if 0 < index < sample_count}
    recording = Recording((sample_count,), reader.read_samples, reader.paths, metadata=metadata, gaps=gaps)
    return recording, metadata["global"]["core:datatype"].startswith("c")
