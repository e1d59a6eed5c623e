"""`semlink smc build` and `semlink smc split`, which fine-tune components."""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from semlink.cli import options
from semlink.cli.output import print_report
from semlink.cli.output_guard import check_output
from semlink.io.files import write_atomically
from semlink.io.output_guard import record_output
from semlink.settings import read_settings
from semlink.utils.validation import check_name, validate_model

if TYPE_CHECKING:
    from semlink.components.lesson import Network, Score
    from semlink.training.components.base import TaskFineTuner


def _reject_nan(context: click.Context, option: click.Parameter, value: float) -> float:
    if math.isnan(value):
        raise click.BadParameter("nan is not a number")
    return value


def _check_plot_suffix(context: click.Context, option: click.Parameter, path: Path) -> Path:
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise click.BadParameter("it must end in .png, .pdf or .svg")
    return path


def _add_fine_tuning_options(command: options.Command) -> options.Command:
    """Add the options that specify the data and the task. The command receives a `fine_tuner` built from them."""

    @click.argument("name")
    @click.option(
        "--data",
        "source",
        required=True,
        help="A directory with a subdirectory of images for each class, a CSV file of text and labels, or a data set. "
        "A data set may have boxes or masks in place of labels.",
    )
    @click.option("--split", default="train", show_default=True, help="A data set's split.")
    @options.column_option
    @options.label_map_option
    @click.option("--classes", type=(int, int), metavar="FIRST STOP", help="Keep only these class indices.")
    @click.option(
        "--task",
        help="The task to add classes to, or a new one.  [default: classification for labeled images, else NAME]",
    )
    @click.option(
        "--reads",
        type=click.Choice(["scene", "segmentation"]),
        help="Train on masks, which have this task's classes.",
    )
    @click.option("--steps", "step_count", type=click.IntRange(1), default=600, show_default=True)
    @click.option(
        "--beta",
        "noise_weight",
        type=click.FloatRange(0, 100),
        default=0.2,
        show_default=True,
        callback=_reject_nan,
        help="The weight of the loss's noise term.",
    )
    @click.option("--seed", type=click.IntRange(0, 2**62), default=0, show_default=True)
    @options.model_option
    @options.json_option
    @functools.wraps(command)
    def call_with_fine_tuner(
        name: str,
        source: str,
        split: str,
        columns: dict[str, str],
        label_map: dict[str, str],
        classes: tuple[int, int] | None,
        task: str | None,
        reads: str | None,
        seed: int,
        model_path: Path | None,
        **arguments: Any,
    ) -> Any:
        from semlink.data.dataset import DatasetSpec
        from semlink.data.feature_cache import load_cached_backbones
        from semlink.models.checkpoint import load_model
        from semlink.training.components.factory import create_fine_tuner

        check_name(name, "component")
        check_output(arguments["output_path"] or _get_default_path(name), _is_component_file)
        dataset_spec = validate_model(
            DatasetSpec,
            {"source": source, "split": split, "columns": columns, "label_map": label_map, "classes": classes},
        )
        model = load_model(model_path)
        backbones = load_cached_backbones(read_settings())
        fine_tuner = create_fine_tuner(name, model, dataset_spec, backbones, reads=reads, provides=task, seed=seed)
        return command(fine_tuner, **arguments)

    return call_with_fine_tuner


@click.command("build", epilog="Example: semlink smc build tools --data ~/Pictures/tools")
@_add_fine_tuning_options
@click.option(
    "--split-at",
    type=click.IntRange(0),
    help="The first stage to fine-tune.  [default: the last; for boxes, 3]",
)
@click.option("--rank", type=click.IntRange(1, 256), help="The rank of each weight delta.  [default: 4; for boxes, 16]")
@click.option("--out", "output_path", type=options.FILE, help="[default: NAME.smc]")
def build_component(
    fine_tuner: TaskFineTuner,
    step_count: int,
    noise_weight: float,
    split_at: int | None,
    rank: int | None,
    output_path: Path | None,
    as_json: bool,
) -> None:
    """Train a component that adds classes or a new task."""
    from semlink.components.file_format import describe_component

    component = fine_tuner.build_component(step_count, noise_weight, split_at, rank)
    output_path = output_path or _get_default_path(fine_tuner.metadata.name)
    write_atomically(output_path, component.file)
    summary = describe_component(component.file)
    score = fine_tuner.score(component.adapter)
    example_counts = fine_tuner.example_counts
    lines = [
        f"{output_path}: {summary['provides']} in {summary['bytes']:,} bytes",
        f"labels: {len(summary['labels'])}",
        f"examples: {', '.join(f'{label} {count}' for label, count in example_counts.items())}",
        _describe_score(score),
        f"analog delivery: from {summary['min_snr_db']:g} dB",
    ]
    report = {**summary, "file": str(output_path), "held_out": score, "examples": example_counts}
    print_report(report, as_json, "\n".join(lines))


@click.command("split", epilog="Example: semlink smc split tools --data ~/Pictures/tools --max-bytes 50000")
@_add_fine_tuning_options
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.9,
    show_default=True,
    help="Split where the mean correlation, beyond chance, falls below this.",
)
@click.option("--max-bytes", type=click.IntRange(1), help="Instead, take the earliest split that fits this size.")
@click.option(
    "--out",
    "output_path",
    type=options.FILE,
    default="split.png",
    show_default=True,
    help="The plot: .png, .pdf or .svg.",
    callback=_check_plot_suffix,
)
def choose_split(
    fine_tuner: TaskFineTuner,
    step_count: int,
    noise_weight: float,
    threshold: float,
    max_bytes: int | None,
    output_path: Path,
    as_json: bool,
) -> None:
    """Plot similarity, size and quality against the split point, and choose one for `build --split-at`."""
    from semlink.components.splitting import plot_splits, sweep_splits

    def build_at_stage(stage: int) -> tuple[Network, int]:
        component = fine_tuner.build_component(step_count, noise_weight, stage)
        return component.adapter, len(component.file)

    report = sweep_splits(fine_tuner, fine_tuner.retrain(step_count), build_at_stage, threshold, max_bytes)
    plot_splits(report, output_path)
    record_output(output_path)
    lines = [
        f"split {row['split']}: mean correlation {row['svcca']['mean']:.3f} "
        f"(shuffled {row['svcca']['shuffled_mean']:.3f}), {row['bytes']:,} bytes, {_describe_score(row['held_out'])}"
        for row in report["splits"]
    ]
    lines += [
        f"whole receiver: {_describe_score(report['retrained'])}",
        f"chosen: {report['chosen']}. The plot is {output_path}.",
    ]
    print_report(report, as_json, "\n".join(lines))


def _get_default_path(name: str) -> Path:
    from semlink.components.file_format import SUFFIX

    return Path(name + SUFFIX)


def _is_component_file(path: Path) -> bool:
    from semlink.components.file_format import unpack_component

    return bool(unpack_component(path.read_bytes()))  # The guard treats its InputError as False.


def _describe_score(score: Score) -> str:
    main_metric = next(iter(score))
    text = f"{main_metric} {score[main_metric]:.1%} on {score['n']:,} held-out examples at 12 dB"
    if score.get("old_classes") is not None:
        text += f" (old classes {score['old_classes']:.1%}, new {score['new_classes']:.1%})"
    return text
