"""Reading SNR and gain traces from files."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semlink.errors import InputError
from semlink.radio.traces import read_trace
from tests.helpers.signals import apply_channel, generate_gaussian


@given(
    values=st.lists(st.floats(-50, 50).map(lambda value: round(value, 2)), min_size=1, max_size=5),
    style=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ",")]),
    title=st.sampled_from(["", "Drive test; north, 3 May\n\n", "\ufeff"]),
    line_ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_spreadsheet_formatting_does_not_change_a_trace(tmp_path_factory, values, style, title, line_ending):
    separator, decimal_mark = style
    rows = [
        ["SNR [dB]", "time"],
        *([str(value).replace(".", decimal_mark), str(row)] for row, value in enumerate(values)),
        ["", ""],
    ]
    path = tmp_path_factory.mktemp("trace") / "trace.csv"
    path.write_bytes((title + line_ending.join(separator.join(row) for row in rows)).encode())
    assert read_trace(path) == {"trace_snr_db": values}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3\n-4.5\n", {"trace_snr_db": [3, -4.5]}),
        ("snr_db\n3,5\n-4\n", {"trace_snr_db": [3.5, -4]}),
        ("snr_db\n(4.5)\n", {"trace_snr_db": [-4.5]}),
        ("SNR\ntime;snr_db\n0;1,5\n", {"trace_snr_db": [1.5]}),
        ('time,snr_db\n0,"1,5"\n', {"trace_snr_db": [1.5]}),
        ("1+0j\n", {"trace_gain": [1]}),
        ("gain_db\n20\n", {"trace_gain": [10]}),
        ("imag,real\n1,2\n", {"trace_gain": [2 + 1j]}),
        ("gain\n1-2i\n", {"trace_gain": [1 - 2j]}),
    ],
)
def test_trace_formats_are_parsed(tmp_path, text, expected):
    (tmp_path / "trace.csv").write_text(text)
    assert read_trace(tmp_path / "trace.csv") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no values"),
        ("snr_db\n1\nn/a\n", "line 3.*'n/a'"),
        ("t,snr_db\n0,\n", "line 2"),
        ("snr_db\nnan\n", "finite"),
        ("0,5\n1,5\n", "needs a header"),
        ("t,snr_db\n0,3,5\n", "more cells"),
        ("t,snr_db,\n0,3,5\n", "more cells"),
        ("snr_db,gain\n1,1\n", "just one"),
        ("# linear SNR\n1\n2\n", "needs a header"),
        ("# time snr_db\n0 1\n1\n", "line 3"),
        ("t,snr_db\n0,3\nAverage,3\n", "summary"),
    ],
)
def test_malformed_trace_is_rejected(tmp_path, text, message):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path / "trace.csv")


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([3, -4.5], {"header": "snr_db"}, {"trace_snr_db": [3, -4.5]}),
        ([3, -4.5], {"header": "Drive test\nSNR (dB)", "footer": "end"}, {"trace_snr_db": [3, -4.5]}),
        ([[0, 3], [1, -4.5]], {"header": "time (s) SNR (dB)"}, {"trace_snr_db": [3, -4.5]}),
        ([[3, 0], [-4.5, 1]], {"header": "snr_db,time", "delimiter": ","}, {"trace_snr_db": [3, -4.5]}),
        ([[1, 2]], {"header": "real imag"}, {"trace_gain": [1 + 2j]}),
        ([1 - 2j], {"header": "gain"}, {"trace_gain": [1 - 2j]}),
    ],
)
def test_savetxt_header_names_the_columns(tmp_path, values, options, expected):
    np.savetxt(tmp_path / "trace.txt", values, **options)
    assert read_trace(tmp_path / "trace.txt") == expected


@pytest.mark.parametrize("name", ["out.npy", "out.sigmf-meta", "out.sigmf.gz"])
def test_snr_file_is_replayed_in_db(tmp_path, name):
    np.save(tmp_path / "in.npy", generate_gaussian(2, 2))
    report = apply_channel(tmp_path / "in.npy", tmp_path / name, trace_snr_db=[3, -9])
    assert read_trace(Path(report["snr_file"]))["trace_snr_db"] == pytest.approx([3, -9, 3, -9], abs=1e-4)


def test_untagged_snr_file_beside_its_recording_is_rejected(tmp_path):
    np.save(tmp_path / "out.npy", generate_gaussian(2))
    np.save(tmp_path / "out.snr.npy", np.float32([2, 8]))
    with pytest.raises(InputError, match="linear"):
        read_trace(tmp_path / "out.snr.npy")
