"""An error's `parameter` is printed as the running command's flag."""

import sys

import pytest

from semlink.cli import main, semlink
from semlink.cli.output import format_error
from semlink.errors import InputError


@pytest.mark.parametrize(
    ("command_name", "parameter", "expected"),
    [
        ("train", "output_directory", "invalid (see --out)"),
        ("train", "out", "invalid (see --out)"),
        ("eval", "label_map", "invalid (see --map-label)"),
        ("eval", "single_task", "invalid (see --single-task)"),
        ("send", "label_map", "invalid"),
        ("send", None, "invalid"),
    ],
)
def test_error_names_a_flag_only_if_the_command_has_it(command_name, parameter, expected):
    assert format_error(InputError("invalid", parameter=parameter), semlink.commands[command_name]) == expected


def test_main_prints_the_flag_of_a_nested_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reviews.csv").write_text("review,label\ngood,1\n")
    monkeypatch.setattr(sys, "argv", ["semlink", "smc", "build", "reviews", "--data", "reviews.csv"])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 2
    assert capsys.readouterr().err.endswith("text=NAME (see --column)\n")
