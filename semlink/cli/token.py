"""`semlink token`."""

import click

from semlink.auth import get_or_create_token, get_receiver_token
from semlink.settings import read_settings


@click.command(epilog="Example: export SEMLINK_TOKEN=$(ssh station semlink token)")
@click.option("--receiver", is_flag=True, help="Print the token that only authorizes a receiver's subscription.")
def token(receiver: bool) -> None:
    """Print the token that authorizes state changes."""
    settings = read_settings()
    click.echo(get_receiver_token(settings) if receiver else get_or_create_token(settings))
