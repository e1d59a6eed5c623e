"""The wheel, installed as a user would: with no extra and no lock file, on the newest release of every library."""

import os
import subprocess
import sys
from importlib.metadata import distributions, version

import pytest
from PIL import Image
from uv import find_uv_bin

from scripts.install import get_torch_index
from semlink.cli import semlink
from semlink.layers.backbone_files import locate_backbone
from semlink.layers.backbones import LANGUAGE, VISION
from semlink.settings import read_settings
from tests.helpers.inputs import REPOSITORY_ROOT


class WheelInstall:
    """A new environment that has the wheel, and an empty working directory. Installing needs the package index."""

    def __init__(self, directory):
        self._environment_directory = directory / "venv"
        self.working_directory = directory / "empty"
        self.working_directory.mkdir()

        def run_uv(*arguments):
            subprocess.run([find_uv_bin(), "--quiet", *arguments], cwd=directory, check=True)

        # With neither --wheel nor --sdist, uv builds the wheel from the source distribution, which checks both.
        run_uv("build", "--python", sys.executable, "--out-dir", directory, REPOSITORY_ROOT)
        run_uv("venv", "--python", sys.executable, self._environment_directory)
        install_arguments = ["pip", "install", "--python", self._environment_directory]
        if version("torch").endswith("+cpu"):  # Spare a developer who has the CPU build a download of 3 GB.
            run_uv(*install_arguments, "--no-deps", "--index", get_torch_index(), "torch")
        run_uv(*install_arguments, *directory.glob("*.whl"))
        (self.site_directory,) = self._environment_directory.glob("lib/*/site-packages")

    def run_semlink(self, *arguments, **variables):
        command = [self._environment_directory / "bin/semlink", *arguments]
        environment = os.environ | {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""} | variables
        return subprocess.run(command, cwd=self.working_directory, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return WheelInstall(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def graph_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("graph-cache")


@pytest.fixture(scope="module")
def demo_output(wheel, graph_cache_directory):
    """Run the demo once, from an empty graph cache and with the model hub offline, and return what it printed."""
    for pin in (LANGUAGE, VISION):
        locate_backbone(pin, read_settings().backbones)
    (wheel.working_directory / "semlink_channel.py").write_text(
        "raise SystemExit('imported from the working directory')"
    )
    result = wheel.run_semlink(
        "demo", HF_HUB_OFFLINE="1", SEMLINK_CACHE=str(graph_cache_directory), SEMLINK_ENGINE="openvino"
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_newest_libraries_serve_requests_from_a_cold_graph_cache(demo_output, graph_cache_directory):
    assert list(graph_cache_directory.rglob("*.blob"))
    assert demo_output.count("你好") == 2  # The text as sent and as received.


def test_the_demos_pushes_change_the_receivers_answers(demo_output):
    before_push, after_push = demo_output.split("edge-1 serves classes-60", 1)
    assert "symbols  orange" not in before_push
    assert "symbols  orange" in after_push
    assert "symbols  [" in after_push


@pytest.mark.usefixtures("demo_output")
def test_the_demo_saves_its_images_in_the_working_directory(wheel):
    assert len(Image.open(wheel.working_directory / "semlink-demo.png").getcolors(10**6)) > 10_000


def test_the_default_install_has_no_gpl_encoder(wheel):
    libraries = [
        file.name
        for package in distributions(path=[str(wheel.site_directory)])
        for file in package.files
        if file.name.startswith("lib")
    ]
    assert any(name.startswith("libheif") for name in libraries)
    assert [name for name in libraries if name.startswith(("libx264", "libx265"))] == []


def test_the_wheel_installs_only_packages_named_after_the_project(wheel):
    (distribution,) = distributions(name="semlink", path=[str(wheel.site_directory)])
    package_names = {file.parts[0] for file in distribution.files if file.suffix == ".py"}
    service_names = ("transmitter", "channel", "receiver", "basestation")
    assert package_names == {"semlink", *(f"semlink_{name}" for name in service_names)}


def test_the_console_is_in_the_wheel(wheel):
    assert {path.name for path in (wheel.site_directory / "semlink_transmitter/static").iterdir()} == {
        path.name for path in (REPOSITORY_ROOT / "transmitter/semlink_transmitter/static").iterdir()
    }


@pytest.mark.parametrize(
    ("command", "extra"), [("train tiny", "train"), ("eval text --data x", "train"), ("soak", "bench")]
)
def test_a_missing_extra_is_named_with_its_install_command(wheel, command, extra):
    result = wheel.run_semlink(*command.split())
    assert result.returncode == 1
    assert f'pip install "semlink[{extra}]"' in result.stderr


def test_backbones_that_are_not_cached_are_named(wheel, tmp_path):
    cache_variables = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "SEMLINK_CACHE"], str(tmp_path))
    arguments = ["encode", "sentiment", "--text", "a", "--out", "a.sigmf-meta"]
    result = wheel.run_semlink(*arguments, HF_HUB_OFFLINE="1", SEMLINK_BACKBONES="", **cache_variables)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: the backbone intfloat/e5-small-v2 is not cached")


def test_every_command_has_help_with_an_example():
    def list_commands(command):
        return [
            command,
            *(entry for child in getattr(command, "commands", {}).values() for entry in list_commands(child)),
        ]

    assert [
        entry.name for entry in list_commands(semlink) if not (entry.help and "Example: " in (entry.epilog or ""))
    ] == []
