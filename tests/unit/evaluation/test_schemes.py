"""The built-in schemes, and the report of a sweep over them."""

import csv

import pytest
from PIL import Image

from semlink.baselines.coded_link import CodingConstraints
from semlink.errors import InputError
from semlink.evaluation.schemes.digital import DigitalConfig
from semlink.models.checkpoint import SHIPPED_MODEL_PATH
from tests.helpers.inputs import CAT

LOW_SNR_DB = -30
HIGH_SNR_DB = 10


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def image_rows(run_experiment, report_directory):
    """The rows of every image scheme, by scheme name and SNR."""
    rows = run_experiment(
        "image",
        "cifar10",
        "semantic,noiseless,single-task,digital,capacity,paper-digital",
        [LOW_SNR_DB, HIGH_SNR_DB],
        limit=3,
        output_directory=report_directory,
        single_task_path=SHIPPED_MODEL_PATH,
        channel_fields={"csi": "pilots", "pilots": 64},
    )
    return {(row["scheme"], row["snr_db"]): row for row in rows}


@pytest.fixture(scope="module")
def psnr_by_scheme(image_rows):
    return {scheme: row["value"] for (scheme, snr_db), row in image_rows.items() if snr_db == HIGH_SNR_DB}


def test_every_scheme_uses_the_same_symbol_count(image_rows):
    assert {row["symbols"] for row in image_rows.values()} == {512 + 64}


def test_noiseless_scheme_bounds_semantic_scheme(psnr_by_scheme):
    assert psnr_by_scheme["noiseless"] > psnr_by_scheme["semantic"]


def test_single_task_scheme_equals_semantic_scheme_on_the_same_model(psnr_by_scheme):
    assert psnr_by_scheme["single-task"] == psnr_by_scheme["semantic"]


def test_digital_schemes_rank_by_coding_efficiency(psnr_by_scheme):
    assert psnr_by_scheme["capacity"] > psnr_by_scheme["digital"] > psnr_by_scheme["paper-digital"] > 20


@pytest.mark.parametrize(
    ("scheme", "lost_count"), [("semantic", 0), ("digital", 3), ("capacity", 3), ("paper-digital", 3)]
)
def test_only_digital_schemes_lose_messages_at_low_snr(image_rows, scheme, lost_count):
    assert image_rows[scheme, LOW_SNR_DB]["lost"] == lost_count


def test_lost_images_are_scored_with_the_mean_image(image_rows):
    assert image_rows["digital", LOW_SNR_DB]["value"] == image_rows["capacity", LOW_SNR_DB]["value"] > 14


def test_paper_digital_reports_the_symbols_needed(image_rows):
    assert 0 < image_rows["paper-digital", HIGH_SNR_DB]["also"]["symbols_needed"] < 512


@pytest.mark.usefixtures("image_rows")
def test_latex_table_names_the_codec(report_directory):
    assert "digital (HEVC" in (report_directory / "table.tex").read_text()


def test_csv_holds_the_rows_values(image_rows, report_directory):
    csv_rows = csv.DictReader((report_directory / "results.csv").read_text().splitlines())
    assert [float(row["value"]) for row in csv_rows] == [row["value"] for row in image_rows.values()]


@pytest.mark.usefixtures("image_rows")
def test_output_directory_holds_only_the_report(report_directory):
    expected_names = {"results.json", "results.csv", "table.tex", "plot.png", "plot.pdf", "samples.png"}
    assert {path.name for path in report_directory.iterdir()} == expected_names


def test_fallback_prediction_excludes_the_lost_image(run_experiment, tmp_path):
    Image.new("RGB", (16, 16), "white").save(tmp_path / "only.png")
    (row,) = run_experiment("image", tmp_path, "capacity", [-40])
    assert row["lost"] == 1
    assert row["value"] == pytest.approx(6.05, abs=0.01)  # The PSNR of gray against white.


@pytest.fixture(scope="module")
def fixed_mcs_rows(run_experiment):
    constraints = CodingConstraints(code="ldpc", modulation="16qam", code_rate=0.5)
    config = DigitalConfig(codec_name="webp", constraints=constraints)
    return run_experiment("image", "cifar10", "digital", [3, 9, 18], limit=4, digital_config=config)


def test_fixed_mcs_has_a_cliff_effect(fixed_mcs_rows):
    below_threshold, above_threshold, far_above_threshold = fixed_mcs_rows
    assert below_threshold["lost"] == 4
    assert above_threshold["lost"] == 0
    assert above_threshold["value"] == far_above_threshold["value"]


def test_fixed_mcs_is_reported(fixed_mcs_rows):
    expected = {"code": ["LDPC"], "code_rate": [0.5], "modulation": ["16QAM"], "source": ["WEBP"]}
    assert fixed_mcs_rows[1]["coding"] == expected


@pytest.fixture(scope="module")
def text_rows(run_experiment):
    return run_experiment("text", "europarl", "digital,paper-digital", [-6, 30], limit=4, rates=[16])


def test_digital_text_is_exact_or_lost(text_rows):
    assert [round(row["value"], 6) for row in text_rows] == [0, 1, 0, 1]


def test_paper_digital_uses_a_turbo_code_for_text(text_rows):
    assert text_rows[-1]["coding"]["code"] == ["TURBO"]


def test_digital_questions_are_lost_only_at_low_snr(run_experiment):
    config = DigitalConfig(codec_name="hevc")
    rows = run_experiment("vqa", "vqa", "digital", [-20, 30], limit=3, rates=[128], digital_config=config)
    assert [row["lost"] for row in rows] == [3, 0]


@pytest.fixture(scope="module")
def decide_then_send_rows(run_experiment):
    return run_experiment("sentiment", "sst2", "decide-then-send", [-40, 12], draw_count=3)


def test_decide_then_send_accuracy_rises_from_chance_with_snr(decide_then_send_rows):
    low_snr_row, high_snr_row = decide_then_send_rows
    assert low_snr_row["value"] == pytest.approx(0.5, abs=0.15)
    assert high_snr_row["value"] == 1


def test_decide_then_send_adds_transmitter_flops(decide_then_send_rows):
    flops = decide_then_send_rows[1]["transmitter_flops"]
    assert flops["decide-then-send"] > flops["semantic"] > 10**7


def test_unknown_scheme_is_rejected(run_experiment):
    with pytest.raises(InputError, match="unknown scheme 'digitel'"):
        run_experiment("sentiment", "sst2", "digitel", [0])


def test_missing_single_task_model_names_the_training_command(run_experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--only sentiment") as raised:
        run_experiment("sentiment", "sst2", "single-task", [0])
    assert raised.value.parameter == "single_task"


def test_limit_does_not_reduce_the_gallery(run_experiment):
    rows = run_experiment("retrieval", "cars196", "semantic,decide-then-send", [12], limit=1)
    assert [row["value"] for row in rows] == [1, 1]


def test_ms_ssim_rises_with_snr(run_experiment, tmp_path):
    Image.open(CAT).resize((170, 161)).save(tmp_path / "cat.png")
    low_snr_row, high_snr_row = run_experiment("image", tmp_path, "semantic", [-6, 18])
    assert 0.3 < low_snr_row["also"]["ms_ssim"] < 0.97 < high_snr_row["also"]["ms_ssim"] < 1


def test_ms_ssim_is_omitted_for_small_images(image_rows):
    assert "ms_ssim" not in image_rows["semantic", HIGH_SNR_DB]["also"]
