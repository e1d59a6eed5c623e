"""Install the project in the current directory from uv.lock. The Makefile and the Dockerfile both run this.

On Linux, PyPI's torch is the CUDA build, and that is the build in uv.lock. Unless the `cuda` extra is requested, this
installs the CPU build of the same version in its place. On macOS and Windows, PyPI's torch is already a CPU build.

Any Python 3.9 or later can run this file: uv then finds or downloads the interpreter that .python-version names.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

DEFAULT_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
CUDA_PACKAGE_PREFIXES = ("cuda-", "nvidia-", "triton")
MIN_UV_VERSION = (0, 14)
UV_DIRECTORY = Path(".uv")
# A firewall that drops packets must not delay the fallback for long. The user's own values take precedence.
TORCH_INDEX_HTTP_DEFAULTS = {"UV_HTTP_CONNECT_TIMEOUT": "5", "UV_HTTP_RETRIES": "1"}


def get_uv_version(uv: str) -> tuple[int, ...]:
    output = subprocess.check_output([uv, "--version"], text=True)
    return tuple(map(int, re.findall(r"\d+", output)[:2]))


def find_or_install_uv() -> str:
    """Return the path of a uv of at least MIN_UV_VERSION, installing one into UV_DIRECTORY if there is none."""
    bin_directory = UV_DIRECTORY.resolve() / "bin"
    for uv in (shutil.which("uv"), shutil.which("uv", path=bin_directory)):
        if uv and get_uv_version(uv) >= MIN_UV_VERSION:
            return uv
    print(f"Installing uv into {UV_DIRECTORY}/.", file=sys.stderr)
    requirement = "uv>=" + ".".join(map(str, MIN_UV_VERSION))
    subprocess.run([sys.executable, "-m", "venv", "--clear", UV_DIRECTORY], check=True)
    subprocess.run([bin_directory / "pip", "install", "--quiet", requirement], check=True)
    return str(bin_directory / "uv")


def read_locked_versions() -> dict[str, str]:
    """Return each package's version in uv.lock. tomllib would need Python 3.11."""
    lock = Path("uv.lock").read_text(encoding="utf-8")
    return dict(re.findall(r'^name = "(.+)"\nversion = "(.+)"$', lock, re.MULTILINE))


def get_torch_index() -> str:
    return os.environ.get("TORCH_INDEX") or DEFAULT_TORCH_INDEX


def install_cpu_torch(uv: str, version: str) -> bool:
    """Install torch `version`+cpu, without its dependencies. Return whether that succeeded."""
    environment_directory = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    options = ["--python", str(Path(environment_directory).resolve()), "--no-deps", "--index", get_torch_index()]
    command = [uv, "pip", "install", *options, f"torch=={version}+cpu"]
    return subprocess.run(command, env=TORCH_INDEX_HTTP_DEFAULTS | dict(os.environ)).returncode == 0


def install_project(extras: list[str], sync_options: list[str]) -> None:
    uv = find_or_install_uv()
    # --inexact keeps the packages that the user has added, such as plugins.
    sync_command = [uv, "sync", "--frozen", "--inexact", *(f"--extra={extra}" for extra in extras), *sync_options]
    if sys.platform == "linux" and "cuda" not in extras:
        versions = read_locked_versions()
        excluded = [name for name in versions if name == "torch" or name.startswith(CUDA_PACKAGE_PREFIXES)]
        subprocess.run([*sync_command, *(f"--no-install-package={name}" for name in excluded)], check=True)
        if install_cpu_torch(uv, versions["torch"]):
            return
        print(
            f"The CPU build of torch {versions['torch']} could not be installed (TORCH_INDEX selects its index).\n"
            "Continuing with PyPI's CUDA build, which also runs without a GPU but is a download of about 3 GB.",
            file=sys.stderr,
        )
    subprocess.run(sync_command, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to `uv sync`.", allow_abbrev=False
    )
    parser.add_argument("--extras", nargs="*", default=[], help="the extras of pyproject.toml to install")
    arguments, sync_options = parser.parse_known_args()
    try:
        install_project(arguments.extras, sync_options)
    except subprocess.CalledProcessError as error:
        command = " ".join(map(str, error.cmd[:2]))
        sys.exit(f"Installation failed: `{command}` exited with status {error.returncode}. The cause is printed above.")


if __name__ == "__main__":
    main()
