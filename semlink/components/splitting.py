"""Similarity, size and quality at each candidate split point."""

from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch import nn

from semlink.components.lesson import Lesson, Network, Score
from semlink.components.seeding import fork_seeded_rng
from semlink.components.svcca import compare_stages, select_split_by_threshold
from semlink.errors import InputError
from semlink.io.files import atomic_write_path

_SVCCA_BATCH_COUNT = 32
_SVCCA_LINE_STYLES = {"first": "C0o-", "shuffled_first": "C0:", "mean": "C1o-", "shuffled_mean": "C1:"}


class SplitRow(TypedDict):
    """One candidate split. `svcca` has the fields of `Similarity`."""

    split: int
    bytes: int
    svcca: dict[str, float]
    held_out: Score


class SplitReport(TypedDict):
    """`chosen` is the selected split, and `retrained` the score of the fully retrained network."""

    splits: list[SplitRow]
    chosen: int
    retrained: Score


def sweep_splits(
    lesson: Lesson,
    target: nn.Sequential,
    build: Callable[[int], tuple[Network, int]],
    threshold: float,
    max_bytes: int | None = None,
) -> SplitReport:
    """Build a component at each split. Select the earliest within `max_bytes`, or without that by `threshold`.

    `target` is the fully retrained network. `build` returns a split's network and its component's size in bytes.
    """
    shuffle_rng = torch.Generator().manual_seed(lesson.seed)
    batch_rng = np.random.default_rng(lesson.seed)
    rows: list[SplitRow] = []
    with fork_seeded_rng(lesson.seed):
        batches = (lesson.draw(batch_rng)[0] for _ in range(_SVCCA_BATCH_COUNT))
        similarities = compare_stages(lesson.stages, list(target)[:-1], batches, lesson.samples, shuffle_rng)
        for split, similarity in enumerate(similarities):
            network, size_bytes = build(split)
            rows.append(
                SplitRow(split=split, bytes=size_bytes, svcca=similarity._asdict(), held_out=lesson.score(network))
            )
        retrained_score = lesson.score(target)
    if max_bytes is None:
        selected_split = select_split_by_threshold(similarities, threshold)
    else:
        selected_split = _select_split_by_size(rows, max_bytes)
    return SplitReport(splits=rows, chosen=selected_split, retrained=retrained_score)


def plot_splits(report: SplitReport, path: Path) -> None:
    from matplotlib.figure import Figure  # An optional dependency.

    rows = report["splits"]
    metric_name = next(iter(report["retrained"]))
    figure = Figure((11, 3.2), layout="constrained")
    similarity_axes, size_axes, quality_axes = figure.subplots(1, 3)
    for key, style in _SVCCA_LINE_STYLES.items():
        similarity_axes.plot([row["svcca"][key] for row in rows], style, label=key.replace("_", " "))
    size_axes.plot([row["bytes"] / 1000 for row in rows], "o-", label="component")
    quality_axes.plot([row["held_out"][metric_name] for row in rows], "o-", label="component")
    quality_axes.axhline(report["retrained"][metric_name], color="C1", label="fully retrained")
    y_labels = ["canonical correlation", "size (kB)", f"held-out {metric_name}"]
    for axes, y_label in zip(figure.axes, y_labels, strict=True):
        axes.axvline(report["chosen"], color="gray", linestyle="--", label="selected")
        axes.set(xlabel="first adapted stage", ylabel=y_label, xticks=range(len(rows)))
        axes.legend(fontsize="small")
    with atomic_write_path(path) as temporary_path:
        figure.savefig(temporary_path)


def _select_split_by_size(rows: list[SplitRow], max_bytes: int) -> int:
    for row in rows:
        if row["bytes"] <= max_bytes:
            return row["split"]
    min_bytes = min(row["bytes"] for row in rows)
    raise InputError(
        f"no split fits in {max_bytes:,} bytes: the smallest component has {min_bytes:,}", parameter="max_bytes"
    )
