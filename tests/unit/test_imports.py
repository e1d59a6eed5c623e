"""Checks, each in a fresh interpreter, of what an import loads."""

import subprocess
import sys


def run_script(script):
    subprocess.run([sys.executable, "-c", script], check=True)


def test_channel_service_cli_and_client_do_not_load_torch():
    run_script(
        "import sys, semlink_channel.service, semlink.cli, semlink.client.http; assert 'torch' not in sys.modules"
    )


def test_openvino_telemetry_is_disabled():
    run_script(
        "import sys\n"
        "from semlink.runtime.backends import _import_openvino\n"
        "_import_openvino()\n"
        "assert sys.modules['openvino.tools.ovc.telemetry_utils'].tm.__name__.endswith('telemetry_stub')"
    )
