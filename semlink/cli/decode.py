"""`semlink decode`: the receiver's half of the link."""

from pathlib import Path

import click

from semlink.cli import options
from semlink.cli.output import print_response
from semlink.cli.output_guard import create_guard


@click.command(epilog="Example: semlink decode received.sigmf-meta")
@click.argument("input_path", metavar="IN", type=options.FILE)
@click.option("--snr", "snr_db", type=float, help="The symbols' SNR in dB, if the recording does not have it.")
@click.option(
    "--header", "header_path", type=options.FILE, help="The file that `encode` wrote, if the recording has no header."
)
@options.component_option
@click.option(
    "--gallery-folder", "gallery_directory", type=options.DIRECTORY, help="The images that retrieval searches."
)
@click.option("--out", "output_path", type=options.FILE, help="Where to save the result: an image, text, or else JSON.")
@options.model_option
@options.json_option
def decode(
    input_path: Path,
    snr_db: float | None,
    header_path: Path | None,
    components: tuple[str, ...],
    gallery_directory: Path | None,
    output_path: Path | None,
    model_path: Path | None,
    as_json: bool,
) -> None:
    """Run a message's task on its received, equalized symbols."""
    from semlink.inference.frame_files import list_frame_files, read_frame

    if output_path is not None and output_path.exists():
        input_paths = list_frame_files(input_path)
        if header_path is not None:
            input_paths += list_frame_files(header_path)
        create_guard().with_inputs(input_paths).check_named(output_path)
    header, received = read_frame(input_path, header_path, snr_db)
    link = options.create_local_link(model_path, components)
    if gallery_directory is not None and header.gallery:
        link.add_gallery(header.gallery, gallery_directory)
    link.load_sample_gallery(header.gallery)
    decoded = link.receiver.decode(header, received)
    response = {
        "task": header.task,
        "result": decoded.result,
        "model": {"base": link.model.digest, "components": decoded.components},
    }
    print_response(response, output_path, as_json, f"{header.task} from {len(received.symbols):,} symbols")
