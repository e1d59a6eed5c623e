"""The shipped weights, end to end."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from semlink.io.images import decode_image
from semlink.layers import tiling
from semlink.models.checkpoint import WEIGHTS_DIRECTORY
from semlink.samples import FOLDER
from tests.helpers.assertions import assert_same_result, compute_psnr, decode_result_image
from tests.helpers.inputs import CAT, COFFEE, INPUTS, SENTENCE


@pytest.mark.parametrize(
    ("task_name", "inputs", "field", "expected"),
    [
        ("sentiment", INPUTS["sentiment"], "label", "positive"),
        ("sentiment", {"text": "A tedious, clumsy waste of time."}, "label", "negative"),
        ("classification", {"image": COFFEE}, "label", "cup"),
        ("vqa", INPUTS["vqa"], "answer", "cat"),
    ],
)
def test_the_shipped_model_predicts_the_correct_label(link, task_name, inputs, field, expected):
    assert link.infer(task_name, **inputs, seed=1)["result"][field] == expected


def test_retrieval_matches_a_crop_to_its_original(link):
    matches = link.infer("retrieval", image=FOLDER / "cat-closeup.jpg", seed=1)["result"]["matches"]
    assert matches[0]["id"] == "cat.jpg"


def test_the_shipped_weights_total_at_most_80_mb_in_files_of_at_most_45_mb():
    sizes = [path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()]
    assert sum(sizes) <= 80e6
    assert max(sizes) <= 45e6


def measure_psnr(link, **options):
    result = link.infer("image", image=CAT, seed=1, **options)["result"]
    return compute_psnr(decode_result_image(result), decode_image(CAT.read_bytes()))


@pytest.mark.parametrize(("option", "values"), [("snr_db", (-6, 0, 10, 18)), ("rate", ("1/48", "1/16", "1/3"))])
def test_psnr_increases_with_snr_and_rate(link, option, values):
    psnr_values = [measure_psnr(link, **{option: value}) for value in values]
    assert psnr_values == sorted(psnr_values)


def test_psnr_exceeds_32_db_at_an_snr_of_10_db(link):
    assert measure_psnr(link, snr_db=10) > 32


@given(st.text(min_size=1, max_size=200))
@example("Dr. Nguyễn paid €1,234.56.\r\n\n\tfor (i = 0; i < n; ++i) { x[i] ^= 0x1F; }\n\nПривет 你好 🔬 " * 9)
def test_any_text_is_reconstructed_exactly_at_high_snr(link, text):
    assert link.infer("text", text, snr_db=18, seed=1)["result"]["text"] == text


@given(st.integers(1, 40), st.integers(1, 40))
def test_image_reconstruction_preserves_any_size(link, width, height):
    result = link.infer("image", image=Image.new("RGB", (width, height), "teal"))["result"]
    assert decode_result_image(result).shape == (height, width, 3)


@pytest.mark.parametrize(
    ("task_name", "inputs"),
    [("image", {"image": decode_image(CAT.read_bytes()).resize((250, 170))}), ("text", {"text": SENTENCE * 40})],
)
def test_tiling_does_not_change_the_result(link, monkeypatch, task_name, inputs):
    expected = link.infer(task_name, **inputs, snr_db=1, seed=1)["result"]
    monkeypatch.setattr(tiling, "MAX_TILE_CELL_COUNT", 49)
    assert_same_result(link.infer(task_name, **inputs, snr_db=1, seed=1)["result"], expected)


@pytest.mark.parametrize(("ending", "expected"), [("It is wonderful. ", "positive"), ("It is awful. ", "negative")])
def test_a_long_review_is_not_truncated(link, ending, expected):
    review = "The film was shown on a Tuesday. " * 70 + ending * 20
    assert link.infer("sentiment", review, channel="ideal")["result"]["label"] == expected
