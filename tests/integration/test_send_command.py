"""`semlink send` against a running link."""

import json

import pytest
from PIL import Image

from tests.helpers.assertions import compute_psnr
from tests.helpers.inputs import CAT, COFFEE
from tests.helpers.processes import run_cli


@pytest.fixture
def run_send(deployment):
    return lambda *arguments, **options: run_cli("send", *arguments, "--url", deployment.url, **options)


@pytest.mark.parametrize(("output_name", "expected_name"), [("cat.png", "cat.png"), ("", "1-cat.png")])
def test_image_is_saved_to_a_file_or_a_directory(run_send, tmp_path, output_name, expected_name):
    assert run_send("image", "--image", CAT, "--out", tmp_path / output_name).returncode == 0
    assert compute_psnr(Image.open(tmp_path / expected_name), Image.open(CAT)) > 30


def test_invalid_setting_exits_with_2(run_send):
    process = run_send("text", "--text", "a", "--snr", "nan")
    assert process.returncode == 2
    assert process.stderr == "Error: snr_db: Input should be a finite number\n"


def test_unreachable_quality_is_reported(run_send):
    assert (
        "0.99 is out of reach" in run_send("sentiment", "--text", "Fine.", "--rate", "auto", "--quality", 0.99).stderr
    )


def test_each_nonempty_line_of_stdin_is_a_message(run_send):
    process = run_send("text", "--json", "--snr", 18, input="\ufeffOne.\r\n\r\nZwei ü\n")
    assert [json.loads(line)["result"]["text"] for line in process.stdout.splitlines()] == ["One.", "Zwei ü"]


def test_failed_message_does_not_stop_the_others(run_send, tmp_path):
    process = run_send("image", CAT, tmp_path / "missing.png", COFFEE, "--out", tmp_path / "out")
    assert process.returncode == 2
    assert "message 2" in process.stderr
    assert len(process.stdout.splitlines()) == 3
    assert compute_psnr(Image.open(tmp_path / "out/3-coffee.png"), Image.open(COFFEE)) > 28


def test_image_from_stdin_is_used_for_every_question(run_send):
    questions = ["--text", "What animal is this?"] * 2
    with CAT.open("rb") as image_file:
        process = run_send("vqa", "--image", "-", *questions, "--seed", 1, stdin=image_file)
    assert [line.split()[0] for line in process.stdout.splitlines()] == ["cat", "cat"]
