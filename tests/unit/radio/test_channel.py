"""`Channel` as a PyTorch module: chunking, gradients, seeds, impairments and input validation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semlink import Channel
from semlink.errors import InputError
from semlink.radio.power_meter import PowerMeter
from semlink.radio.signal import compute_energy
from tests.helpers.signals import CHANNEL_CASES, generate_qpsk


@given(
    st.sampled_from(CHANNEL_CASES),
    st.integers(1, 5000),
    st.lists(st.integers(0, 5000), max_size=4),
    st.integers(0, 2**63 - 1),
)
def test_output_is_independent_of_chunking(settings, length, split_indices, seed):
    channel = Channel(**settings)
    sent = generate_qpsk(length)
    chunks = channel.simulator.align_to_slots(np.split(sent.numpy(), sorted(split_indices)))
    outputs = [channel(torch.from_numpy(chunk), seed=seed, offset=offset) for offset, chunk in chunks]
    for expected, chunk_outputs in zip(channel(sent, seed=seed), zip(*outputs, strict=True), strict=True):
        torch.testing.assert_close(torch.cat(chunk_outputs), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("settings", [*CHANNEL_CASES, {"clip_db": 0.5}, {"csi": "none", "channel": "rician"}], ids=str)
def test_gradients_match_finite_differences(settings):
    channel = Channel(**settings)
    sent = (1.5 * generate_qpsk(2, 11)).requires_grad_()
    step = 0.01 * generate_qpsk(2, 11, seed=1)
    probe = generate_qpsk(2, 11, seed=2)

    def compute_loss(signal):
        return (channel(signal, seed=1).symbols * probe).real.sum()

    compute_loss(sent).backward()
    expected = (compute_loss(sent + step) - compute_loss(sent - step)).item() / 2
    assert (sent.grad.conj() * step).real.sum().item() == pytest.approx(expected, abs=2e-4)


def test_default_seed_comes_from_the_torch_generator():
    channel = Channel()
    sent = generate_qpsk(2, 100)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        first = channel(sent)
        second = channel(sent)
        torch.manual_seed(1)
        repeated = channel(sent)
    assert torch.equal(repeated.symbols, first.symbols)
    assert not torch.equal(first.symbols, second.symbols)


def test_each_row_has_its_own_snr():
    sent = generate_qpsk(2, 50_000)
    received = Channel()(sent, torch.tensor([0.0, 20.0]), seed=1)
    assert compute_energy(received.symbols - sent).mean(1).tolist() == pytest.approx([1, 0.01], rel=0.02)


@pytest.mark.parametrize("order", [4, 16, 256])
def test_quantization_selects_the_nearest_sionna_qam_point(order):
    from sionna.phy.mapping import qam

    points = torch.as_tensor(qam(int(math.log2(order))), dtype=torch.complex64)
    sent = torch.randn(2000, dtype=torch.complex64, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(
        Channel(channel="ideal", qam=order)(sent).symbols, points[(sent[:, None] - points).abs().argmin(1)]
    )


def test_clipping_limits_the_peak_and_preserves_the_phase():
    meter = PowerMeter()
    sent = torch.tensor([4j, 1, -1, 1j])
    torch.testing.assert_close(
        Channel(channel="ideal", clip_db=10 * math.log10(4))(sent, meter=meter).symbols, torch.tensor([2j, 1, -1, 1j])
    )
    report = meter.get_measurements()
    assert report.pop("snr_db") is None
    assert report == pytest.approx(
        {"input_power": 19 / 4, "transmit_power": 7 / 4, "papr_db": 3.5902, "noise_power": 0}, rel=1e-4
    )


@pytest.mark.parametrize(
    ("signal", "message"),
    [
        ([1j, math.nan], "NaN"),
        ([complex(0, -math.inf)], "infinite"),
        (torch.zeros(0, dtype=torch.complex64), "empty"),
        ([1.0], "complex"),
    ],
)
def test_invalid_signal_is_rejected(signal, message):
    with pytest.raises(InputError, match=message):
        Channel()(torch.as_tensor(signal))


@pytest.mark.parametrize("convert", [torch.tensor, np.array, np.uint64])
def test_seed_and_offset_may_be_scalar_arrays(convert):
    channel = Channel(channel="rayleigh", coherence=2)
    actual = channel(generate_qpsk(8), seed=convert(7), offset=convert(3))
    torch.testing.assert_close(actual, channel(generate_qpsk(8), seed=7, offset=3), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["seed", "offset"])
@pytest.mark.parametrize("value", [1.5, "7", -1, 2**63, torch.tensor([1, 2])], ids=str)
def test_invalid_seed_or_offset_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        Channel()(generate_qpsk(8), **{name: value})
