"""`semlink up`."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from semlink.cli import options
from semlink.errors import SemlinkError
from semlink.serving.launcher import LocalDeployment, launch_services

_POLL_INTERVAL_S = 0.5


@click.command(epilog="The channel options set the defaults. Example: semlink up --port 9000 --snr 6")
@click.option(
    "--port",
    default=8000,
    show_default=True,
    type=click.IntRange(1, 65534),
    envvar="SEMLINK_TRANSMITTER_PORT",
    help="The transmitter's port. The base station uses the next port.",
)
@click.option(
    "--receivers",
    "receiver_count",
    default=1,
    show_default=True,
    type=click.IntRange(1, 64),
    help="The receiver count. They are named edge-1, edge-2 and so on.",
)
@click.option(
    "--replicas",
    "replica_count",
    default=1,
    show_default=True,
    type=click.IntRange(1, 8),
    help="The replica count of the channel and of each receiver.",
)
@click.option("--receiver-snr", metavar="NAME=DB,...", help="Per-receiver SNRs, such as edge-2=6,edge-3=0.")
@click.option(
    "--channel-port",
    type=click.IntRange(1, 65535),
    envvar="SEMLINK_CHANNEL_PORT",
    help="The channel's gRPC port.  [default: any free port]",
)
@options.model_option
@options.add_channel_options
def up(
    port: int,
    receiver_count: int,
    replica_count: int,
    receiver_snr: str | None,
    channel_port: int | None,
    model_path: Path | None,
    channel_fields: options.ChannelFields,
) -> None:
    """Run all four services until Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    overrides = options.build_setting_overrides(model_path, channel_fields)
    if receiver_snr:
        overrides["receiver_snr_db"] = receiver_snr
    with (
        suppress(KeyboardInterrupt),
        launch_services(
            port, port + 1, receiver_count, channel_port, replicas=replica_count, log=None, **overrides
        ) as deployment,
    ):
        click.echo(f"transmitter   {deployment.url}\nbase station  {deployment.basestation_url}")
        click.echo(f"channel       {deployment.channel_address} (gRPC)")
        click.echo(f"Ready. The console is at {deployment.url}/ and Ctrl-C stops it.")
        _report_exits(deployment)
        raise SemlinkError("every service has stopped")


def _report_exits(deployment: LocalDeployment) -> None:
    """Print each service's exit, and return when all have exited."""
    reported_names: set[str] = set()
    while len(reported_names) < len(deployment.processes):
        for name, exit_code in deployment.get_exit_codes().items():
            if name not in reported_names:
                reported_names.add(name)
                click.echo(f"The {name} stopped with exit code {exit_code}. The others keep running.", err=True)
        time.sleep(_POLL_INTERVAL_S)
