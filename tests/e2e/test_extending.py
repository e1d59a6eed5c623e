"""Runs the guides of docs/extending.md as a user would, each in an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from semlink.data.dataset import DatasetSpec
from semlink.errors import SemlinkError
from semlink.evaluation.experiment import Experiment
from semlink.radio.fading import Fading
from semlink.radio.realization import ChannelRealization
from semlink.radio.settings import ChannelSettings
from semlink.settings import read_settings
from tests.helpers.inputs import CAT, COFFEE, REPOSITORY_ROOT
from tests.helpers.processes import run_cli

GUIDES_BY_HEADING = dict(
    section.split("\n", 1) for section in (REPOSITORY_ROOT / "docs/extending.md").read_text().split("\n## ")
)


def get_code_blocks(heading):
    return re.findall(r"```(\w+)\n(.*?)```", GUIDES_BY_HEADING[heading], re.DOTALL)


def write_guide_files(heading, directory):
    """Write each code block that is not a shell script to the file that its first line names."""
    for language, code in get_code_blocks(heading):
        if language != "sh":
            (directory / code.split()[1]).write_text(code)


def run_guide(heading, directory, rewrite_line=lambda line: line):
    """Write a guide's files, run its commands, and return their standard output."""
    write_guide_files(heading, directory)
    lines = [line for language, code in get_code_blocks(heading) if language == "sh" for line in code.splitlines()]
    script = "\n".join(map(rewrite_line, lines))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    process = subprocess.run(["sh", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def write_day_and_night_images(directory):
    for label, gain in [("day", 1.0), ("night", 0.08)]:
        label_directory = directory / "photos" / label
        label_directory.mkdir(parents=True)
        for index in range(10):
            image = Image.open([CAT, COFFEE][index % 2]).resize((64, 64), box=(10 * index, 0, 300 + 10 * index, 300))
            image.point(lambda value, gain=gain: gain * value).save(label_directory / f"{index}.png")


@pytest.fixture(scope="module")
def task_guide_run(tmp_path_factory):
    """The directory in which "Add a task" ran, and its standard output."""
    directory = tmp_path_factory.mktemp("task")
    write_day_and_night_images(directory)
    return directory, run_guide("Add a task", directory)


def test_plugin_task_is_trained_and_decoded(task_guide_run):
    _, output = task_guide_run
    assert output.splitlines()[-1].startswith("night")


def test_missing_plugin_error_names_the_environment_variable(task_guide_run):
    directory, _ = task_guide_run
    process = run_cli("decode", "received.sigmf-meta", "--model", "runs/lighting/model.safetensors", cwd=directory)
    assert process.returncode == 2
    assert "SEMLINK_PLUGINS" in process.stderr


def test_plugin_channel_has_the_configured_statistics(tmp_path):
    np.save(tmp_path / "in.npy", np.ones(200_000, np.complex64))
    run_guide("Add a channel model", tmp_path)
    power = np.abs(np.load(tmp_path / "out.npy")) ** 2
    assert power.mean() == pytest.approx(1, rel=0.03)
    assert (10 * np.log10(power)).std() == pytest.approx(6, rel=0.03)


def test_entry_point_registers_a_plugin_channel(tmp_path):
    write_guide_files("Add a channel model", tmp_path)
    metadata_directory = tmp_path / "custom-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: custom\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[semlink.plugins]\ncustom = my_channel\n")
    arguments = ["up", "--channel", "shadowing", "--parameters", '{"sigma": 1}']
    assert "only ['sigma_db']" in run_cli(*arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stderr


def test_channel_gains_of_the_wrong_shape_are_rejected():
    class SingleAntennaFading(Fading):
        def gains(self, seed, batch, start, count):
            return np.ones((1, 1, batch, count))

    fading = SingleAntennaFading(ChannelSettings(channel="rayleigh", rx_antennas=2))
    realization = ChannelRealization(fading, np.ones((1, 1), np.float32), seed=0, offset=0)
    with pytest.raises(SemlinkError, match=r"\(1, 1, 1, 8\).*\(2, 1, 1, 8\)"):
        realization.propagate_and_equalize(np.ones((1, 8), np.complex64))


def test_custom_scheme_is_evaluated(link, data_directory, tmp_path, monkeypatch):
    write_guide_files("Compare your own encoder", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    spec = DatasetSpec(source=str(data_directory / "cifar10"))
    experiment = Experiment("image", spec, [ChannelSettings()], scheme_names=["my_module:Thumbnail"])
    (row,) = experiment.run(link.receiver, link.transmitter.backbones, read_settings())
    assert row["symbols"] == 384
    assert row["value"] > 15


def test_component_is_built_and_pushed(tmp_path, deployment, client):
    def add_service_url(line):
        if line.startswith("semlink smc push"):
            return f"{line} --url {deployment.basestation_url}"
        if line.startswith("semlink send"):
            return f"{line} --url {deployment.url}"
        return line

    write_day_and_night_images(tmp_path)
    output = run_guide("Build and push your own component", tmp_path, add_service_url)
    client.rollback()
    assert output.splitlines()[-1].startswith("night")


@pytest.mark.requires_program("node")
def test_node_client_calls_the_link(tmp_path, deployment):
    write_guide_files("Call the link from another language", tmp_path)
    assert subprocess.check_output(["node", tmp_path / "send.mjs", deployment.url], text=True) == "positive 2\n"
