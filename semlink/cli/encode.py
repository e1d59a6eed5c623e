"""`semlink encode`: the transmitter's half of the link."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from semlink.cli import options
from semlink.cli.output import print_report
from semlink.cli.output_guard import create_guard
from semlink.client.base import make_request


@click.command(epilog='Example: semlink encode text --text "Hello." --out sent.sigmf-meta')
@options.add_message_options
@click.option("--text")
@click.option("--image", type=options.FILE)
@click.option("--snr", "snr_db", type=float, help="The expected SNR, for image's code and --rate auto.  [default: 12]")
@click.option("--out", "output_path", type=options.FILE, required=True, help="The SigMF recording to write.")
@options.component_option
@options.model_option
@options.json_option
def encode(
    task: str, output_path: Path, components: tuple[str, ...], model_path: Path | None, as_json: bool, **fields: Any
) -> None:
    """Write a message's symbols and header as SigMF, for a radio to transmit."""
    from semlink.inference.frame_files import write_frame
    from semlink.io.recordings import check_recording_path, resolve_recording_path

    check_recording_path(output_path, create_guard())
    frame = options.create_local_link(model_path, components).encode(task, make_request(**fields))
    write_frame(output_path, frame.header, frame.symbols)
    symbol_count = len(frame.symbols)
    report = asdict(frame.header) | {"symbols": symbol_count}
    print_report(report, as_json, f"{resolve_recording_path(output_path)}: {symbol_count:,} symbols")
