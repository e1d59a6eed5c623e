"""Rate "auto", on synthetic curves and on the shipped model's."""

import pytest

from semlink import Link
from semlink.errors import InputError
from semlink.inference.rate_control import select_rate
from semlink.radio.settings import ChannelSettings
from semlink.schemas.curves import Curves
from tests.helpers.inputs import CAT, SENTENCE

AXES = {"metric": "psnr", "rates": [1, 64], "snr_db": [-40, 40]}
# The quality is snr_db + log2(rate) for small sources, and 1 more for large ones.
CURVE_SETS = [
    Curves(**AXES, size=1000, values=[[-40, 40], [-34, 46]]),
    Curves(**AXES, size=10**6, values=[[-39, 41], [-33, 47]]),
]


def select_rate_at_10_db(quality, source_size=900, **settings):
    return select_rate(CURVE_SETS, source_size, ChannelSettings(snr_db=10, **settings), quality, is_integer=True)


@pytest.mark.parametrize(
    ("quality", "expected_rate", "is_reachable"), [(5, 1, True), (13, 8, True), (13.01, 9, True), (16.1, 64, False)]
)
def test_lowest_rate_that_reaches_the_quality_is_selected(quality, expected_rate, is_reachable):
    rate, report = select_rate_at_10_db(quality)
    assert rate == expected_rate
    assert report["reachable"] is is_reachable


def test_curves_of_the_nearest_source_size_are_used():
    rate, report = select_rate_at_10_db(13, source_size=10**5)
    assert rate == 4
    assert report["reachable"]


def test_rayleigh_fading_requires_a_higher_rate():
    rate, _ = select_rate_at_10_db(13, channel="rayleigh")
    assert 8 * 2**1.5 < rate <= 64  # Its mean SNR in dB is 2.5 lower.


@pytest.mark.parametrize(
    ("snr_db", "expected_rates", "is_reachable"), [(18, [4], True), (6, range(5, 16), True), (-6, [16], False)]
)
def test_auto_rate_increases_as_the_snr_decreases(link, snr_db, expected_rates, is_reachable):
    report = link.infer("text", SENTENCE, rate="auto", quality=0.98, snr_db=snr_db, seed=1)["link"]
    assert report["rate"] in expected_rates
    assert report["auto"]["reachable"] is is_reachable


def test_auto_rate_is_rejected_for_a_component():
    extended_link = Link()
    extended_link.install("classes-60")
    with pytest.raises(InputError, match="no measured curves"):
        extended_link.infer("classification", image=CAT, rate="auto", quality=0.8)
