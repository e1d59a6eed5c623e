"""Effective SNRs, MCS selection, and the transport-block codec."""

import math

import numpy as np
import pytest
import torch
from scipy import special

from semlink import Channel
from semlink.radio.effective_snr import (
    estimate_ergodic_snr_db,
    estimate_nominal_snr_db,
    probe_symbol_snr,
    sample_symbol_snr,
)
from semlink.radio.link_adaptation import select_mcs_by_utility
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import Received
from semlink.radio.transport_blocks import Mcs, TransportBlockCodec, TransportBlockLayout, segment_file


def select_for_throughput(snr_db, symbol_count=500, **constraints):
    symbol_snr = probe_symbol_snr(Channel(snr_db=snr_db).simulator, symbol_count)
    return select_mcs_by_utility(symbol_snr, symbol_count, lambda bit_counts: bit_counts, **constraints)


@pytest.mark.parametrize(
    ("settings", "expected_db"),
    [
        ({"snr_db": 7}, 7),
        ({"channel": "ideal"}, 100),
        ({"channel": "rayleigh", "snr_db": 7, "rx_antennas": 10}, 14),
        ({"h": [[10]], "snr_db": 7}, 27),
        ({"trace_snr_db": [0, 10]}, 5),
        ({"snr_db": 30, "qam": 16}, 10 * math.log10(16)),
    ],
    ids=str,
)
def test_nominal_snr_has_the_values_used_in_training(settings, expected_db):
    assert estimate_nominal_snr_db(ChannelSettings(**settings)) == pytest.approx(expected_db)


def test_ergodic_snr_matches_the_rayleigh_closed_form():
    capacity = math.exp(1 / 10) * special.exp1(1 / 10)
    actual_db = estimate_ergodic_snr_db(ChannelSettings(channel="rayleigh", coherence=1, snr_db=10))
    assert actual_db == pytest.approx(10 * math.log10(math.expm1(capacity)), abs=0.15)


def test_sampled_snr_is_that_of_a_transmission_with_the_same_seed():
    channel = Channel(channel="rayleigh", coherence=3, csi="pilots")
    expected = channel(torch.zeros(2, 20, dtype=torch.complex64), seed=7).snr
    np.testing.assert_array_equal(sample_symbol_snr(channel.simulator, 2, 20, seed=7), expected)


@pytest.mark.parametrize("snr_db", [-5, 5, 15])
def test_utility_selection_is_between_half_of_capacity_and_capacity(snr_db):
    capacity_bits = 500 * math.log2(1 + 10 ** (snr_db / 10))
    assert capacity_bits / 2 < select_for_throughput(snr_db).layout.bit_count < capacity_bits


def test_utility_selection_obeys_a_fixed_mcs():
    selection = select_for_throughput(15, modulation="16qam", code_rate=0.5)
    assert selection.mcs == Mcs(bits_per_symbol=4, code_rate=0.5)
    assert selection.layout.bit_count == 500 * 4 // 2 - 16


def test_utility_selection_is_empty_when_no_block_can_be_decoded():
    assert select_for_throughput(-30, symbol_count=20).layout.bit_count == 0


@pytest.mark.parametrize("file_bytes", [1, 474, 475, 100_000])
def test_segmentation_holds_the_file_in_the_fewest_blocks(file_bytes):
    layout = segment_file(file_bytes, Mcs(2, 0.5))
    assert layout.bit_count >= 8 * file_bytes
    assert layout.block_count == math.ceil(file_bytes / 474)


def test_interleaving_spreads_an_erasure_burst_over_all_blocks():
    codec = TransportBlockCodec(TransportBlockLayout(4, 64, block_symbol_count=100, bits_per_symbol=2))
    bits = np.random.default_rng(0).integers(2, size=(4, 64), dtype=np.uint8)
    received = Received.from_noiseless(codec.encode_blocks(bits))
    received.symbols[100:200] = 0  # As long as one whole block.
    received.snr[100:200] = 0
    decoded_bits, crc_passed = codec.decode_blocks(codec.compute_llrs(received))
    assert crc_passed.all()
    np.testing.assert_array_equal(decoded_bits, bits)
