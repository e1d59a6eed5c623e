"""`semlink defaults`."""

import click

from semlink.cli import options
from semlink.cli.output import describe_fields, print_report
from semlink.client.http import Client


@click.command(epilog="Example: semlink defaults --channel rician --k-factor 10 --snr 6")
@options.transmitter_url_option
@options.json_option
@options.add_channel_options
def defaults(url: str, as_json: bool, channel_fields: options.ChannelFields) -> None:
    """Show or change a running channel's default settings."""
    with Client(url) as client:
        settings = client.channel_defaults(**channel_fields)
    print_report(settings, as_json, describe_fields(settings))
