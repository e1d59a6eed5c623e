"""Frames as recordings: the header, the SNR and the amplitude."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semlink import Channel
from semlink.client.base import make_request
from semlink.errors import InputError
from semlink.inference.frame_files import read_frame, write_frame
from semlink.radio.scaling import estimate_gain
from semlink.radio.signal import compute_energy, normalize_power
from semlink.schemas.frames import FrameHeader
from tests.helpers.signals import MIMO_FADING, apply_channel, generate_gaussian


@pytest.fixture
def frame_symbols(tmp_path):
    """The symbols of the frame `sent` in `tmp_path`."""
    symbols = normalize_power(torch.from_numpy(generate_gaussian(4000)))
    write_frame(tmp_path / "sent", FrameHeader("sentiment", 2, (), "sha256:0"), symbols)
    return symbols


def assert_snr_is_unknown(path, header_path):
    with pytest.raises(InputError) as raised:
        read_frame(path, header_path, None)
    assert raised.value.code == "missing_snr"
    assert raised.value.parameter == "snr_db"


def test_snr_is_read_from_the_sidecar(tmp_path, frame_symbols):
    apply_channel(tmp_path / "sent", tmp_path / "received.npy", trace_snr_db=[0, 10])
    _, received = read_frame(tmp_path / "received.npy", tmp_path / "sent", None)
    assert received.snr.tolist() == pytest.approx([1, 10] * (len(frame_symbols) // 2))


def test_sidecar_of_an_overwritten_recording_is_not_used(tmp_path, frame_symbols):
    apply_channel(tmp_path / "sent", tmp_path / "received.npy", trace_snr_db=[0, 10])
    apply_channel(tmp_path / "sent", tmp_path / "received.npy", snr_db=0)
    assert_snr_is_unknown(tmp_path / "received.npy", tmp_path / "sent")


def test_snr_is_unknown_after_two_channel_passes(tmp_path, frame_symbols):
    apply_channel(tmp_path / "sent", tmp_path / "once", snr_db=0)
    apply_channel(tmp_path / "once", tmp_path / "twice", snr_db=30)
    assert_snr_is_unknown(tmp_path / "twice", tmp_path / "sent")


def test_frame_is_written_in_format_1(tmp_path, frame_symbols):
    assert json.loads((tmp_path / "sent.sigmf-meta").read_text())["global"]["semlink:frame"]["format"] == 1


@pytest.fixture
def text_frame(tmp_path, link):
    """The frame `sent` in `tmp_path`."""
    frame = link.encode("text", make_request(text="Over the air."))
    write_frame(tmp_path / "sent", frame.header, frame.symbols)
    return frame


def test_capture_decodes_with_the_transmitters_header(tmp_path, link, text_frame):
    np.save(tmp_path / "capture.npy", text_frame.symbols.numpy())
    decoded = link.receiver.decode(*read_frame(tmp_path / "capture.npy", tmp_path / "sent", 20))
    assert decoded.result == {"text": "Over the air."}


def test_truncated_capture_is_rejected(tmp_path, link, text_frame):
    np.save(tmp_path / "capture.npy", text_frame.symbols.numpy()[1:])
    with pytest.raises(InputError, match=f"{len(text_frame.symbols)} symbols"):
        link.receiver.decode(*read_frame(tmp_path / "capture.npy", tmp_path / "sent", 20))


@pytest.mark.parametrize("amplitude", [1e-4, 0.5, 0.8, 3e4])
@pytest.mark.parametrize("snr_db", [0, 18])
def test_capture_is_rescaled_to_the_transmitted_amplitude(tmp_path, frame_symbols, amplitude, snr_db):
    expected = Channel(snr_db=snr_db)(frame_symbols, seed=1).symbols
    np.save(tmp_path / "capture.npy", amplitude * expected.numpy())
    _, received = read_frame(tmp_path / "capture.npy", tmp_path / "sent", snr_db)
    torch.testing.assert_close(received.symbols, expected, rtol=0.03, atol=0)


@given(symbol_count=st.integers(1, 4000), snr_db=st.floats(-10, 40), seed=st.integers(0, 1000))
def test_capture_at_the_transmitted_amplitude_has_gain_1(symbol_count, snr_db, seed):
    symbols, snr = Channel(snr_db=snr_db)(normalize_power(torch.from_numpy(generate_gaussian(symbol_count))), seed=seed)
    assert estimate_gain(float(compute_energy(symbols).mean()), float(snr[0]), symbol_count) == 1


def test_scaled_channel_output_is_restored_from_its_recorded_power(tmp_path, frame_symbols):
    apply_channel(tmp_path / "sent", tmp_path / "out.npy", **MIMO_FADING)
    expected = np.load(tmp_path / "out.npy")
    np.save(tmp_path / "out.npy", expected / 4)
    np.testing.assert_allclose(read_frame(tmp_path / "out.npy", tmp_path / "sent", None)[1].symbols, expected, 1e-5)


def test_low_input_power_lowers_the_snr(tmp_path, frame_symbols):
    np.save(tmp_path / "weak.npy", frame_symbols.numpy() / 10)
    apply_channel(tmp_path / "weak.npy", tmp_path / "out", snr_db=30)
    _, (symbols, snr) = read_frame(tmp_path / "out", tmp_path / "sent", None)
    assert float(snr[0]) == pytest.approx(10, rel=1e-3)
    assert float(compute_energy(symbols - frame_symbols).mean()) == pytest.approx(0.1, rel=0.1)


def test_untagged_snr_file_is_read_as_linear_without_rescaling(tmp_path, frame_symbols):
    np.save(tmp_path / "out.npy", 2 * frame_symbols.numpy())
    np.save(tmp_path / "out.snr.npy", np.full(len(frame_symbols), 8, np.float32))
    _, (symbols, snr) = read_frame(tmp_path / "out.npy", tmp_path / "sent", None)
    assert torch.equal(symbols, 2 * frame_symbols)
    assert (snr == 8).all()
