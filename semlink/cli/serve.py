"""`semlink serve`."""

import os
import sys
from pathlib import Path

import click

from semlink.cli import options
from semlink.serving.launcher import SERVICES, build_service_command
from semlink.settings import PREFIX


@click.command(epilog="The channel options set the channel service's defaults. Example: semlink serve receiver")
@click.argument("service", type=click.Choice(SERVICES))
@options.model_option
@options.add_channel_options
def serve(service: str, model_path: Path | None, channel_fields: options.ChannelFields) -> None:
    """Run one service, configured by the SEMLINK_ variables."""
    if channel_fields and service != "channel":
        raise click.UsageError("only the channel service takes channel options")
    overrides = options.build_setting_overrides(model_path, channel_fields)
    variables = {PREFIX + name.upper(): value for name, value in overrides.items()}
    os.execve(sys.executable, build_service_command(service), os.environ | variables)
