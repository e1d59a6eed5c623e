"""The messages and pushes of `semlink demo`, and the image of their results."""

import base64
import textwrap
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from semlink.cli.output import describe_result
from semlink.cli.smc import describe_push_job
from semlink.client.http import Client
from semlink.io.images import decode_image, decode_mask
from semlink.samples import EXAMPLES, FOLDER
from semlink.schemas.results import TaskResult
from semlink.utils.math import ceil_div, compute_psnr_db

MULTILINGUAL_TEXT = "Grüße aus Zürich, 你好, привет: 42 °C 📡"
_COLUMN_COUNT = 4
_TILE_WIDTH = 300
_TILE_HEIGHT = 200
_CAPTION_HEIGHT = 62
_MARGIN = 12


@dataclass
class Tile:
    content: Image.Image | str
    caption: str


def run_scenario(client: Client) -> Image.Image:
    """Print each input and its results, and return an image of some of them."""
    tiles = _send_example(client, "text", (12, 3, 0))
    _send_example(client, "text", (18,), text=MULTILINGUAL_TEXT)
    _send_example(client, "sentiment", (6,))
    _send_example(client, "sentiment", (6,), text="Two dull hours that I will never get back.")
    tiles += _send_example(client, "image", (18, 6, -6), image="gallery/cat.jpg")
    _send_example(client, "image", (12,), image="gallery/coffee.jpg", channel="rayleigh")
    _send_example(client, "retrieval", (0,))
    _send_example(client, "vqa", (12,))
    tiles += _send_example(client, "classification", (12,))
    _push_component(client, "classes-60", "Oranges are not among the receiver's 50 classes. Pushing ten more:")
    tiles += _send_example(client, "classification", (12,))
    tiles[-1].caption += ", after a push"
    tiles += _send_example(client, "segmentation", (12,))
    _push_component(client, "detection", "The receiver segments people, but returns no boxes. Pushing a detector:")
    tiles += _send_example(client, "detection", (12,), image=EXAMPLES["segmentation"]["image"])
    return _draw_tiles(tiles)


def _send_example(client: Client, task: str, snrs_db: tuple[float, ...], **overrides: Any) -> list[Tile]:
    """Send the task's example at each SNR, and print the results. With several SNRs, the first tile is the input."""
    fields = {"channel": "awgn"} | EXAMPLES.get(task, {}) | overrides
    image_path = FOLDER / fields.pop("image") if "image" in fields else None
    image = decode_image(image_path.read_bytes()) if image_path else None
    input_names = [image_path.name if image_path else "", fields.get("text")]
    click.secho(f"\n{task}: {', '.join(filter(None, input_names))}", bold=True)
    tiles = []
    if len(snrs_db) > 1:
        tiles.append(Tile(content=image or fields["text"], caption=f"{task}: what was sent"))
    for snr_db in snrs_db:
        response = client.infer(task, image=image_path, snr_db=snr_db, seed=1, **fields)
        symbol_count = response["link"]["symbols"]["total"]
        rendered, description = _render_result(response["result"], image)
        click.echo(f"  {response['link']['channel']:8} {snr_db:3} dB {symbol_count:>7,} symbols  {description}")
        title = f"{task}, {snr_db} dB, {symbol_count:,} symbols"
        if rendered:
            tiles.append(Tile(content=rendered, caption=f"{title}\n{description}"))
        else:
            tiles.append(Tile(content=description, caption=title))
    return tiles


def _push_component(client: Client, component: str, heading: str) -> None:
    click.secho(f"\n{heading}", bold=True)
    click.echo(f"  {describe_push_job(client.push(component, channel='awgn', snr_db=12, seed=1))}")


def _render_result(result: TaskResult, image: Image.Image | None) -> tuple[Image.Image | None, str]:
    """Return `result` as an image, if the input has one, and as text."""
    if image and "image" in result:
        reconstruction = decode_image(base64.b64decode(result["image"]))
        mse = np.square(np.asarray(image, float) - np.asarray(reconstruction)).mean()
        return reconstruction, f"PSNR {compute_psnr_db(mse, peak=255):.1f} dB"
    if image and "mask" in result:
        foreground = np.asarray(decode_mask(base64.b64decode(result["mask"]))) > 0
        alpha = Image.fromarray(np.uint8(120) * foreground)
        overlay = Image.composite(Image.new("RGB", image.size, "red"), image, alpha)
        return overlay, f"{result['classes'][1]} on {foreground.mean():.0%} of the pixels"
    if image and (boxes := result.get("boxes")):
        ImageDraw.Draw(image).rectangle(boxes[0]["box"], outline="yellow", width=3)
        return image, f"{[round(edge) for edge in boxes[0]['box']]}, the best of {len(boxes)} boxes"
    return image, describe_result(result)


def _draw_tiles(tiles: list[Tile]) -> Image.Image:
    column_width = _TILE_WIDTH + _MARGIN
    row_height = _TILE_HEIGHT + _CAPTION_HEIGHT
    row_count = ceil_div(len(tiles), _COLUMN_COUNT)
    canvas = Image.new("RGB", (_COLUMN_COUNT * column_width + _MARGIN, row_count * row_height + _MARGIN), "white")
    draw = ImageDraw.Draw(canvas)
    caption_font = ImageFont.load_default(16)
    content_font = ImageFont.load_default(20)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, _COLUMN_COUNT)
        left = _MARGIN + column * column_width
        top = _MARGIN + row * row_height
        if isinstance(tile.content, str):
            draw.rectangle((left, top, left + _TILE_WIDTH - 1, top + _TILE_HEIGHT - 1), "whitesmoke")
            draw.text((left + _MARGIN, top + _MARGIN), textwrap.fill(tile.content, 27), "black", content_font)
        else:
            canvas.paste(ImageOps.pad(tile.content, (_TILE_WIDTH, _TILE_HEIGHT), color="whitesmoke"), (left, top))
        lines = [textwrap.shorten(line, 40, placeholder="...") for line in tile.caption.splitlines()]
        draw.text((left, top + _TILE_HEIGHT + 4), "\n".join(lines), "black", caption_font)
    return canvas
