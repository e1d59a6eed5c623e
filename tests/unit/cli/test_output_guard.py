"""No command overwrites one of its inputs, or a file that the user did not name as output."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from semlink.cli import semlink
from semlink.errors import InputError
from semlink.evaluation.outputs import check_report_directory
from semlink.evaluation.report import write_report
from semlink.io.output_guard import OutputGuard, guard_outputs
from tests.helpers.inputs import CAT

USER_CONTENT = b"the user's own content"
REPORT_ROW = {
    "task": "text",
    "scheme": "semantic",
    "channel": "awgn",
    "snr_db": 0,
    "rate": 1,
    "metric": "bleu",
    "value": 1,
    "low": 1,
    "high": 1,
    "n": 1,
    "also": {},
    "coding": {},
}


class EchoClient:
    """A stub of `Client`: `text` returns its input, and any other task a label."""

    def __init__(self, url):
        self.url = url

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return None

    def tasks(self, _receiver):
        return []

    def infer(self, task, text="", **_):
        result = {"text": text} if task == "text" else {"label": "positive", "score": 1}
        return {"result": result, "link": {"symbols": {"total": 1}, "channel": "ideal", "seed": 0}}

    def infer_each(self, task, messages, **_):
        return [self.infer(task, **message) for message in messages]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("semlink.cli.send.Client", EchoClient)
    np.save("in.npy", np.ones(6, np.complex64))


def run_command(line):
    return CliRunner().invoke(semlink, line.split(), catch_exceptions=False)


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_rejected(line, cause):
    expected = read_tree()
    with pytest.raises(InputError, match=cause):
        run_command(line)
    assert read_tree() == expected


@pytest.mark.parametrize(
    "line",
    [
        "channel in.npy in.npy",
        "channel in.npy h.npy --h h.npy",
        "channel in.npy drive.snr.npy --trace drive.snr.npy",
        "channel in.npy drive.npy --trace drive.snr.npy",
        "channel pair.sigmf-meta pair.sigmf-data",
        "channel pair pair",
        "decode pair.sigmf-meta --out pair.sigmf-data",
        "decode in.npy --header pair --out pair.sigmf-meta",
        "decode pair --gallery-folder photos --out photos/cat.jpg",
        "send image photos/cat.jpg --out photos/cat.jpg",
        "smc build pets --data photos --out photos/cat.jpg",
        "smc build pets --data photos --model h.npy --out h.npy",
    ],
)
def test_an_input_is_not_overwritten(line):
    np.save("h.npy", np.eye(1))
    np.save("drive.snr.npy", [3.0, 9.0])
    Path("photos").mkdir()
    CAT.copy("photos/cat.jpg")
    run_command("channel in.npy pair")
    assert_rejected(line, "would overwrite the input")


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("line", ["channel in.npy link.npy", "channel link.npy in.npy"])
def test_a_link_to_an_input_is_not_overwritten(create_link, line):
    create_link(Path("link.npy"), "in.npy")
    assert_rejected(line, "would overwrite the input")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("channel in.npy out.npy --channel rayleigh", "out.snr.npy"),
        ("channel in.npy out --channel rayleigh", "out.snr.sigmf-data"),
        ("channel in.npy out.sigmf-meta", "out.sigmf-data"),
        ("channel in.npy out", "out.sigmf-meta"),
        ("encode text --text a --out out.sigmf-data", "out.sigmf-meta"),
        ("demo", "semlink-demo.png"),
        ("smc build pets --data photos", "pets.smc"),
        ("smc split pets --data photos", "split.png"),
        ("eval image --data photos --out .", "results.csv"),
        ("eval image --data photos --out .", "plot.png"),
    ],
)
def test_an_unnamed_file_is_not_overwritten(line, name):
    Path(name).write_bytes(USER_CONTENT)
    assert_rejected(line, f"{name} exists")


def test_a_users_snr_file_survives_a_channel_that_writes_none():
    np.save("out.snr.npy", [3.0, 9.0])
    run_command("channel in.npy out.npy")
    assert np.load("out.snr.npy").tolist() == [3, 9]


def test_a_users_snr_file_that_decode_would_read_stops_the_channel():
    np.save("out.snr.npy", np.ones(6))
    assert_rejected("channel in.npy out.npy", "out.snr.npy exists")


def test_an_untagged_snr_file_beside_its_recording_is_backed_up():
    run_command("channel in.npy out.npy")
    np.save("out.snr.npy", np.full(6, 7, np.float32))
    run_command("channel in.npy out.npy --channel rayleigh")
    assert np.load("out.snr.npy.1.bak").tolist() == [7] * 6


@pytest.mark.parametrize("name", ["out.npy", "out", "out.sigmf-data", "out.sigmf.zip"])
def test_a_rerun_replaces_its_previous_recording_and_snr_file(name):
    run_command(f"channel in.npy {name} --channel rayleigh --seed 1")
    first_files = read_tree()
    run_command(f"channel in.npy {name} --channel rayleigh --seed 2")
    assert [path.name for path, content in read_tree().items() if content == first_files[path]] == ["in.npy"]
    run_command(f"channel in.npy {name}")
    assert not list(Path().glob("*.snr.*"))


def test_send_replaces_its_previous_results():
    run_command("send text --text a --text b --out results")
    assert run_command("send text --text c --text d --out results").exit_code == 0
    assert {path.name: path.read_text() for path in Path("results").iterdir()} == {"1.txt": "c", "2.txt": "d"}


def test_send_keeps_a_users_file_and_saves_the_other_results():
    run_command("send text --text a --text b --out results")
    Path("results/1.txt").write_bytes(USER_CONTENT)
    assert run_command("send text --text c --text d --out results").exit_code == 2
    assert Path("results/1.txt").read_bytes() == USER_CONTENT
    assert Path("results/2.txt").read_bytes() == b"d"


@pytest.mark.parametrize("task", ["sentiment", "text"])
@pytest.mark.parametrize("name", ["x.png", "x.JPG", "x.webp"])
def test_a_non_image_result_rejects_an_image_suffix(task, name):
    assert_rejected(f"send {task} --text good --out {name}", "type image/")


def test_a_report_replaces_an_earlier_report_and_no_other_file(tmp_path):
    write_report(tmp_path, [REPORT_ROW])
    check_report_directory(tmp_path, OutputGuard())
    (tmp_path / "table.tex").write_bytes(USER_CONTENT)
    with pytest.raises(InputError, match=r"table\.tex exists"):
        write_report(tmp_path, [REPORT_ROW])


def test_a_report_does_not_replace_a_users_matplotlib_figure(tmp_path):
    write_report(tmp_path, [REPORT_ROW])
    Figure().savefig(tmp_path / "plot.png")
    with pytest.raises(InputError, match=r"plot\.png exists"):
        write_report(tmp_path, [REPORT_ROW])


def test_a_recorded_output_is_replaced_until_the_user_edits_it():
    path = Path("figure.png")
    for content in (b"first", b"second"):
        with guard_outputs([path]):
            path.write_bytes(content)
    path.write_bytes(USER_CONTENT)
    with pytest.raises(InputError, match=r"figure\.png exists"), guard_outputs([path]):
        path.unlink()


def test_sigterm_deletes_partial_outputs():
    Path("first").write_bytes(USER_CONTENT)
    expected = sorted(Path().iterdir())
    program = (
        "import pathlib, signal\n"
        "from semlink.io.files import atomic_write_path\n"
        "with atomic_write_path(pathlib.Path('first')) as temporary_path, atomic_write_path(pathlib.Path('second')):\n"
        "    temporary_path.write_text('partial')\n"
        "    signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == -signal.SIGTERM
    assert sorted(Path().iterdir()) == expected
    assert Path("first").read_bytes() == USER_CONTENT
