"""Noise and fading against closed forms."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import special, stats

from semlink import Channel
from semlink.radio.power_meter import PowerMeter
from semlink.radio.signal import compute_energy
from tests.helpers.signals import generate_qpsk


def draw_gains(batch_size, slot_count, **settings):
    return Channel(**settings).simulator.fading.gains(1, batch_size, 0, slot_count)[0, 0]


@pytest.mark.parametrize("snr_db", [-30, 0, 7.5, 40])
def test_noise_is_circular_white_gaussian_at_the_set_power(snr_db):
    sent = generate_qpsk(400_000)
    noise = (Channel(snr_db=snr_db)(sent, seed=1).symbols - sent).numpy()
    for part in (noise.real, noise.imag):
        assert 10 * np.log10(2 * np.mean(part**2)) == pytest.approx(-snr_db, abs=0.05)
        assert stats.kstest(part / math.sqrt(10 ** (-snr_db / 10) / 2), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise.real, noise.imag)[0, 1]) < 0.01
    assert abs(np.corrcoef(noise.real[1:], noise.real[:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("antennas", [1, 2, 4])
def test_snr_per_receive_antenna_is_independent_of_tx_antennas(antennas):
    meter = PowerMeter()
    Channel(channel="rayleigh", coherence=1, snr_db=5, tx_antennas=antennas, rx_antennas=2)(
        generate_qpsk(800_000), seed=1, meter=meter
    )
    assert meter.get_measurements()["snr_db"] == pytest.approx(5, abs=0.05)
    assert 10 * math.log10(meter.get_measurements()["noise_power"]) == pytest.approx(-5, abs=0.05)


def compute_fading_ber(snr, branch_count):
    """Maximum-ratio combining of Rayleigh branch_count, each at Eb/N0 = snr / 2."""
    p = (1 - math.sqrt(snr / (2 + snr))) / 2
    return p**branch_count * sum(math.comb(branch_count - 1 + k, k) * (1 - p) ** k for k in range(branch_count))


@pytest.mark.parametrize("snr_db", [0, 5, 10])
@pytest.mark.parametrize(
    ("settings", "closed_form"),
    [
        ({}, lambda snr: stats.norm.sf(math.sqrt(snr))),
        ({"channel": "rayleigh", "coherence": 1}, lambda snr: compute_fading_ber(snr, 1)),
        ({"channel": "rayleigh", "coherence": 1, "rx_antennas": 2}, lambda snr: compute_fading_ber(snr, 2)),
        (
            {"channel": "rayleigh", "coherence": 1, "tx_antennas": 2, "rx_antennas": 3, "equalizer": "zf"},
            lambda snr: compute_fading_ber(snr / 2, 2),
        ),
    ],
)
def test_qpsk_bit_error_rate_matches_closed_form(settings, closed_form, snr_db):
    sent = generate_qpsk(400_000)
    channel = Channel(snr_db=snr_db, **settings)
    received = channel(sent, seed=snr_db).symbols
    # One bit of each time slot: bits that share a fade are not independent trials.
    bit_errors = (received.real * sent.real < 0)[:: channel.settings.tx_antennas]
    low, high = stats.binom.interval(0.999, len(bit_errors), closed_form(10 ** (snr_db / 10)))
    assert low <= bit_errors.sum() <= high


@pytest.mark.parametrize("k_factor", [0, 1, 10])
def test_rician_has_unit_power_and_the_set_k_factor(k_factor):
    h = draw_gains(1, 400_000, channel="rician", k_factor=k_factor, coherence=1)[0]
    assert np.mean(np.abs(h) ** 2) == pytest.approx(1, abs=0.006)
    assert abs(h.mean()) ** 2 / h.var() == pytest.approx(k_factor, rel=0.015, abs=1e-4)
    assert (
        stats.kstest(np.abs(h), stats.rice(math.sqrt(2 * k_factor), scale=(2 + 2 * k_factor) ** -0.5).cdf).pvalue > 1e-3
    )


def test_fading_is_constant_for_the_coherence_length():
    snr = Channel(channel="rayleigh", coherence=5)(generate_qpsk(23), seed=1).snr
    assert snr.unique_consecutive(return_counts=True)[1].tolist() == [5, 5, 5, 5, 3]


def test_default_coherence_is_the_whole_message():
    snr = Channel(channel="rayleigh")(generate_qpsk(3, 100), seed=1).snr
    assert [len(row.unique()) for row in snr] == [1, 1, 1]


@pytest.fixture(scope="module")
def doppler_gains():
    return draw_gains(1000, 700, channel="rayleigh", doppler_hz=100, symbol_rate_hz=10_000)


@pytest.mark.parametrize("lag", [0, 10, 25, 38, 61, 112, 200])
def test_doppler_autocorrelation_follows_j0(doppler_gains, lag):
    autocorrelation = np.mean(doppler_gains[:, lag : lag + 500] * doppler_gains[:, :500].conj())
    assert abs(autocorrelation - special.j0(2 * np.pi * 0.01 * lag)) < 0.03


@pytest.mark.parametrize("profile", "abcde")
def test_tdl_has_unit_power_and_the_set_delay_spread(profile):
    h = draw_gains(8000, 8, channel=f"tdl-{profile}", delay_spread_s=300e-9, subcarriers=8, subcarrier_spacing_hz=15e3)
    assert np.mean(np.abs(h) ** 2) == pytest.approx(1, abs=0.04)
    # For a small step, |correlation|² = 1 − (2π Δf τ_rms)².
    correlation = np.corrcoef(h[:, 0].astype(complex), h[:, 1])[0, 1]
    assert math.sqrt(1 - abs(correlation) ** 2) / (2 * np.pi * 15e3) == pytest.approx(300e-9, rel=0.1)


def test_tdl_autocorrelation_follows_j0():
    h = draw_gains(4000, 21, channel="tdl-a", doppler_hz=300, subcarriers=1, subcarrier_spacing_hz=15e3)
    assert abs(np.mean(h[:, 12] * h[:, 0].conj()) - special.j0(2 * np.pi * 300 * 12 / 15e3)) < 0.05


def test_concurrent_tdl_calls_use_their_own_seeds(monkeypatch):
    from semlink.radio.tdl import TDL

    channel = Channel(channel="tdl-a")
    sent = generate_qpsk(64)
    expected = [channel(sent, seed=seed) for seed in range(2)]
    barrier = threading.Barrier(2, timeout=60)
    draw_taps = TDL.__call__

    def draw_taps_together(*arguments):
        barrier.wait()
        return draw_taps(*arguments)

    monkeypatch.setattr(TDL, "__call__", draw_taps_together)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda seed: channel(sent, seed=seed), range(2))), expected)


def test_snr_trace_is_replayed_in_a_loop():
    snr = Channel(channel="trace", trace_snr_db=[0, 20], coherence=2)(generate_qpsk(6), seed=1).snr
    assert snr.tolist() == pytest.approx([1, 1, 100, 100, 1, 1], rel=1e-5)


def test_fixed_h_is_not_normalized():
    h = torch.tensor([[1, 2j], [3, -1], [0.5, 0]])
    sent = generate_qpsk(10)
    y = Channel(channel="fixed", h=h, snr_db=100).propagate(sent, seed=1)
    torch.testing.assert_close(y, sent.view(5, 2) @ h.T / math.sqrt(2), atol=1e-4, rtol=0)


def test_snr_trace_scales_the_noise_and_not_the_signal():
    sent = generate_qpsk(100_000)
    error = compute_energy(Channel(trace_snr_db=[30, 0], csi="none")(sent, seed=1).symbols - sent)
    assert error.view(-1, 2).mean(0).tolist() == pytest.approx([0.001, 1], rel=0.02)
