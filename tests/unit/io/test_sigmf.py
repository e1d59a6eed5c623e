"""SigMF fields that move samples or change their meaning, in file pairs and in archives."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import sigmf
import torch
from hypothesis import given
from hypothesis import strategies as st

from semlink import Channel
from semlink.errors import InputError
from semlink.inference.frame_files import read_frame, write_frame
from semlink.io.recordings import open_recording
from semlink.schemas.frames import FrameHeader
from tests.helpers.signals import FILE_SEED, apply_channel

SAMPLES = np.exp(1j * np.arange(40)).astype("<c8")
ARCHIVE_SUFFIXES = {"tar": ".sigmf", "gztar": ".sigmf.gz", "xztar": ".sigmf.xz", "zip": ".sigmf.zip"}
CONTAINERS = [None, *ARCHIVE_SUFFIXES]


def write_pair(directory, fields=None, captures=None, dataset=None, name="capture", **sections):
    directory.mkdir(exist_ok=True)
    fields = {"core:datatype": "cf32_le", "core:version": "1.2.0"} | (fields or {})
    captures = [{"core:sample_start": 0}] if captures is None else captures
    path = directory / f"{name}.sigmf-meta"
    path.write_text(json.dumps({"global": fields, "captures": captures, "annotations": []} | sections))
    data_path = directory / fields.get("core:dataset", f"{name}.sigmf-data")
    data_path.write_bytes(SAMPLES.tobytes() if dataset is None else dataset)
    return path


def pack_recording(path, archive_format):
    """Return an archive of the directory that holds `path`, or `path` itself for the format None."""
    if archive_format is None:
        return path
    directory = path.parent
    archive = shutil.make_archive(directory, archive_format, directory.parent, directory.name)
    return shutil.move(archive, directory.with_suffix(ARCHIVE_SUFFIXES[archive_format]))


def read_samples(path):
    return np.concatenate(list(open_recording(path).iter_chunks()))


@pytest.mark.parametrize("component", ["f32", "f64", "i32", "i16", "u32", "u16", "i8", "u8"])
@pytest.mark.parametrize(("suffix", "byte_order"), [("_le", "<"), ("_be", ">")])
def test_every_datatype_is_decoded(tmp_path, component, suffix, byte_order):
    bit_count = int(component[1:])
    values = np.array([0.5, -0.25, -1, 0])
    zero_level = 1 if component[0] == "u" else 0
    stored = values if component[0] == "f" else (values + zero_level) * 2 ** (bit_count - 1)
    datatype = f"c{component}{suffix}" if bit_count > 8 else f"c{component}"
    dataset = stored.astype(f"{byte_order}{component[0]}{bit_count // 8}").tobytes()
    path = write_pair(tmp_path, {"core:datatype": datatype}, dataset=dataset)
    assert read_samples(path).tolist() == sigmf.fromfile(path).read_samples().tolist() == [0.5 - 0.25j, -1]


@given(
    header_sizes=st.dictionaries(st.integers(0, 39), st.integers(0, 20), max_size=4),
    trailing_bytes=st.integers(0, 20),
    offset=st.sampled_from([0, 1000]),
    dataset_fields=st.sampled_from([{}, {"core:dataset": "capture.bin"}]),
    container=st.sampled_from(CONTAINERS),
    start=st.integers(0, 39),
)
def test_headers_and_trailers_are_skipped(
    tmp_path_factory, header_sizes, trailing_bytes, offset, dataset_fields, container, start
):
    header_sizes = dict(sorted(({0: 8} | header_sizes).items()))
    dataset = b"".join(b"h" * header_sizes.get(index, 0) + sample.tobytes() for index, sample in enumerate(SAMPLES))
    dataset += b"t" * trailing_bytes
    fields = {"core:trailing_bytes": trailing_bytes, "core:offset": offset}
    fields["core:sha512"] = hashlib.sha512(dataset).hexdigest()
    captures = [
        {"core:sample_start": offset + index, "core:header_bytes": size} for index, size in header_sizes.items()
    ]
    path = write_pair(tmp_path_factory.mktemp("sigmf") / "pair", fields | dataset_fields, captures, dataset)
    recording = open_recording(pack_recording(path, container))
    np.testing.assert_array_equal(recording.read_samples(start, len(recording) - start), SAMPLES[start:])


@pytest.mark.parametrize("container", [None, "tar", "zip"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"core:num_channels": 2}, "2 channels"),
        ({"core:sha512": "0" * 128}, "core:sha512"),
        ({"core:datatype": "cq12_le"}, "core:datatype"),
        ({"core:datatype": "rf32_le"}, "real samples"),
        ({"core:trailing_bytes": 3}, "integer number"),
        ({"core:datatype": "cf16_le"}, "core:datatype"),
        ({"core:sample_rate": float("nan")}, "core:sample_rate"),
        ({"core:trailing_bytes": 800}, "shorter"),
        ({"core:trailing_bytes": "8"}, "core:trailing_bytes"),
        ({"core:extensions": [{"name": "packed", "version": "1.0.0", "optional": False}]}, "requires 'packed'"),
    ],
)
def test_unsupported_field_is_rejected(tmp_path, container, fields, message):
    with pytest.raises(InputError, match=message):
        open_recording(pack_recording(write_pair(tmp_path / "pair", fields), container))


@pytest.mark.parametrize("container", [None, "tar"])
def test_metadata_only_has_no_samples(tmp_path, container):
    path = write_pair(tmp_path / "pair", {"core:metadata_only": True})
    path.with_suffix(".sigmf-data").unlink()
    with pytest.raises(InputError, match="core:metadata_only"):
        open_recording(pack_recording(path, container))


@pytest.mark.parametrize("document", [{"_metadata": {"global": {}}}, [], {"global": None}])
def test_missing_global_object_is_rejected(tmp_path, document):
    path = write_pair(tmp_path)
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match='no top-level "global" object'):
        open_recording(path)


@pytest.mark.parametrize("archive_format", ARCHIVE_SUFFIXES)
def test_an_archive_of_two_recordings_is_rejected(tmp_path, archive_format):
    write_pair(tmp_path / "pair", name="other")
    with pytest.raises(InputError, match="2 recordings"):
        open_recording(pack_recording(write_pair(tmp_path / "pair"), archive_format))


@pytest.mark.parametrize("archive_format", ARCHIVE_SUFFIXES)
def test_an_archives_metadata_selects_its_own_dataset(tmp_path, archive_format):
    path = write_pair(tmp_path / "pair")
    for name in ("._capture.sigmf-meta", "._capture.sigmf-data", "another.sigmf-data"):
        path.with_name(name).write_bytes(bytes(16))
    np.testing.assert_array_equal(read_samples(pack_recording(path, archive_format)), SAMPLES)


@pytest.mark.parametrize("archive_format", ARCHIVE_SUFFIXES)
@pytest.mark.parametrize("kept_fraction", [0, 0.1, 0.7])
def test_truncated_archive_is_rejected(tmp_path, archive_format, kept_fraction):
    dataset = np.random.default_rng(0).bytes(80_000)
    path = pack_recording(write_pair(tmp_path / "pair", dataset=dataset), archive_format)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        open_recording(path)


@pytest.mark.parametrize("archive_format", ["gztar", "xztar", "zip"])
def test_a_flipped_bit_in_a_compressed_archive_is_detected(tmp_path, archive_format):
    dataset = np.random.default_rng(0).bytes(80_000)
    path = pack_recording(write_pair(tmp_path / "pair", dataset=dataset), archive_format)
    content = bytearray(path.read_bytes())
    content[40_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=path.name):
        open_recording(path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"captures": [{"core:length": 10}, {"core:length": 30}]},
        {"captures": []},
        {"captures": [{"core:sample_start": 0, "core:global_index": None}]},
        {"captures": [{"core:sample_start": 0, "core:datetime": 5, "core:frequency": "high"}]},
        {"fields": {"core:version": "0.0.1", "core:extensions": {"antenna": "optional"}, "core:sample_rate": None}},
        {"annotations": [{"core:sample_start": 3, "core:label": 7}], "vendor": {}},
    ],
    ids=str,
)
def test_nonconforming_metadata_that_sigmf_opens_gives_a_valid_output(tmp_path, overrides):
    path = write_pair(tmp_path, **overrides)
    apply_channel(path, tmp_path / "out", channel="ideal")
    output = sigmf.fromfile(tmp_path / "out")
    output.validate()
    np.testing.assert_array_equal(output.read_samples(), sigmf.fromfile(path).read_samples())


def test_partial_last_sample_is_ignored(tmp_path):
    path = write_pair(tmp_path)
    with path.with_suffix(".sigmf-data").open("ab") as file:
        file.write(b"123")
    apply_channel(path, tmp_path / "out.npy", channel="ideal")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), SAMPLES)


GAP_CAPTURES = [{"core:sample_start": 0, "core:global_index": 100}, {"core:sample_start": 30, "core:global_index": 137}]


def test_fading_advances_during_lost_samples(tmp_path):
    settings = {"channel": "rayleigh", "coherence": 4}
    apply_channel(write_pair(tmp_path, captures=GAP_CAPTURES), tmp_path / "out.npy", **settings)
    stream = torch.from_numpy(np.insert(SAMPLES, 30, np.zeros(7)))
    expected = np.delete(Channel(**settings)(stream, seed=FILE_SEED).symbols.numpy(), slice(30, 37))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=1e-4)


def test_a_frame_with_lost_samples_is_rejected(tmp_path):
    write_frame(tmp_path / "sent", FrameHeader("sentiment", 2, (), "sha256:0"), torch.from_numpy(SAMPLES))
    with pytest.raises(InputError, match="core:global_index jumps at sample 30"):
        read_frame(write_pair(tmp_path, captures=GAP_CAPTURES), tmp_path / "sent", 10)
