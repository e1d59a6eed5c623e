"""File reads, and atomic writes: after a crash, a path has either its old or its new content."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from semlink.errors import InputError

_TERMINATION_SIGNALS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_temporary_directories = set[Path]()


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _handle_termination(), _create_temporary_directory(path.parent) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    with suppress(OSError):  # Makes the rename durable. Some file systems cannot sync a directory.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_bytes(data)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", code="unreadable_file") from error


@contextmanager
def _create_temporary_directory(parent: Path) -> Iterator[Path]:
    directory = parent / f".writing-{secrets.token_hex(8)}"
    _temporary_directories.add(directory)  # Before it exists, so that a signal cannot leave it behind.
    try:
        directory.mkdir(mode=0o700)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _temporary_directories.discard(directory)


@contextmanager
def _handle_termination() -> Iterator[None]:
    """Delete the temporary files on signals that would terminate the process without unwinding the stack."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number
        for signal_number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) == signal.SIG_DFL
    ]
    for signal_number in signal_numbers:
        signal.signal(signal_number, _delete_temporary_files_and_exit)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)


def _delete_temporary_files_and_exit(signal_number: int, _frame: object) -> None:
    for directory in list(_temporary_directories):
        shutil.rmtree(directory, ignore_errors=True)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # Reached as a container's PID 1, which ignores signals that have no handler.
