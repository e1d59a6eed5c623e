"""Lists a user's directory, and reports every file in it that is not used."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from semlink.errors import InputError

_MAX_REPORTED_NAMES = 10
_SYSTEM_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", "__MACOSX")


class DirectoryListing:
    """The regular files under `directory`, by relative POSIX path, in sorted order. Symbolic links are followed."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory")
        self.directory = directory
        self.files: dict[str, Path] = {}
        self._skipped: defaultdict[str, list[str]] = defaultdict(list)
        self._scan_directory(directory, "", (directory.resolve(),))

    def skip_files(self, names: Iterable[str], reason: str) -> None:
        """Move `names` from `files` to the report."""
        for name in list(names):
            del self.files[name]
            self._skipped[reason].append(name)

    def describe_skipped(self) -> list[str]:
        """Return one line for each reason."""
        lines = []
        for reason, names in self._skipped.items():
            listed = ", ".join(map(repr, names[:_MAX_REPORTED_NAMES]))
            if len(names) > _MAX_REPORTED_NAMES:
                listed += f" and {len(names) - _MAX_REPORTED_NAMES:,} more"
            lines.append(f"skipped in {self.directory} ({reason}): {listed}")
        return lines

    def report_skipped(self) -> None:
        """Log warnings, which go to standard error unless the program configures logging."""
        for line in self.describe_skipped():
            logging.getLogger(__name__).warning(line)

    def _scan_directory(self, directory: Path, prefix: str, ancestors: tuple[Path, ...]) -> None:
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"cannot list the directory {directory}: {error.strerror}") from error
        if prefix and not entries:
            self._skipped["empty directory"].append(prefix)
        for entry in entries:
            if entry.name in _SYSTEM_FILES or entry.name.startswith("._"):
                continue
            name = prefix + entry.name
            path = directory / entry.name
            if entry.name.startswith("."):
                self._skipped["hidden"].append(name)
            elif path.is_file():
                self.files[name] = path
            elif not path.is_dir():
                self._skipped["broken link or special file"].append(name)
            elif any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
                self._skipped["link to a parent directory"].append(name)
            else:
                self._scan_directory(path, name + "/", (*ancestors, path.resolve()))
