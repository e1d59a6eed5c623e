"""python -m examples.smc_paper EXPERIMENT --data DATA"""

import json
from pathlib import Path
from typing import Any

import click
import torch

from examples.smc_paper.incremental import run_incremental_experiment
from examples.smc_paper.link import run_link_experiment
from examples.smc_paper.networks import build_resnet50, build_vit
from examples.smc_paper.transfer import run_cross_domain_experiment, run_cross_task_experiment
from semlink.io.output_guard import guard_outputs
from semlink.runtime.precision import has_bfloat16

PLOT_NAMES = {
    "resnet": ["resnet.png", "resnet-noise.png"],
    "vit": ["vit.png"],
    "unet": ["unet-segmentation.png", "unet-detection.png"],
    "deeplab": ["deeplab.png"],
    "link": ["delivery.png"],
}


def run_experiment(name: str, data_directory: Path, step_count: int, output_directory: Path) -> dict[str, Any]:
    match name:
        case "resnet" | "vit":
            is_resnet = name == "resnet"
            return run_incremental_experiment(
                build_resnet50() if is_resnet else build_vit(),
                data_directory,
                step_count,
                output_directory / f"{name}.png",
                retraining_rate=1e-4 if is_resnet else 2e-5,
                sweep_noise_weights=is_resnet,
            )
        case "unet":
            return run_cross_task_experiment(data_directory, step_count, output_directory)
        case "deeplab":
            return run_cross_domain_experiment(data_directory, step_count, output_directory)
        case _:
            return run_link_experiment(data_directory, output_directory)


@click.command()
@click.argument("experiment", type=click.Choice(list(PLOT_NAMES)))
@click.option(
    "--data",
    "data_directory",
    type=click.Path(exists=True, path_type=Path),
    required=True,
    help="The directory with one subdirectory per data set.",
)
@click.option("--out", "output_directory", type=click.Path(path_type=Path), default="runs/smc-paper", show_default=True)
@click.option(
    "--steps", "step_count", type=click.IntRange(2), default=160, show_default=True, help="Scales every run's length."
)
def main(experiment: str, data_directory: Path, output_directory: Path, step_count: int) -> None:
    """Run one experiment, and write its metrics and plots."""
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path = output_directory / f"{experiment}.json"
    plot_paths = [output_directory / name for name in PLOT_NAMES[experiment]]
    torch.manual_seed(0)
    with (
        guard_outputs([report_path, *plot_paths]),
        # The autocast cache would keep each weight's value from the first step.
        torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16() and experiment != "link", cache_enabled=False),
    ):
        report = run_experiment(experiment, data_directory, step_count, output_directory)
        report_json = json.dumps(report, indent=1, ensure_ascii=False)
        report_path.write_text(report_json, "utf-8")
    click.echo(report_json)


if __name__ == "__main__":
    main()
