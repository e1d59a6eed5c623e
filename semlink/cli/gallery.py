"""`semlink gallery`."""

from functools import partial
from pathlib import Path

import click

from semlink.cli import options
from semlink.cli.output import print_report

gallery = click.Group(
    "gallery", help="The images that retrieval searches.", epilog="Example: semlink gallery add holiday ~/Pictures"
)


@gallery.command("add", epilog="Example: semlink gallery add holiday ~/Pictures/holiday")
@click.argument("name")
@click.argument("directory", type=options.DIRECTORY)
@options.basestation_url_option
@options.json_option
def add_images(name: str, directory: Path, url: str, as_json: bool) -> None:
    """Add the images under a directory to a gallery."""
    from tqdm import tqdm

    with options.create_basestation_client(url) as client:
        report = client.add_gallery(name, directory, partial(tqdm, unit="photo", disable=None))
    print_report(report, as_json, f"{name} has {report['photos']:,} photos")


@gallery.command("list", epilog="Example: semlink gallery list holiday")
@click.argument("name", required=False)
@options.basestation_url_option
@options.json_option
def list_galleries(name: str | None, url: str, as_json: bool) -> None:
    """List the galleries, or one gallery's image ids."""
    with options.create_basestation_client(url) as client:
        if name is None:
            rows = client.galleries()
            print_report(rows, as_json, "\n".join(f"{row['name']}: {row['photos']:,} photos" for row in rows))
        else:
            image_ids = client.photo_ids(name)
            print_report({"name": name, "ids": image_ids}, as_json, "\n".join(image_ids))


@gallery.command("delete", epilog="Example: semlink gallery delete holiday --photo beach/1.jpg")
@click.argument("name")
@click.option("--photo", "image_ids", metavar="ID", multiple=True, help="Delete only this image.")
@options.basestation_url_option
def delete_gallery(name: str, image_ids: tuple[str, ...], url: str) -> None:
    """Delete a gallery, with the base station's copies of its images."""
    with options.create_basestation_client(url) as client:
        for image_id in image_ids:
            client.delete_photo(name, image_id)
        if not image_ids:
            client.delete_gallery(name)
