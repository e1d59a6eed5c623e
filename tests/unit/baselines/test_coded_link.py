"""The coded link and the ideal link, against closed forms and measured delivery rates."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from semlink.baselines.coded_link import CodedLink, CodingConstraints, IdealLink
from semlink.radio.settings import MODULATIONS, ChannelSettings

ADAPTATION_CHANNELS = [("awgn", -6), ("awgn", 10), ("rayleigh", 10)]
ADAPTATION_SYMBOL_COUNT = 256
ADAPTATION_MESSAGE_COUNT = 120


def compute_linear_utility(bit_counts):
    return bit_counts


def compute_awgn_capacity_bits(symbol_count, snr_db):
    return symbol_count * np.log2(1 + 10 ** (snr_db / 10))


def measure_delivery_rate(link, message_count):
    if not link.bit_count:
        return 0
    sent = [index * 7919 % 2**link.bit_count for index in range(message_count)]
    received = link.transmit(sent, list(range(message_count)))
    return np.mean([actual == expected for actual, expected in zip(received, sent, strict=True)])


@cache
def measure_link(channel, snr_db, constraints):
    """Return the link that link adaptation selects under `constraints`, and its delivery rate."""
    channel_settings = ChannelSettings(channel=channel, snr_db=snr_db)
    link = CodedLink(ADAPTATION_SYMBOL_COUNT, channel_settings, compute_linear_utility, constraints)
    return link, measure_delivery_rate(link, ADAPTATION_MESSAGE_COUNT)


@given(st.integers(1, 400), st.floats(-10, 25))
def test_ideal_link_bit_count_is_the_awgn_capacity(symbol_count, snr_db):
    link = IdealLink(symbol_count, ChannelSettings(snr_db=snr_db), compute_linear_utility)
    assert link.bit_count == pytest.approx(compute_awgn_capacity_bits(symbol_count, snr_db) - 0.5, abs=0.501)


@settings(max_examples=12)
@given(st.integers(1, 400), st.floats(-10, 25), st.sampled_from([None, *MODULATIONS]), st.sampled_from([None, 0.9]))
def test_coded_link_throughput_is_at_most_the_capacity(symbol_count, snr_db, modulation, code_rate):
    constraints = CodingConstraints(modulation=modulation, code_rate=code_rate)
    link = CodedLink(symbol_count, ChannelSettings(snr_db=snr_db), compute_linear_utility, constraints)
    assert link.bit_count * measure_delivery_rate(link, 6) <= compute_awgn_capacity_bits(symbol_count, snr_db)


@pytest.mark.parametrize(("channel", "snr_db"), ADAPTATION_CHANNELS)
def test_estimated_success_probability_matches_the_delivery_rate(channel, snr_db):
    link, delivery_rate = measure_link(channel, snr_db, CodingConstraints())
    assert delivery_rate == pytest.approx(link.success_probability, abs=0.1)


@pytest.mark.parametrize("code_rate_factor", [0.8, 1.25])
@pytest.mark.parametrize(("channel", "snr_db"), ADAPTATION_CHANNELS)
def test_selected_code_rate_nearly_maximizes_throughput(channel, snr_db, code_rate_factor):
    link, delivery_rate = measure_link(channel, snr_db, CodingConstraints())
    constraints = CodingConstraints(
        modulation=link.coding["modulation"].lower(), code_rate=link.coding["code_rate"] * code_rate_factor
    )
    other_link, other_delivery_rate = measure_link(channel, snr_db, constraints)
    assert other_link.bit_count * other_delivery_rate < 1.08 * link.bit_count * delivery_rate


def test_ideal_link_has_the_rayleigh_outage_probability():
    link = IdealLink(100, ChannelSettings(channel="rayleigh", snr_db=10), compute_linear_utility)
    success_probability = np.exp(-(2 ** (link.bit_count / 100) - 1) / 10)
    success_count = round(1000 * measure_delivery_rate(link, 1000))
    assert binomtest(success_count, 1000, success_probability).pvalue > 0.001


def test_message_longer_than_one_ldpc_block_is_delivered():
    constraints = CodingConstraints(modulation="64qam", code_rate=0.7)
    link = CodedLink(3000, ChannelSettings(snr_db=20), compute_linear_utility, constraints)
    bitstream = 2**link.bit_count - 3
    assert link.bit_count > 8448
    assert link.transmit([bitstream], [0]) == [bitstream]
