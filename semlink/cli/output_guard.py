"""Applies `OutputGuard` to the running command's parameters."""

from pathlib import Path

import click
from click.core import ParameterSource

from semlink.io.output_guard import OutputGuard, Recognizer

_STDIN = 0
_OUTPUT_PARAMETERS = ("output_path", "output_directory")
_PATH_OR_NAME_PARAMETERS = ("source", "components", "h")  # Strings that may be paths.


def create_guard() -> OutputGuard:
    """Return a guard for standard input and every input path among the running command's parameters."""
    inputs: list[Path | int] = [_STDIN]
    for name, argument in click.get_current_context().params.items():
        for value in argument if isinstance(argument, tuple) else [argument]:
            if isinstance(value, Path) and name not in _OUTPUT_PARAMETERS:
                inputs.append(value)
            elif isinstance(value, str) and value and name in _PATH_OR_NAME_PARAMETERS:
                inputs.append(Path(value).expanduser() if value.startswith("~/") else Path(value))
    return OutputGuard(inputs)


def check_output(path: Path, recognize: Recognizer | None = None) -> None:
    """Check the file that `--out` names, or its default, before the command does any work."""
    if click.get_current_context().get_parameter_source("output_path") is ParameterSource.DEFAULT:
        create_guard().check_derived(path, recognize)
    else:
        create_guard().check_named(path, recognize)
