"""The LMMSE and zero-forcing equalizers, and channel estimation."""

import math

import numpy as np
import pytest
import torch

from semlink import Channel
from semlink.radio.equalizers import EQUALIZERS
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import compute_energy
from tests.helpers.signals import CHANNEL_CASES, MIMO, generate_qpsk


@pytest.mark.parametrize(
    ("rx", "tx", "name"),
    [(1, 1, "lmmse"), (3, 1, "zf"), (2, 2, "lmmse"), (4, 4, "lmmse"), (2, 3, "lmmse"), (4, 4, "zf")],
)
@pytest.mark.parametrize("noise_power", [1e-5, 0.1, 100])
def test_equalizers_match_sionna(rx, tx, name, noise_power):
    from sionna.phy import mimo

    rng = torch.Generator().manual_seed(1)
    h, y = (torch.randn(shape, dtype=torch.complex64, generator=rng) for shape in [(300, rx, tx), (300, rx)])
    covariance = noise_power * torch.eye(rx, dtype=torch.complex128)
    expected_symbols, expected_noise_power = getattr(mimo, f"{name}_equalizer")(
        y.cdouble(), h.cdouble(), covariance, precision="double"
    )
    gains, received = (np.ascontiguousarray(part.movedim(0, -1).unsqueeze(-2).numpy()) for part in (h, y))
    symbols, snr = EQUALIZERS[name](gains, received, np.float32([[noise_power]]))
    np.testing.assert_allclose(symbols.reshape(300, tx), expected_symbols.numpy(), rtol=1e-5)
    np.testing.assert_allclose(1 / snr.reshape(300, tx), expected_noise_power.numpy(), rtol=1e-5)


@pytest.mark.parametrize("settings", CHANNEL_CASES, ids=str)
def test_reported_snr_matches_the_error_power(settings):
    sent = generate_qpsk(1500, 49)
    received = Channel(ChannelSettings(snr_db=8), **settings)(sent, seed=3)
    tolerance = 0.12 if settings["channel"] == "rician" else 0.05  # The estimator does not know the line of sight.
    assert (compute_energy(received.symbols - sent) * received.snr).mean() == pytest.approx(1, abs=tolerance)


def test_worse_csi_raises_the_bit_error_rate():
    sent = generate_qpsk(2000, 20)
    errors = []
    for csi in ({}, {"csi": "pilots", "pilots": 8}, {"csi": "pilots", "pilots": 1}, {"csi": "none"}):
        received = Channel(channel="rayleigh", snr_db=5, **csi)(sent, seed=1).symbols
        errors.append(float((received.real * sent.real < 0).float().mean()))
    assert errors == sorted(set(errors))
    assert errors[-1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    "settings",
    [
        {"h": [[10]], "snr_db": -10},
        {"h": [[0.1]], "snr_db": 20},
        {"h": [[5], [0.2]], "snr_db": -10},
        {"h": [[3, 1], ["0.5j", -2]], "snr_db": -5, "equalizer": "zf"},
        {"h": np.ones((4, 4)), "snr_db": 0},
        {"trace_gain": [10, 3, 0.1], "snr_db": -10},
        {"channel": "rician", "k_factor": 10, "tx_antennas": 4, "rx_antennas": 4, "snr_db": 0},
        {"channel": "tdl-e", "delay_spread_s": 1e-6, "subcarriers": 24, "snr_db": 20, **MIMO},
    ],
    ids=lambda settings: " ".join(str(settings).split()),
)
def test_pilots_give_unbiased_symbols_at_the_reported_snr(settings):
    sent = generate_qpsk(1500, 48)
    symbols, snr = Channel(csi="pilots", **settings)(sent, seed=2)
    assert complex((symbols * sent.conj() * snr).sum() / snr.sum()) == pytest.approx(1, abs=0.04)
    assert 10 * math.log10((compute_energy(symbols - sent) * snr).mean()) == pytest.approx(0, abs=0.3)


def test_channel_estimate_depends_only_on_the_received_snr():
    sent = generate_qpsk(8, 20)
    h = np.array([[1, 0.5j], [0.2, -1]])
    expected = Channel(h=h, snr_db=10, csi="pilots")(sent, seed=1)
    actual = Channel(h=10 * h, snr_db=-10, csi="pilots")(sent, seed=1)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
