"""`semlink channel`: apply a channel to a recording."""

from pathlib import Path
from typing import Any

import click

from semlink.cli import options
from semlink.cli.output import describe_link, print_report
from semlink.cli.output_guard import create_guard
from semlink.radio.settings import resolve_seed


@click.command(epilog="Example: semlink channel in.npy out.npy --channel rayleigh --coherence 64 --snr 10")
@click.argument("input_path", metavar="IN", type=options.FILE)
@click.argument("output_path", metavar="OUT", type=options.FILE)
@click.option("--normalize", is_flag=True, help="Scale the signal to mean power 1 first.")
@click.option("--raw", is_flag=True, help="Write the received signal y, with no equalizer.")
@options.json_option
@options.seed_option
@options.add_channel_options
def channel(
    input_path: Path,
    output_path: Path,
    normalize: bool,
    raw: bool,
    as_json: bool,
    seed: int | None,
    channel_fields: dict[str, Any],
) -> None:
    """Send your own complex samples (.npy or SigMF) through a channel."""
    from semlink.radio.apply_file import apply_channel_to_file
    from semlink.radio.channel import Channel

    report = apply_channel_to_file(
        input_path,
        output_path,
        Channel(**channel_fields),
        resolve_seed(seed),
        normalize=normalize,
        raw=raw,
        guard=create_guard(),
    )
    measurements = ", ".join(f"{name} {value:.4g}" for name, value in report["measured"].items() if value is not None)
    lines = [f"{report['file']}: {describe_link(report)}", f"measured: {measurements}"]
    if report["snr_file"]:
        lines.append(f"each symbol's SNR: {report['snr_file']}")
    print_report(report, as_json, "\n".join(lines))
