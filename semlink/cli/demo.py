"""`semlink demo`."""

import secrets
import tempfile
from pathlib import Path

import click

from semlink.cli import options
from semlink.cli.output_guard import check_output
from semlink.client.http import Client
from semlink.io.output_guard import record_output
from semlink.serving.launcher import find_free_ports, launch_services


@click.command(epilog="Example: semlink demo --out demo.png")
@click.option(
    "--out",
    "output_path",
    type=options.FILE,
    default="semlink-demo.png",
    show_default=True,
    help="An image of the results.",
)
def demo(output_path: Path) -> None:
    """Run the link on bundled samples, then exit."""
    from semlink.cli.demo_scenario import run_scenario
    from semlink.io.images import get_save_format, save_image

    get_save_format(output_path)  # Rejects an unsupported suffix before the services start.
    check_output(output_path)
    click.echo("Starting the transmitter, channel, receiver and base station (the first start downloads 220 MB)...")
    port, basestation_port = find_free_ports(2)
    token = secrets.token_hex(16)
    with (
        tempfile.TemporaryDirectory() as state_directory,
        launch_services(port, basestation_port, state=state_directory, token=token, log_level="error") as deployment,
        Client(deployment.url, deployment.basestation_url, token) as client,
    ):
        save_image(run_scenario(client), output_path)
    record_output(output_path)
    click.echo(
        f"\n{output_path} shows these results. Next: `semlink up`, which also serves a console for your browser."
    )
