"""`semlink health`."""

import click

from semlink.client.http import Client
from semlink.serving.launcher import SERVICES
from semlink.settings import format_local_address, read_settings

_HTTP_TIMEOUT_S = 12


@click.command(epilog="Example: semlink health receiver")
@click.argument("service", type=click.Choice(SERVICES))
def health(service: str) -> None:
    """Exit with 0 if the local service that the SEMLINK_ variables configure is ready."""
    settings = read_settings()
    port = getattr(settings, f"{service}_port")
    if service in ("channel", "receiver"):
        from semlink.serving.grpc.connection import GrpcConnection

        GrpcConnection(service, format_local_address(settings.grpc_host, port), settings).check_health()
    else:
        with Client(settings.get_local_url(port), timeout_s=_HTTP_TIMEOUT_S) as client:
            client.check_ready()
    click.echo("ready")
