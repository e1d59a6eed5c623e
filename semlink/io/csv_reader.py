"""CSV files as spreadsheets save them: with any of three separators, and titles above the header."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from semlink.errors import InputError
from semlink.io.files import read_file

_MAX_HEADER_LINE = 100
_NO_DELIMITER = "\x1f"
_MAX_CELL_LENGTH = 2**31 - 1
# A tab-separated cell as a CSV writer emits it: quoted as a whole with inner quotes doubled, or free of quotes.
_ESCAPED_CELL = re.compile(r""" *+(?:"((?:[^"]++|"")*+)"|([^"\t\n]*+))(\t|\n|\Z)""")


@dataclass(frozen=True)
class CsvTable:
    """`rows` has the line number and cells of each non-empty row below the header.

    `may_follow_data` is whether the lines above the header may be rows, and not a title.
    """

    separator: str
    header: list[str]
    rows: list[tuple[int, list[str]]]
    may_follow_data: bool = False

    def iter_cells(self, path: Path, column_indices: list[int]) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and its cells at `column_indices`. `path` is for error messages."""
        column_count = len(self.header)
        if self.separator == ",":  # Cells under trailing unnamed columns may come from an unquoted comma.
            column_count = max(index for index, name in enumerate(self.header, 1) if name)
        for line_number, row in self.rows:
            if "".join(row[column_count:]).strip():
                raise InputError(
                    f"line {line_number} of {path} has more cells than its header: "
                    "quote cells that contain the separator, or use semicolons with decimal commas",
                    code="invalid_csv",
                )
            if self.separator == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                raise InputError(
                    f"a quoted cell that ends on line {line_number} of {path} contains other rows: check its quotes",
                    code="invalid_csv",
                )
            yield line_number, [row[index].strip() if index < len(row) else "" for index in column_indices]


def read_text(path: Path) -> str:
    try:
        return read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not UTF-8 text. If it is a spreadsheet, save it as "CSV UTF-8" ({error})'
        ) from error


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without whitespace, underscores, brackets, slashes or hyphens."""
    return re.sub(r"[\s_()\[\]/-]", "", name.lower())


def find_tables(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[CsvTable]:
    """Yield a table for each header line and separator whose normalized column names satisfy `is_header`."""
    csv.field_size_limit(_MAX_CELL_LENGTH)  # The default, 131,072, is below an embedded image in an unused column.
    lines = io.StringIO(read_text(path), newline=None).readlines()
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        for separator in sorted(";\t,", key=line.count, reverse=True):
            try:
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                header = [normalize_column_name(name) for name in names]
                if is_header(header):
                    rows = _parse_rows(path, lines, line_number, separator, len(header))
                    may_follow_data = _may_follow_data(line, lines[: line_number - 1])
                    yield CsvTable(separator=separator, header=header, rows=rows, may_follow_data=may_follow_data)
            except csv.Error as error:
                raise InputError(
                    f"{path} is not valid CSV after line {line_number}: check its quotes ({error})", code="invalid_csv"
                ) from error


def _may_follow_data(header_line: str, preceding_lines: list[str]) -> bool:
    """Below several lines, a capitalized word may be a message, and a one-word first line may be the real header."""
    contents = [line.strip(" \t\n,;") for line in preceding_lines]
    if len(contents) < 2 or not all(contents[-2:]) or "\t" in header_line:
        return False
    return not header_line.islower() or contents[0].isidentifier()


def _parse_rows(
    path: Path, lines: list[str], header_line_number: int, separator: str, column_count: int
) -> list[tuple[int, list[str]]]:
    header_line = lines[header_line_number - 1]
    body_lines = lines[header_line_number:]
    has_separator = separator in header_line
    is_tsv = separator == "\t" if has_separator else path.suffix.lower() == ".tsv"
    is_literal = is_tsv and '"' not in header_line and _has_literal_quotes(path, body_lines, column_count)
    reader = csv.reader(
        body_lines,
        delimiter=separator if has_separator else _NO_DELIMITER,  # A single column is never split.
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    return [(header_line_number + reader.line_num, row) for row in reader if "".join(row).strip()]


def _has_literal_quotes(path: Path, lines: list[str], column_count: int) -> bool:
    """Return whether the quotes in tab-separated `lines` are text.

    The TSV format has no quoting, but spreadsheets and pandas apply CSV's. Quotes are syntax only if such a writer
    could have produced every cell, and had a reason to quote.
    """
    text = "".join(lines)
    if '"' not in text:
        return True
    quoted_cells = list[str]()
    plain_cells = list[str]()
    columns_with_plain_cells = set[int]()
    quoted_columns = set[int]()
    offset = 0
    column = 0
    while offset < len(text):
        if not (cell := _ESCAPED_CELL.match(text, offset)):
            return True
        if cell[1] is not None:
            quoted_cells.append(cell[1])
            quoted_columns.add(column)
        elif cell[2]:
            plain_cells.append(cell[2])
            columns_with_plain_cells.add(column)
        offset = cell.end()
        column = column + 1 if cell[3] == "\t" else 0
    if any('""' in cell for cell in quoted_cells):
        return False
    if any("\n" in cell for cell in quoted_cells):
        if column_count == 1:
            raise InputError(
                f"a quote in {path} spans several lines, which may be one message or several: "
                "rename the file to .csv for one, or to .txt, without the header, for a message on each line",
                code="invalid_csv",
            )
        return all(line.count("\t") == column_count - 1 for line in lines if line.strip())
    if len(quoted_cells) > 1 and not quoted_columns & columns_with_plain_cells:
        return False
    # Excel also quotes every cell that contains the list separator.
    separators = ["\t", *(separator for separator in ",;" if not any(separator in cell for cell in plain_cells))]
    return not all(any(separator in cell for separator in separators) for cell in quoted_cells)
