"""A recorded trace of SNRs or gains, from a CSV or .npy file, as channel settings."""

import cmath
import re
from itertools import islice, takewhile
from pathlib import Path
from typing import TypedDict

import numpy as np

from semlink.errors import InputError, TooLargeError
from semlink.io.csv_reader import CsvTable, find_tables, normalize_column_name, read_text
from semlink.io.recordings import is_npy, is_sigmf, open_recording, read_array
from semlink.radio.settings import MAX_TRACE_LENGTH
from semlink.radio.snr_files import is_snr_file, may_be_untagged_snr_file

_MAX_FILE_BYTES = 64 * 2**20
_MAX_HEADER_CANDIDATES = 9
_QUANTITY_BY_COLUMN = {
    "snrdb": "snr_db",
    "snr": "snr_db",
    "gaindb": "gain_db",
    "gain": "gain",
    "real": "real",
    "imag": "imag",
}
_EXPECTED_COLUMNS = "snr_db, gain_db, gain, or real and imag"


class TraceSettings(TypedDict, total=False):
    """Exactly one of these channel settings."""

    trace_snr_db: list[float]
    trace_gain: list[complex]


def read_trace(path: Path) -> TraceSettings:
    """Read a trace file. Without a header, real numbers are SNRs in dB, and complex numbers are gains."""
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise TooLargeError(f"{path} is larger than a trace's limit of {_MAX_FILE_BYTES:,} bytes")
    if is_npy(path):
        columns = _read_snr_file(path) if is_snr_file(path) else _read_npy(path)
    else:
        columns = _read_snr_file(path) if is_sigmf(path) else _read_csv(path)
    length = len(next(iter(columns.values())))
    if not length:
        raise InputError(f"the trace {path} has no values")
    if length > MAX_TRACE_LENGTH:
        raise TooLargeError(f"the trace {path} has {length:,} values, and the limit is {MAX_TRACE_LENGTH:,}")
    if "snr_db" in columns:
        return {"trace_snr_db": columns["snr_db"].real.tolist()}
    if "gain_db" in columns:
        return {"trace_gain": (10 ** (columns["gain_db"].real.clip(max=200) / 20)).tolist()}
    return {"trace_gain": (columns["gain"] if "gain" in columns else columns["real"] + 1j * columns["imag"]).tolist()}


def _read_snr_file(path: Path) -> dict[str, np.ndarray]:
    """Convert the linear SNRs that `semlink channel` wrote to dB, within the range of `snr_db`."""
    if not is_snr_file(path):
        raise InputError(f"the SigMF trace {path} is not a readable SNR file of `semlink channel`: use .npy or CSV")
    recording = open_recording(path, np.float32)
    if len(recording) > MAX_TRACE_LENGTH:
        raise TooLargeError(f"the trace {path} has {len(recording):,} values, and the limit is {MAX_TRACE_LENGTH:,}")
    return {"snr_db": 10 * np.log10(recording.read_samples(0, len(recording)).astype(float).clip(1e-10, 1e10))}


