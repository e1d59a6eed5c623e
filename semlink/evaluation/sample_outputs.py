"""Writes the first rows' inputs and each scheme's results, at the sweep's first rate."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from semlink.evaluation.outputs import FIGURE_METADATA
from semlink.evaluation.report import format_rate
from semlink.evaluation.sweep import Sweep, SweepPoint
from semlink.io.files import atomic_write_path, write_atomically
from semlink.tasks.base import Result, Sample, Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CHANNEL_COUNT = 5
_THUMBNAIL_SIZE = (384, 384)
_CELL_INCHES = 1.7


@dataclass(frozen=True)
class _PreviewRow:
    """One scheme's results for one sample, by channel label."""

    sample: Sample
    scheme_name: str
    results: dict[str, Result | None]


def write_sample_outputs(
    output_directory: Path, task_name: str, result_class: type[Task], sweep: Sweep, samples: list[Sample]
) -> None:
    """Write `samples.png` if the results are images or masks, and otherwise `samples.json`."""
    rows = _collect_rows(sweep, samples)
    if result_class.shape_axes == 2 and result_class.target_field != "boxes":
        _write_figure(output_directory / "samples.png", f"{task_name}, rate {format_rate(sweep.rates[0])}", rows)
    else:
        _write_json(output_directory / "samples.json", rows)


def _collect_rows(sweep: Sweep, samples: list[Sample]) -> list[_PreviewRow]:
    evenly_spaced = np.linspace(0, len(sweep.channels) - 1, _MAX_CHANNEL_COUNT).round().astype(int)
    channel_indices = {
        f"{sweep.channels[index].channel}, {sweep.channels[index].snr_db:g} dB": index
        for index in evenly_spaced.tolist()
    }
    rows = []
    for sample_index, sample in enumerate(samples):
        for scheme_name in sweep.schemes:
            results = {
                label: sweep.previews[SweepPoint(scheme_name, sweep.rates[0], channel_index)][sample_index]
                for label, channel_index in channel_indices.items()
            }
            rows.append(_PreviewRow(sample, scheme_name, results))
    return rows


def _write_json(path: Path, rows: list[_PreviewRow]) -> None:
    entries = [
        {"row": row.sample.id, "text": row.sample.text, "scheme": row.scheme_name, **row.results} for row in rows
    ]
    write_atomically(path, json.dumps(entries, indent=1, ensure_ascii=False, default=str).encode())


def _write_figure(path: Path, title: str, rows: list[_PreviewRow]) -> None:
    from matplotlib.figure import Figure  # An optional dependency.

    column_count = len(rows[0].results) + 1
    figure = Figure((_CELL_INCHES * column_count, _CELL_INCHES * len(rows) + 0.4), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(rows), column_count, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row_axes, row in zip(grid, rows, strict=True):
        row_axes[0].set_ylabel(row.scheme_name, fontsize="small")
        images = {"sent": row.sample.image} | {label: _get_image(result) for label, result in row.results.items()}
        for axes, (label, image) in zip(row_axes, images.items(), strict=True):
            axes.set_title(label, fontsize="small")
            _plot_image(axes, image)
    with atomic_write_path(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130, metadata=FIGURE_METADATA)


def _get_image(result: Result | None) -> Image.Image | None:
    if result is None:
        return None
    return result["image"] if "image" in result else result["mask"]


def _plot_image(axes: Axes, image: Image.Image | None) -> None:
    if image is None:
        axes.text(0.5, 0.5, "lost", ha="center")
        return
    is_mask = image.mode == "L"
    thumbnail = image.copy()
    thumbnail.thumbnail(_THUMBNAIL_SIZE, Image.Resampling.NEAREST if is_mask else Image.Resampling.LANCZOS)
    axes.imshow(np.asarray(thumbnail), cmap="tab20", vmin=0, vmax=19, interpolation="nearest")
