"""Applying a channel to .npy and SigMF recordings."""

import json

import numpy as np
import pytest
import sigmf
import torch

from semlink import Channel
from semlink.errors import InputError
from semlink.io.recordings import CHUNK_SAMPLE_COUNT
from tests.helpers.signals import FILE_SEED, MIMO_FADING, apply_channel, generate_gaussian


@pytest.fixture
def multi_chunk_signal(tmp_path):
    """The samples of `in.npy` in `tmp_path`, which have power 2."""
    samples = generate_gaussian(2 * CHUNK_SAMPLE_COUNT + 1)
    np.save(tmp_path / "in.npy", samples)
    return samples


def test_streamed_file_equals_a_single_call_without_rescaling(tmp_path, multi_chunk_signal):
    report = apply_channel(tmp_path / "in.npy", tmp_path / "out.npy", **MIMO_FADING)
    symbols, snr = Channel(**MIMO_FADING)(torch.from_numpy(multi_chunk_signal), seed=FILE_SEED)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), symbols, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(np.load(tmp_path / "out.snr.npy"), snr, rtol=1e-3)
    assert report["measured"]["input_power"] == pytest.approx(2, rel=0.01)
    assert report["measured"]["snr_db"] == pytest.approx(12, abs=0.1)


def test_normalized_signal_is_received_at_the_set_snr(tmp_path, multi_chunk_signal):
    report = apply_channel(tmp_path / "in.npy", tmp_path / "out.npy", normalize=True, snr_db=9)
    assert report["measured"]["snr_db"] == pytest.approx(9, abs=0.05)


@pytest.mark.parametrize("convert_layout", [np.asfortranarray, lambda array: array.astype(">c16")])
def test_npy_layout_does_not_change_the_samples(tmp_path, convert_layout):
    np.save(tmp_path / "in.npy", convert_layout(generate_gaussian(4, 5)))
    apply_channel(tmp_path / "in.npy", tmp_path / "out.npy", channel="ideal")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), generate_gaussian(4, 5))


@pytest.mark.parametrize("name", ["out.sigmf-meta", "out.sigmf", "out.sigmf.gz", "out.sigmf.xz", "out.sigmf.zip"])
def test_sigmf_output_is_valid_and_preserves_metadata(tmp_path, name):
    np.array([16384, 0, 0, -8192], "<i2").tofile(tmp_path / "in.sigmf-data")
    recording = sigmf.SigMFFile(
        data_file=tmp_path / "in.sigmf-data", global_info={"core:datatype": "ci16_le", "core:sample_rate": 1e6}
    )
    recording.add_capture(0, {"core:frequency": 9e8})
    recording.tofile(tmp_path / "in")
    apply_channel(tmp_path / "in.sigmf-meta", tmp_path / name, channel="ideal")
    written = sigmf.sigmffile.fromfile(tmp_path / name)
    written.validate()
    assert written.read_samples().tolist() == [0.5, -0.25j]
    assert written.get_global_field("core:sample_rate") == 1e6
    assert written.get_captures()[0]["core:frequency"] == 9e8


def write_sigmf_pair(directory, sample_rate):
    generate_gaussian(200).tofile(directory / "in.sigmf-data")
    fields = {"core:datatype": "cf32_le", "core:version": "1.2.0", "core:offset": 5000, "core:sample_rate": sample_rate}
    annotations = [{"core:sample_start": start} for start in (5100, 5050)]
    path = directory / "in.sigmf-meta"
    path.write_text(json.dumps({"global": fields, "captures": [], "annotations": annotations}))
    return path


def test_sigmf_sample_rate_sets_the_doppler_symbol_rate(tmp_path):
    report = apply_channel(write_sigmf_pair(tmp_path, 1e6), tmp_path / "out", channel="rayleigh", doppler_hz=9)
    assert report["symbol_rate_hz"] == 1e6


def test_invalid_sigmf_sample_rate_is_rejected(tmp_path):
    with pytest.raises(InputError, match="sample_rate"):
        apply_channel(write_sigmf_pair(tmp_path, "fast"), tmp_path / "out")


def test_raw_output_has_a_column_for_each_antenna(tmp_path):
    np.save(tmp_path / "in.npy", generate_gaussian(7))
    apply_channel(tmp_path / "in.npy", tmp_path / "out.npy", raw=True, channel="fixed", h=[[1], [2j]], snr_db=100)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), generate_gaussian(7)[:, None] * [1, 2j], atol=1e-4)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.append(generate_gaussian(CHUNK_SAMPLE_COUNT + 5), np.nan), "NaN"),
        (generate_gaussian(0), "empty"),
        (np.ones(4), "real samples"),
        (np.array([{}]), "cannot read"),
    ],
)
def test_invalid_input_is_rejected_and_preserves_the_existing_output(tmp_path, array, message):
    np.save(tmp_path / "in.npy", array)
    (tmp_path / "out.npy").write_text("earlier")
    with pytest.raises(InputError, match=message):
        apply_channel(tmp_path / "in.npy", tmp_path / "out.npy", channel="rayleigh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "out.npy"]
    assert (tmp_path / "out.npy").read_text() == "earlier"
