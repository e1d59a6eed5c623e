"""`semlink train`."""

from pathlib import Path

import click

from semlink.cli import options
from semlink.settings import read_settings


@click.command(epilog="Example: semlink train shipped --data ~/data --out runs/mine")
@click.argument("config")
@click.option(
    "--data",
    "data_directory",
    type=options.DIRECTORY,
    envvar="SEMLINK_DATA",
    help="A directory that contains the recipe's data sets by name.",
)
@click.option(
    "--out",
    "output_directory",
    type=options.DIRECTORY,
    help="The run's directory. An existing run is resumed.  [default: runs/CONFIG[-TASK]]",
)
@click.option("--init", help='A model file to initialize from, or "shipped".')
@click.option("--only", "task_name", metavar="TASK", help="Train only this task, for eval's single-task baseline.")
def train(
    config: str, data_directory: Path | None, output_directory: Path | None, init: str | None, task_name: str | None
) -> None:
    """Train a model. CONFIG is a TOML file or a preset: shipped, paper, tiny or question-only."""
    import torch

    from semlink.data.feature_cache import load_cached_backbones
    from semlink.models.checkpoint import SHIPPED_MODEL_PATH
    from semlink.training.recipe import read_recipe
    from semlink.training.trainer import Trainer

    init_path = None
    if init:
        init_path = SHIPPED_MODEL_PATH if init == "shipped" else Path(init)
    recipe = read_recipe(config)
    run_name = Path(config).stem
    if task_name:
        recipe = recipe.select_task(task_name.lower())
        run_name += f"-{task_name.lower()}"
    backbones = load_cached_backbones(read_settings())
    torch.set_flush_denormal(True)  # Peaked posteriors produce many subnormal floats, which are slow on the CPU.
    trainer = Trainer(recipe, output_directory or Path("runs", run_name), data_directory, backbones, init_path)
    click.echo(trainer.train())
