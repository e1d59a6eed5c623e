"""`semlink soak`."""

import click

from semlink.cli import options
from semlink.cli.output import describe_fields, print_report
from semlink.errors import SemlinkError


@click.command(epilog="Example: semlink soak --minutes 30")
@click.option("--minutes", type=click.FloatRange(1), default=30.0, show_default=True)
@click.option(
    "--pause",
    "pause_s",
    type=click.FloatRange(0),
    default=0.5,
    show_default=True,
    help="Each client's mean pause between requests, in seconds.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@options.json_option
def soak(minutes: float, pause_s: float, seed: int, as_json: bool) -> None:
    """Start a temporary link, send it requests and pushes while killing its services, and check every response."""
    from semlink.benchmark.soak import SoakTest

    report = SoakTest(minutes, pause_s, seed).run()
    print_report(report, as_json, describe_fields(report))
    if report["problems"]:
        raise SemlinkError(f"the soak test found {len(report['problems'])} problems")
