"""`encode`, `channel` and `decode` on recordings, compared with the running services."""

import subprocess
import sys

import numpy as np
import pytest

from semlink.client.base import make_request
from semlink.inference.frame_files import read_frame, write_frame
from tests.helpers.assertions import assert_same_result
from tests.helpers.inputs import INPUTS
from tests.helpers.processes import build_command, run_cli, run_cli_json
from tests.helpers.signals import FILE_SEED, MIMO_FADING, apply_channel

PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_peak_memory_mb(directory, sample_count):
    np.lib.format.open_memmap(directory / "in.npy", "w+", np.complex64, (sample_count,)).flush()
    command = build_command("channel", directory / "in.npy", directory / "out.npy")
    return int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command]).split()[-1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kB only on Linux")
def test_channel_memory_is_independent_of_file_size(tmp_path):
    """The larger file has 240 MB."""
    assert measure_peak_memory_mb(tmp_path, 30_000_000) < measure_peak_memory_mb(tmp_path, 1_000_000) + 60


@pytest.mark.parametrize("task", INPUTS)
@pytest.mark.parametrize("settings", [{"snr_db": 2}, {"channel": "ideal"}, MIMO_FADING], ids=str)
def test_file_pipeline_matches_the_services(tmp_path, link, client, task, settings):
    frame = link.encode(task, make_request(**INPUTS[task], **settings))
    write_frame(tmp_path / "sent", frame.header, frame.symbols)
    apply_channel(tmp_path / "sent", tmp_path / "received", **settings)
    link.load_sample_gallery(frame.header.gallery)
    decoded = link.receiver.decode(*read_frame(tmp_path / "received", None, None))
    assert_same_result(decoded.result, client.infer(task, **INPUTS[task], **settings, seed=FILE_SEED)["result"])


def test_file_commands_match_the_send_command(tmp_path, deployment):
    (tmp_path / "trace.csv").write_text("time;SNR (dB)\n0;-2,5\n1;3\n")
    message_arguments = ["text", "--text", INPUTS["text"]["text"]]
    channel_arguments = ["--trace", tmp_path / "trace.csv", "--seed", 4]
    run_cli_json("encode", *message_arguments, "--out", tmp_path / "sent.sigmf-meta")
    report = run_cli_json("channel", tmp_path / "sent.sigmf-meta", tmp_path / "received.sigmf-meta", *channel_arguments)
    response = run_cli_json("send", *message_arguments, *channel_arguments, "--url", deployment.url)
    decoded = run_cli_json("decode", tmp_path / "received.sigmf-meta")
    assert decoded["result"] == response["result"]
    assert decoded["model"] == response["model"]
    assert report["measured"] == pytest.approx(response["link"]["measured"], abs=1e-4)
    assert report["trace_snr_db"] == [-2.5, 3]


def test_decode_without_an_snr_names_the_flag(tmp_path, link):
    frame = link.encode("text", make_request(**INPUTS["text"]))
    write_frame(tmp_path / "sent.sigmf-meta", frame.header, frame.symbols)
    process = run_cli("decode", tmp_path / "sent.sigmf-meta")
    assert process.returncode == 2
    assert "--snr" in process.stderr
