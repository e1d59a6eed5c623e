"""Running the command line, and waiting for services."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from semlink.errors import UnavailableError


def build_command(*arguments):
    return [str(Path(sys.executable).with_name("semlink")), *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=300, **options)


def run_cli_json(*arguments):
    process = run_cli(*arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def open_grpc_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def wait_until(predicate, timeout_s=120):
    """Poll `predicate` until it returns a truthy value, and return that. `UnavailableError` counts as false."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(UnavailableError):
            if result := predicate():
                return result
        time.sleep(0.1)
    pytest.fail(f"timed out after {timeout_s} s with the result {predicate()!r}")
