"""Writes an experiment's rows as JSON, CSV, a LaTeX table and a plot."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from semlink.evaluation.outputs import FIGURE_METADATA, check_report_directory
from semlink.io.files import atomic_write_path, write_atomically
from semlink.io.output_guard import OutputGuard
from semlink.schemas.evaluation import EvalRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type _AxisField = Literal["snr_db", "rate"]

FORMAT_VERSION = 1
_SWEPT_FIELDS: tuple[Literal["channel", "rate", "snr_db"], ...] = ("channel", "rate", "snr_db")
_METRIC_LABELS = {"psnr": "PSNR (dB)", "bleu": "BLEU", "iou": "IoU", "miou": "mIoU", "ap50": "AP50"}
# Each built-in scheme's color and marker. The Okabe-Ito palette is distinguishable with color blindness.
_SCHEME_STYLES = {
    "semantic": ("#0072B2", "o"),
    "noiseless": ("#555555", ""),
    "single-task": ("#56B4E9", "v"),
    "digital": ("#D55E00", "s"),
    "capacity": ("#E69F00", "^"),
    "paper-digital": ("#CC79A7", "x"),
    "decide-then-send": ("#009E73", "D"),
}
_LINE_STYLES = ("-", "--", "-.", ":")


def write_report(output_directory: Path, rows: Sequence[EvalRow]) -> None:
    from matplotlib.figure import Figure  # An optional dependency.

    check_report_directory(output_directory, OutputGuard())
    versioned_rows = [{**row, "format": FORMAT_VERSION} for row in rows]
    write_atomically(output_directory / "results.json", json.dumps(versioned_rows, indent=2).encode())
    write_atomically(output_directory / "results.csv", _format_csv(rows).encode())
    write_atomically(output_directory / "table.tex", _format_latex(rows).encode())
    figure = Figure((6.4, 4.4 + 0.17 * len(_group_curves(rows))), layout="constrained")
    plot_curves(figure.subplots(), rows)
    figure.legend(loc="outside lower center", fontsize="small", frameon=False)
    for filename in ("plot.png", "plot.pdf"):
        with atomic_write_path(output_directory / filename) as temporary_path:
            figure.savefig(temporary_path, dpi=160, metadata=FIGURE_METADATA)


def plot_curves(axes: Axes, rows: Sequence[EvalRow]) -> None:
    """Plot one task's rows against the SNR, or against the rate if only that varies. Bands are 95% intervals."""
    x_field = _select_x_field(rows)
    plotted_schemes: list[str] = []
    for label, points in _group_curves(rows).items():
        scheme_name = points[0]["scheme"]
        other_custom_count = len(set(plotted_schemes) - {*_SCHEME_STYLES, scheme_name})
        color, marker = _SCHEME_STYLES.get(scheme_name, (f"C{(other_custom_count + 4) % 10}", "*"))
        is_single_point = len(points) == 1
        x_values = [_get_x_value(row, x_field) for row in points]
        axes.plot(
            x_values,
            [row["value"] for row in points],
            label=label,
            color=color,
            linestyle=_LINE_STYLES[plotted_schemes.count(scheme_name) % len(_LINE_STYLES)],
            marker=marker or ("_" if is_single_point else ""),
            markersize=4,
        )
        axes.fill_between(
            x_values,
            [row["low"] for row in points],
            [row["high"] for row in points],
            color=color,
            alpha=0.15,
            linewidth=1 if is_single_point else 0,
        )
        plotted_schemes.append(scheme_name)
    axes.set_xlabel("SNR, Es/N0 (dB)" if x_field == "snr_db" else "rate")
    axes.set_ylabel(_get_metric_label(rows))
    axes.set_title(_format_title(rows))
    axes.grid(alpha=0.3)


def format_rate(rate: float) -> str:
    return str(Fraction(rate).limit_denominator(1000))


def format_coding(rows: Iterable[EvalRow]) -> str:
    """Return the source codecs, channel codes, range of code rates and modulations that the rows used."""
    codings = [row["coding"] for row in rows]
    sources = _join_names(name for coding in codings for name in coding.get("source", []))
    codes = _join_names(name for coding in codings for name in coding.get("code", []))
    modulations = _join_names(name for coding in codings for name in coding.get("modulation", []))
    code_rates = sorted(rate for coding in codings for rate in coding.get("code_rate", []))
    rate_range = "-".join(dict.fromkeys(f"{rate:.2f}" for rate in code_rates[:1] + code_rates[-1:]))
    return ", ".join(filter(None, [sources, f"{codes} {rate_range}".strip(), modulations]))


