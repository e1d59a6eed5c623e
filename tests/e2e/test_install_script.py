"""scripts/install.py, the Makefile and the Dockerfile. Installs use stub wheels from a package index on loopback."""

import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distributions
from pathlib import Path

import pytest
from uv import find_uv_bin

from semlink.serving.launcher import find_free_ports
from tests.helpers.inputs import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
LOCKED_PACKAGES = {
    package["name"]: package for package in tomllib.loads((REPOSITORY_ROOT / "uv.lock").read_text())["package"]
}
TORCH_VERSION = LOCKED_PACKAGES["torch"]["version"]
PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
CUDA_PACKAGES = {"cuda-toolkit": "1.0", "nvidia-cublas": "1.0", "triton": "1.0"}
CUDA_INSTALL = {"torch": TORCH_VERSION, "sympy": "1.0"} | CUDA_PACKAGES
CPU_INSTALL = {"torch": f"{TORCH_VERSION}+cpu", "sympy": "1.0"}

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="PyPI's torch is a CUDA build only on Linux")


def write_wheel(index_directory, name, version, requirements=(), script=None):
    stem = f"{name.replace('-', '_')}-{version}"
    (index_directory / name).mkdir(parents=True, exist_ok=True)
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(index_directory / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", f"{stem}.dist-info/METADATA,,\n{stem}.dist-info/WHEEL,,\n")
        if script:
            entry = zipfile.ZipInfo(f"{stem}.data/scripts/{name}")
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, script)


@pytest.fixture(scope="module")
def index_url(tmp_path_factory):
    """Serve stand-ins for PyPI, under /pypi, and for PyTorch's CPU index, under /cpu."""
    directory = tmp_path_factory.mktemp("index")
    for name in ("sympy", "my-plugin", *CUDA_PACKAGES):
        write_wheel(directory / "pypi", name, "1.0")
    write_wheel(directory / "pypi", "torch", TORCH_VERSION, ["sympy", *CUDA_PACKAGES])
    write_wheel(directory / "pypi", "uv", "99.0", script=f'#!/bin/sh\nexec "{find_uv_bin()}" "$@"\n')
    write_wheel(directory / "cpu", "torch", f"{TORCH_VERSION}+cpu", ["sympy"])
    write_wheel(directory / "cpu", "torch", "99.0+cpu", ["sympy"])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class StubProject:
    """A project with semlink's Makefile, installer and `cuda` extra, whose only dependency is the stub torch."""

    def __init__(self, directory, index_url):
        self.directory = directory
        self.path_directory = directory / "path"
        self.path_directory.mkdir()
        for program in ("make", "cat"):
            (self.path_directory / program).symlink_to(shutil.which(program))
        (self.path_directory / "python3").symlink_to(Path(sys.executable).resolve())
        (self.path_directory / "uv").symlink_to(find_uv_bin())
        self.environment = {
            "PATH": str(self.path_directory),
            "HOME": str(directory),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": f"{index_url}/pypi",
            "UV_DEFAULT_INDEX": f"{index_url}/pypi",
            "UV_NO_CONFIG": "1",
            "UV_PYTHON": "python3",
            "UV_PYTHON_DOWNLOADS": "never",
            "TORCH_INDEX": f"{index_url}/cpu",
        }
        shutil.copytree(REPOSITORY_ROOT / "scripts", directory / "scripts")
        for name in ("Makefile", ".python-version"):
            shutil.copy(REPOSITORY_ROOT / name, directory)
        (cuda_requirement,) = PROJECT["optional-dependencies"]["cuda"]
        (directory / "pyproject.toml").write_text(
            f'[project]\nname = "stub"\nversion = "1"\nrequires-python = ">={PYTHON_VERSION}"\n'
            f'dependencies = ["torch"]\noptional-dependencies = {{ dev = [], cuda = ["{cuda_requirement}"] }}\n'
        )
        self.run_command("uv", "lock")

    def run_command(self, *command, **variables):
        """Run `command`, which must succeed, and return its standard error."""
        environment = self.environment | variables
        result = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def get_installed_versions(self):
        site_directories = [str(path) for path in self.directory.glob(".venv/lib/*/site-packages")]
        return {package.name: package.version for package in distributions(path=site_directories)}


@pytest.fixture
def project(tmp_path, index_url):
    return StubProject(tmp_path, index_url)


@linux_only
def test_the_default_install_has_the_locked_cpu_torch_and_no_cuda_library(project):
    project.run_command("make", "install")
    assert project.get_installed_versions() == CPU_INSTALL


