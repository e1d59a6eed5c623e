"""The digital baseline for a single sample."""

import pytest
from PIL import Image

from semlink.baselines.coded_link import CodingConstraints
from semlink.baselines.digital_link import MAX_SYMBOL_COUNT, transmit_sample
from semlink.baselines.text_codecs import Utf8TextCodec
from semlink.errors import TooLargeError
from semlink.radio.settings import ChannelSettings
from semlink.tasks.base import Sample
from tests.helpers.assertions import compute_psnr
from tests.helpers.inputs import CAT

QUESTION = "Why?"


@pytest.fixture(scope="module")
def sample():
    return Sample(text=QUESTION, image=Image.open(CAT).resize((32, 32)))


def transmit_with_fixed_mcs(sample, symbol_count, snr_db=20):
    """QPSK at code rate 1/2 sends one bit per symbol, including the 16-bit CRC."""
    constraints = CodingConstraints(modulation="qpsk", code_rate=1 / 2)
    return transmit_sample(sample, Utf8TextCodec(), symbol_count, ChannelSettings(snr_db=snr_db), constraints, seed=0)


def test_question_and_image_are_delivered(sample):
    transmission = transmit_with_fixed_mcs(sample, 1024)
    assert transmission.loss_reason is None
    assert transmission.sample.text == QUESTION
    assert compute_psnr(transmission.sample.image, sample.image) > 25


def test_question_is_delivered_without_an_image_that_does_not_fit(sample):
    transmission = transmit_with_fixed_mcs(sample, 70)
    assert transmission.sample.text == QUESTION
    assert "only the text fits" in transmission.loss_reason


def test_question_that_does_not_fit_is_lost(sample):
    transmission = transmit_with_fixed_mcs(sample, 40)
    assert transmission.sample is None
    assert "does not fit" in transmission.loss_reason


def test_message_is_lost_when_its_crc_fails(sample):
    transmission = transmit_with_fixed_mcs(sample, 1024, snr_db=-10)
    assert transmission.sample is None
    assert "CRC" in transmission.loss_reason


def test_symbol_count_above_the_limit_is_rejected(sample):
    with pytest.raises(TooLargeError, match=f"{MAX_SYMBOL_COUNT + 1:,} symbols"):
        transmit_with_fixed_mcs(sample, MAX_SYMBOL_COUNT + 1)