def _join_names(names: Iterable[str]) -> str:
    return "/".join(sorted(set(names), key=lambda name: (len(name), name)))


def _find_varying_fields(rows: Sequence[EvalRow]) -> list[str]:
    return [field for field in _SWEPT_FIELDS if len({row[field] for row in rows}) > 1]


def _select_x_field(rows: Sequence[EvalRow]) -> _AxisField:
    varying_fields = _find_varying_fields(rows)
    if any(row["snr_db"] is None for row in rows) or ("rate" in varying_fields and "snr_db" not in varying_fields):
        return "rate"
    return "snr_db"


def _get_x_value(row: EvalRow, x_field: _AxisField) -> float:
    value = row[x_field]
    assert value is not None  # `_select_x_field` selects the SNR only if every row has one.
    return value


def _group_curves(rows: Sequence[EvalRow]) -> dict[str, list[EvalRow]]:
    """Return each curve's rows, sorted along the x-axis, by its legend label."""
    x_field = _select_x_field(rows)
    label_fields = [field for field in _find_varying_fields(rows) if field != x_field]
    rows_by_name: dict[str, list[EvalRow]] = {}
    for row in sorted(rows, key=lambda row: _get_x_value(row, x_field)):
        field_labels = _format_swept_fields(row)
        name = ", ".join([row["scheme"], *(field_labels[field] for field in label_fields)])
        rows_by_name.setdefault(name, []).append(row)
    curves = {}
    for name, points in rows_by_name.items():
        coding = format_coding(points)
        curves[f"{name} ({coding})" if coding else name] = points
    return curves


def _format_swept_fields(row: EvalRow) -> dict[str, str]:
    return {"channel": row["channel"], "rate": f"rate {format_rate(row['rate'])}", "snr_db": f"{row['snr_db']} dB"}


def _get_metric_label(rows: Sequence[EvalRow]) -> str:
    return _METRIC_LABELS.get(rows[0]["metric"], rows[0]["metric"])


def _format_title(rows: Sequence[EvalRow]) -> str:
    first_row = rows[0]
    field_labels = _format_swept_fields(first_row)
    varying_fields = _find_varying_fields(rows)
    parts = [
        field_labels[field] for field in _SWEPT_FIELDS if field not in varying_fields and first_row[field] is not None
    ]
    parts.append(f"n = {first_row['n']:,}")
    return f"{first_row['task']}: {', '.join(parts)}"


def _format_csv(rows: Sequence[EvalRow]) -> str:
    flat_rows = [{key: value for key, value in row.items() if key != "also"} | row["also"] for row in rows]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in flat_rows for key in row)))
    writer.writeheader()
    # Every user-supplied name is an identifier or is inside JSON, so no cell can start a spreadsheet formula.
    writer.writerows(
        {key: json.dumps(value) if isinstance(value, dict | list) else value for key, value in row.items()}
        for row in flat_rows
    )
    return buffer.getvalue()


def _format_latex(rows: Sequence[EvalRow]) -> str:
    x_field = _select_x_field(rows)
    x_values = sorted({_get_x_value(row, x_field) for row in rows})
    decimal_count = 2 if rows[0]["metric"] == "psnr" else 3
    headings = [f"${value:g}$ dB" if x_field == "snr_db" else format_rate(value) for value in x_values]
    lines = [
        f"% {_format_title(rows)}. Needs the package booktabs.",
        rf"\begin{{tabular}}{{l{'r' * len(x_values)}}}",
        r"\toprule",
        " & ".join([_get_metric_label(rows), *headings]) + r" \\",
        r"\midrule",
    ]
    for label, points in _group_curves(rows).items():
        cells = {row[x_field]: f"{row['value']:.{decimal_count}f}" for row in points}
        lines.append(" & ".join([label.replace("_", r"\_"), *(cells.get(value, "") for value in x_values)]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