@linux_only
@pytest.mark.parametrize("failure", ["connection refused", "not found"])
def test_the_install_reports_its_fallback_to_pypi_when_the_cpu_index_fails(project, index_url, failure):
    url = f"{index_url}/absent" if failure == "not found" else f"http://127.0.0.1:{find_free_ports(1)[0]}"
    stderr = project.run_command("make", "install", TORCH_INDEX=url)
    assert "Continuing with PyPI's CUDA build" in stderr
    assert project.get_installed_versions() == CUDA_INSTALL


@linux_only
def test_the_cuda_extra_replaces_the_cpu_build_under_make(project):
    project.run_command("make", "install")
    project.run_command("make", "install", "EXTRAS=cuda")
    assert project.get_installed_versions() == CUDA_INSTALL


@linux_only
@pytest.mark.parametrize(
    "installer", [("uv", "pip"), (sys.executable, "-m", "pip", "--python", ".venv")], ids=["uv", "pip"]
)
def test_the_cuda_extras_requirement_replaces_the_cpu_build(project, installer):
    project.run_command("make", "install")
    project.run_command(*installer, "install", *PROJECT["optional-dependencies"]["cuda"], UV_PYTHON=".venv")
    assert project.get_installed_versions() == CUDA_INSTALL


@linux_only
def test_the_cuda_extra_persists_when_the_lock_file_changes(project):
    project.run_command("make", "install", "EXTRAS=cuda")
    project.run_command("make", "install", "--what-if=uv.lock")
    assert project.get_installed_versions() == CUDA_INSTALL


@linux_only
def test_clearing_the_extras_restores_the_cpu_build(project):
    project.run_command("make", "install", "EXTRAS=cuda")
    project.run_command("make", "install", "EXTRAS=")
    assert project.get_installed_versions()["torch"] == CPU_INSTALL["torch"]


@linux_only
def test_a_reinstall_keeps_packages_that_the_user_added(project):
    project.run_command("make", "install")
    project.run_command("uv", "pip", "install", "my-plugin", UV_PYTHON=".venv")
    project.run_command("make", "install", "--what-if=uv.lock")
    assert project.get_installed_versions() == CPU_INSTALL | {"my-plugin": "1.0"}


@linux_only
@pytest.mark.parametrize("is_outdated", [False, True], ids=["missing", "outdated"])
def test_a_missing_or_outdated_uv_is_installed_from_the_package_index(project, is_outdated):
    uv_path = project.path_directory / "uv"
    uv_path.unlink()
    if is_outdated:
        uv_path.write_text('#!/bin/sh\necho "uv 0.4.30"\n')
        uv_path.chmod(0o755)
    project.run_command("make", "install")
    assert project.get_installed_versions() == CPU_INSTALL


def test_the_lock_file_names_only_pypi():
    hosts = set(re.findall(r'"\w+://([^/"]*)', (REPOSITORY_ROOT / "uv.lock").read_text()))
    assert hosts == {"pypi.org", "files.pythonhosted.org"}


def read_docker_stages():
    """Return each stage of the Dockerfile as a list of instructions."""
    text = re.sub(r"^#.*\n", "", (REPOSITORY_ROOT / "Dockerfile").read_text(), flags=re.MULTILINE).replace("\\\n", "")
    return [list(filter(None, stage.splitlines())) for stage in re.split(r"^(?=FROM )", text, flags=re.MULTILINE)[1:]]


def test_both_docker_stages_use_the_projects_python_version():
    assert [stage[0].split()[1] for stage in read_docker_stages()] == [f"python:{PYTHON_VERSION}-slim"] * 2


def test_the_docker_image_receives_only_a_non_editable_environment():
    build_stage, final_stage = read_docker_stages()
    (environment_directory,) = re.findall(r"UV_PROJECT_ENVIRONMENT=(\S+)", "\n".join(build_stage))
    assert "scripts/install.py --no-editable" in build_stage[-1]
    assert [instruction for instruction in final_stage if re.match(r"COPY|ADD|RUN.*\b(apt|pip)", instruction)] == [
        f"COPY --from=build {environment_directory} {environment_directory}"
    ]


def test_the_docker_context_includes_every_input_of_the_install():
    included = set(re.findall(r"^!(.*)", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.MULTILINE))
    packages = {"semlink", *(path.parent.name for path in REPOSITORY_ROOT.glob("*/semlink_*/"))}
    assert included >= packages | {"pyproject.toml", "uv.lock", "scripts/install.py", "LICENSE", PROJECT["readme"]}
