"""The image codecs with their rate-distortion search, and the text codecs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semlink.baselines.image_codecs import HevcCodec, find_installed_codecs
from semlink.baselines.rate_search import RateDistortionSearch, decode_image_bitstream
from semlink.baselines.text_codecs import Utf8TextCodec, get_text_codec
from tests.helpers.assertions import compute_psnr
from tests.helpers.inputs import CAT

CODEC_CLASSES = find_installed_codecs()


@pytest.fixture(scope="module", params=[(32, 32), (1, 1), (5, 70), (150, 131)], ids=str)
def image(request):
    return Image.open(CAT).resize(request.param)


@pytest.fixture(scope="module", params=CODEC_CLASSES)
def codec_class(request):
    return CODEC_CLASSES[request.param]


@pytest.fixture(scope="module")
def search(image, codec_class):
    return RateDistortionSearch(image, codec_class())


@pytest.fixture(scope="module")
def bitstreams_by_budget(image, search):
    pixel_count = image.width * image.height
    return {budget: search.find_best_bitstream(budget) for budget in (400 + pixel_count // 3, 600 + pixel_count * 3)}


def test_bitstream_fits_the_budget(bitstreams_by_budget):
    for budget, bitstream in bitstreams_by_budget.items():
        assert bitstream.bit_length() <= budget


def test_image_decodes_from_bitstream_and_size_alone(image, codec_class, bitstreams_by_budget):
    reference = np.asarray(image) + 0.01  # The offset keeps the PSNR of a lossless result finite.
    low_budget_psnr, high_budget_psnr = (
        compute_psnr(decode_image_bitstream(bitstream, image.size, codec_class()), reference)
        for bitstream in bitstreams_by_budget.values()
    )
    assert high_budget_psnr >= max(low_budget_psnr - 0.5, 30)


def test_no_bitstream_fits_in_eight_bits(search):
    assert search.find_best_bitstream(8) is None


def test_large_image_is_downscaled_to_fit_a_small_budget():
    large_image = Image.open(CAT)
    codec = HevcCodec()
    bitstream = RateDistortionSearch(large_image, codec).find_best_bitstream(300)
    assert compute_psnr(decode_image_bitstream(bitstream, large_image.size, codec), large_image) > 19


@given(st.text())
def test_utf8_codec_is_lossless(text):
    codec = Utf8TextCodec()
    assert codec.decode(codec.encode(text)) == text


@given(st.text())
def test_rans_codec_is_lossless(link, text):
    codec = get_text_codec(link.model)
    assert codec.decode(codec.encode(text)) == text


def test_rans_bit_count_is_near_the_information_content(link):
    task = link.model.get_task("text")
    text = "The committee will vote on the proposal tomorrow. " * 5
    information_bits = -task.log_prior[task.tokenizer.encode(text).ids].sum().item() / np.log(2)
    assert get_text_codec(link.model).encode(text).bit_length() == pytest.approx(information_bits, rel=0.03)