def _read_npy(path: Path) -> dict[str, np.ndarray]:
    if may_be_untagged_snr_file(path):
        raise InputError(
            f"the trace {path} has no unit, and may hold the linear SNRs of the recording beside it: "
            "save 10 * log10 of it under another name, or rename it if it is in dB"
        )
    array = np.atleast_1d(read_array(path).squeeze())
    if array.ndim != 1:
        raise InputError(f"the trace {path} must be one list of values, but its shape is {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"entry {np.argmin(np.isfinite(array))} of the trace {path} is NaN or infinite")
    return {"gain" if array.dtype.kind == "c" else "snr_db": array}


def _read_csv(path: Path) -> dict[str, np.ndarray]:
    savetxt_table = _find_savetxt_table(path)
    if savetxt_table:
        return _parse_columns(path, savetxt_table)
    tables = list(islice(find_tables(path, _has_trace_column), _MAX_HEADER_CANDIDATES))
    if tables:  # A title may name a column too, so a header with numbers under it is preferred.
        return _parse_columns(path, max(tables, key=_starts_with_numbers))
    rows = _read_nonempty_lines(path)
    try:
        values = np.array([_parse_number(path, line_number, text, decimal_comma=False) for line_number, text in rows])
    except InputError as error:
        raise InputError(
            f"{error}. Unless it is one number per line, it needs a header that names {_EXPECTED_COLUMNS}"
        ) from None
    return {"gain" if any(re.search("[ijJ]", text) for _, text in rows) else "snr_db": values}


def _find_savetxt_table(path: Path) -> CsvTable | None:
    """Read what `np.savetxt` writes: comments that start with #, one of which names the columns."""
    lines = _read_nonempty_lines(path)
    comments = [line.lstrip("# ") for _, line in takewhile(lambda entry: entry[1].startswith("#"), lines)]
    rows = [(line_number, line) for line_number, line in lines if not line.startswith("#")]
    if not (comments and rows and re.match(r"\W*\d", rows[0][1])):
        return None
    separator = next((character for character in ";\t," if character in rows[0][1]), None)
    cells = [(line_number, line.split(separator)) for line_number, line in rows]
    for comment in reversed(comments):
        for names in (re.split("[;\t,]", comment), re.split(r"\s+(?![\s(\[])", comment)):
            header = [normalize_column_name(name) for name in names]
            if len(header) == len(cells[0][1]) and _has_trace_column(header):
                return CsvTable(separator or " ", header, cells)
    return None


def _read_nonempty_lines(path: Path) -> list[tuple[int, str]]:
    lines = enumerate(read_text(path).splitlines(), 1)
    return [(line_number, line.strip()) for line_number, line in lines if line.strip()]


def _has_trace_column(header: list[str]) -> bool:
    return any(name in _QUANTITY_BY_COLUMN for name in header)


def _starts_with_numbers(table: CsvTable) -> bool:
    cells = (pair for _, row in table.rows[:1] for pair in zip(table.header, row, strict=False))
    return any(name in _QUANTITY_BY_COLUMN and re.match(r"\W*\d", cell) for name, cell in cells)


def _parse_columns(path: Path, table: CsvTable) -> dict[str, np.ndarray]:
    column_indices = [index for index, name in enumerate(table.header) if name in _QUANTITY_BY_COLUMN]
    quantities = [_QUANTITY_BY_COLUMN[table.header[index]] for index in column_indices]
    if sorted(quantities) not in (["snr_db"], ["gain_db"], ["gain"], ["imag", "real"]):
        raise InputError(f"the trace {path} must have just one of {_EXPECTED_COLUMNS}, but has {', '.join(quantities)}")
    columns = {quantity: list[complex]() for quantity in quantities}
    for line_number, (first_cell, *cells) in table.iter_cells(path, [0, *column_indices]):
        if first_cell.lower().rstrip(":") in ("total", "sum", "mean", "average"):
            raise InputError(f"line {line_number} of {path} is a summary ({first_cell}), not a measurement: delete it")
        for quantity, cell in zip(quantities, cells, strict=True):
            value = _parse_number(path, line_number, cell, decimal_comma=True)
            if value.imag and quantity != "gain":
                raise InputError(f"line {line_number} of {path}: {quantity} must be real")
            columns[quantity].append(value)
    return {quantity: np.array(values) for quantity, values in columns.items()}


def _parse_number(path: Path, line_number: int, cell: str, *, decimal_comma: bool) -> complex:
    # Spreadsheets may show −4.5 as (4.5), which `complex` would read as 4.5.
    text = re.sub(r"^\(([^ijJ]*)\)$", r"-\1", cell.strip().replace("\N{MINUS SIGN}", "-"))
    try:
        value = complex(re.sub(r"i$", "j", text.replace(",", ".") if decimal_comma else text))
    except ValueError:
        value = cmath.nan
    if not cmath.isfinite(value):
        raise InputError(f"line {line_number} of {path}: {cell[:40]!r} is not a finite number")
    return value
