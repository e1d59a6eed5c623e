"""The QAM mapper and the channel codes, against Sionna used directly."""

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact
from sionna.phy import mapping
from sionna.phy.channel import AWGN
from sionna.phy.fec import ldpc, turbo

from semlink import Channel
from semlink.radio.modem import Modem, Qam
from semlink.radio.settings import MODULATIONS
from semlink.radio.signal import compute_energy

BLOCK_COUNT = 700
BLOCK_BIT_COUNT = 64
BLOCK_BIT_COUNT_WITH_CRC = 80


@pytest.fixture
def random_bits():
    return torch.randint(2, (3, 48), generator=torch.Generator().manual_seed(0)).float()


def create_sionna_code(code, bits_per_symbol):
    """Return an encoder and a decoder of rate 1/2."""
    if code == "ldpc":
        encoder = ldpc.LDPC5GEncoder(BLOCK_BIT_COUNT_WITH_CRC, 2 * BLOCK_BIT_COUNT_WITH_CRC, bits_per_symbol)
        return encoder, ldpc.LDPC5GDecoder(encoder, num_iter=64)
    encoder = turbo.TurboEncoder(constraint_length=4, rate=1 / 2, terminate=True)
    return encoder, turbo.TurboDecoder(encoder, num_iter=8)


@pytest.mark.parametrize("bits_per_symbol", [2, 4, 6, 8])
def test_qam_symbols_equal_sionnas(random_bits, bits_per_symbol):
    expected = mapping.Mapper("qam", bits_per_symbol)(random_bits)
    torch.testing.assert_close(Qam(bits_per_symbol).map_bits(random_bits), expected)


@pytest.mark.parametrize("bits_per_symbol", [2, 4, 6, 8])
def test_qam_llrs_equal_sionnas(random_bits, bits_per_symbol):
    qam = Qam(bits_per_symbol)
    received = Channel(channel="rayleigh", coherence=1)(qam.map_bits(random_bits), seed=0)
    expected = mapping.Demapper("app", "qam", bits_per_symbol)(received.symbols, 1 / received.snr)
    torch.testing.assert_close(qam.compute_llrs(received), expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("code", "symbol_count", "bits_per_symbol", "snr_db"), [("ldpc", 40, 4, 6.5), ("turbo", 84, 2, 1.5)]
)
def test_block_error_rate_equals_sionnas(code, symbol_count, bits_per_symbol, snr_db, monkeypatch):
    rng = np.random.default_rng(0)
    modem = Modem(BLOCK_BIT_COUNT, symbol_count, bits_per_symbol, code)
    sent_bits = rng.integers(2, size=(BLOCK_COUNT, BLOCK_BIT_COUNT), dtype=np.uint8)
    received = Channel(snr_db=snr_db)(modem.modulate(sent_bits), seed=0)
    decoded_bits, crc_passed = modem.decode(modem.compute_llrs(received))
    assert (decoded_bits == sent_bits)[crc_passed].all()

    encoder, decoder = create_sionna_code(code, bits_per_symbol)
    sionna_bits = torch.from_numpy(rng.integers(2, size=(BLOCK_COUNT, BLOCK_BIT_COUNT_WITH_CRC))).float()
    sionna_symbols = mapping.Mapper("qam", bits_per_symbol)(encoder(sionna_bits))
    assert sionna_symbols.shape[1] == symbol_count
    noise_power = 10 ** (-snr_db / 10)
    monkeypatch.setattr("sionna.phy.config.seed", 0)
    demapper = mapping.Demapper("app", "qam", bits_per_symbol)
    sionna_llrs = demapper(AWGN()(sionna_symbols, noise_power), torch.tensor(noise_power))

    error_counts = [int((~crc_passed).sum()), int((decoder(sionna_llrs) != sionna_bits).any(1).sum())]
    assert min(error_counts) > 70  # In the waterfall region, where a difference of 1/3 dB is detectable.
    assert fisher_exact([[count, BLOCK_COUNT - count] for count in error_counts]).pvalue > 0.01


@pytest.mark.parametrize("bits_per_symbol", MODULATIONS.values())
def test_scrambler_keeps_unit_power_for_all_zero_bits(bits_per_symbol):
    signal = Modem(1000, 3000, bits_per_symbol).modulate(np.zeros((1, 1000), np.uint8))
    assert compute_energy(signal).mean() == pytest.approx(1, abs=0.06)
