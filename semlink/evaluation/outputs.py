"""The files that `semlink eval` writes into its output directory, and how an earlier run's are recognized."""

import json
import re
from pathlib import Path

from semlink.io.output_guard import OutputGuard

FIGURE_METADATA = {"Author": "semlink eval"}
_FIGURE_NAMES = ("plot.png", "plot.pdf", "samples.png")
_SIGNATURES = {
    "results.json": rb"\A\[",
    "results.csv": rb"\A[^\n]*\bscheme,[^\n]*\bmetric,",
    "table.tex": rb"\A% [^\n]*Needs the package booktabs",
    "samples.json": rb'\A\[\s*\{\s*"row":',
}


def check_report_directory(output_directory: Path, guard: OutputGuard) -> None:
    """Raise `InputError` if the report would overwrite anything but an earlier report."""
    for name in (*_SIGNATURES, *_FIGURE_NAMES):
        guard.check_derived(output_directory / name, _is_report_file)


def _is_report_file(path: Path) -> bool:
    match json.loads(path.with_name("results.json").read_bytes()):  # It is written before the other files.
        case [{"format": _, "task": _, "scheme": _, "metric": _}, *_]:
            if path.name in _FIGURE_NAMES:
                return _is_report_figure(path)
            return re.search(_SIGNATURES[path.name], path.read_bytes()) is not None
    return False


def _is_report_figure(path: Path) -> bool:
    """Release 0.1.0 wrote no `FIGURE_METADATA`. In its reports, where no figure has it, any Matplotlib file counts."""
    figure_paths = filter(Path.is_file, map(path.with_name, _FIGURE_NAMES))
    marked_paths = [figure for figure in figure_paths if FIGURE_METADATA["Author"].encode() in figure.read_bytes()]
    return path in marked_paths if marked_paths else b"Matplotlib" in path.read_bytes()
