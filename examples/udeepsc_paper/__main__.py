"""python -m examples.udeepsc_paper EXPERIMENT --data DATA"""

import json
from collections.abc import Callable
from pathlib import Path

import click
import torch

from examples.udeepsc_paper.ablations import AblationStudy
from examples.udeepsc_paper.curves import reproduce_figure_4
from examples.udeepsc_paper.parameters import count_parameters
from semlink.io.output_guard import guard_outputs


@click.command()
@click.argument("experiment", type=click.Choice(["fig4", "table1", "table2", "exits"]))
@click.option(
    "--data",
    "data_directory",
    type=click.Path(exists=True, path_type=Path),
    default=".",
    help="The directory that holds the data sets, by name.",
)
@click.option(
    "--out", "output_directory", type=click.Path(path_type=Path), default="runs/udeepsc-paper", show_default=True
)
@click.option(
    "--steps", "step_count", type=click.IntRange(1), default=300, show_default=True, help="Steps per ablation run."
)
def main(experiment: str, data_directory: Path, output_directory: Path, step_count: int) -> None:
    """Run one experiment, and write its results."""
    torch.set_flush_denormal(True)  # Training produces many denormal values, which are slow on a CPU.
    experiments: dict[str, Callable[[], object]] = {
        "fig4": lambda: reproduce_figure_4(data_directory, output_directory),
        "table1": lambda: AblationStudy(data_directory, output_directory, step_count).compare_adaptation_loss(),
        "table2": count_parameters,
        "exits": lambda: AblationStudy(data_directory, output_directory, step_count).compare_exit_depths(),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path = output_directory / f"{experiment}.json"
    plot_paths = [output_directory / "fig4.png"] if experiment == "fig4" else []
    with guard_outputs([report_path, *plot_paths]):
        report = json.dumps(experiments[experiment](), indent=1)
        report_path.write_text(report)
    click.echo(report)


if __name__ == "__main__":
    main()
