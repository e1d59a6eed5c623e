"""The sidecar file with each symbol's linear SNR: `out.npy` has `out.snr.npy`."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from semlink.errors import InputError
from semlink.outputs import OutputGuard
from semlink.radio.recordings import get_output_paths, is_npy, read_array, read_global_fields, split_suffix

LINEAR_SNR = {"semlink:quantity": "linear_snr"}


def get_snr_path(path: Path) -> Path:
    """Return the sidecar's path for the recording at `path`, which has its full suffix."""
    stem, suffix = split_suffix(path)
    return path.with_name(f"{stem}.snr{suffix}")


def is_snr_file(path: Path) -> bool:
    """Return whether metadata shows that `semlink channel` wrote `path`: its own, or else its recording's."""
    with suppress(InputError):
        fields = read_global_fields(path)
        if LINEAR_SNR.items() <= fields.items():
            return True
        if fields.get("core:datatype") == "rf32_le" and (recording_path := _find_recording_path(path)):
            return read_global_fields(recording_path).get("semlink:snr") == "file"
    return False


def may_be_untagged_snr_file(path: Path) -> bool:
    """Return whether a .npy file has no metadata, but the name, type and shape of a recording's sidecar."""
    with suppress(InputError):
        if is_npy(path) and not is_snr_file(path) and (recording_path := _find_recording_path(path)):
            snr = read_array(path)
            symbols = read_array(recording_path)
            if snr.dtype == np.float32 and symbols.dtype == np.complex64 and snr.shape == symbols.shape:
                return bool(snr.size and snr.min() >= 0)
    return False


def check_snr_path(path: Path, guard: OutputGuard, *, is_written: bool, sample_count: int) -> None:
    """Check that a run may write the sidecar `path` or, if it writes none, that none can be mistaken for its own."""
    if may_be_untagged_snr_file(path):
        guard.check_named(path)
    elif is_written or is_snr_file(path):
        for output_path in get_output_paths(path):
            guard.check_derived(output_path, lambda _: is_snr_file(path))
    elif is_npy(path) and _count_values(path) == sample_count:
        guard.check_derived(path)


def back_up_untagged_snr_file(path: Path) -> None:
    """Rename a file that is probably an earlier run's sidecar, but could be the user's."""
    if may_be_untagged_snr_file(path):
        candidates = (path.with_name(f"{path.name}.{index}.bak") for index in count(1))
        backup_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        logging.getLogger(__name__).warning(f"renamed {path} to {backup_path}: it may not be an output of semlink")


def _find_recording_path(snr_path: Path) -> Path | None:
    stem, suffix = split_suffix(snr_path)
    return snr_path.with_name(stem.removesuffix(".snr") + suffix) if stem.endswith(".snr") else None


def _count_values(path: Path) -> int:
    with suppress(InputError):
        return read_array(path).size
    return 0
