"""`semlink send`."""

import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

import click

from semlink.cli import options
from semlink.cli.output import (
    describe_link,
    describe_result,
    format_error,
    get_exit_code,
    print_response,
    save_result,
)
from semlink.cli.output_guard import create_guard
from semlink.client.http import Client
from semlink.errors import InputError, SemlinkError
from semlink.io.output_guard import OutputGuard, record_output
from semlink.schemas.responses import InferResponse
from semlink.schemas.results import TaskResult


class Message(TypedDict, total=False):
    text: str
    image: Path | bytes


@click.command(epilog='Example: semlink send sentiment --text "A quiet triumph." --snr 0')
@options.add_message_options
@click.argument("files", nargs=-1, type=options.FILE)
@click.option("--text", "texts", multiple=True, help="- reads a message from each line of standard input.")
@click.option("--image", "image_paths", multiple=True, type=options.FILE, help="- reads the file from standard input.")
@options.receiver_option
@click.option(
    "--out",
    "output_path",
    type=click.Path(path_type=Path),
    help="A file or a directory for the result: an image, the text, or JSON.",
)
@options.transmitter_url_option
@options.json_option
@options.seed_option
@options.add_channel_options
def send(
    task: str,
    files: tuple[Path, ...],
    texts: tuple[str, ...],
    image_paths: tuple[Path, ...],
    output_path: Path | None,
    url: str,
    as_json: bool,
    channel_fields: options.ChannelFields,
    **fields: Any,
) -> None:
    """Send messages over a running link.

    --text and --image may be repeated, and FILES are further images. With neither, each non-blank line of standard
    input is a text. With several messages, --out is a directory, --json prints one line per message, and a failed
    message does not stop the others.
    """
    messages = _build_messages(texts, image_paths + files)
    if len(messages) > 1 and output_path and output_path.is_file():
        raise InputError(f"--out must be a directory for {len(messages)} messages, and {output_path} is a file")
    is_single = len(messages) == 1 and not (output_path and output_path.is_dir())
    if is_single and output_path:
        create_guard().check_named(output_path)
    with Client(url) as client:
        if is_single:
            response = client.infer(task, **messages[0], **fields, **channel_fields)
            print_response(response, output_path, as_json, describe_link(response["link"]))
        else:
            client.tasks(fields["receiver"])  # Reports an unreachable link once, not for each message.
            outcomes = client.infer_each(task, messages, **fields, **channel_fields)
            sys.exit(_print_outcomes(messages, outcomes, output_path, as_json))


def _build_messages(text_arguments: tuple[str, ...], image_paths: tuple[Path, ...]) -> list[Message]:
    """Pair texts and images in order. A single text or image is repeated for each message."""
    if not (text_arguments or image_paths or sys.stdin.isatty()):
        text_arguments = ("-",)
    if [*text_arguments, *map(str, image_paths)].count("-") > 1:
        raise InputError("standard input can be read only once")
    texts = [text for argument in text_arguments for text in (_read_stdin_lines() if argument == "-" else [argument])]
    images = [sys.stdin.buffer.read() if str(path) == "-" else path for path in image_paths]
    message_count = max(1, len(texts), len(images))
    if not {len(texts), len(images)} <= {0, 1, message_count}:
        raise InputError(f"there are {len(texts)} texts for {len(images)} images: pass one, or one for each")
    messages = [Message() for _ in range(message_count)]
    for index, message in enumerate(messages):
        if texts:
            message["text"] = texts[index % len(texts)]
        if images:
            message["image"] = images[index % len(images)]
    return messages


def _read_stdin_lines() -> list[str]:
    try:
        lines = io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text: for an image, use --image -") from None
    return [line.removesuffix("\n") for line in lines if line.strip()]


def _print_outcomes(
    messages: list[Message], outcomes: Iterable[InferResponse | Exception], output_directory: Path | None, as_json: bool
) -> int:
    """Print one line per message, and return the exit code."""
    from tqdm import tqdm

    exit_code = 0
    guard = create_guard()
    digit_count = len(str(len(messages)))
    progress_bar = tqdm(outcomes, total=len(messages), unit="message", leave=False, delay=1, disable=None)
    for index, (message, outcome) in enumerate(zip(messages, progress_bar, strict=True), 1):
        image = message.get("image")
        stem = str(index).zfill(digit_count)
        message_name = f"message {index}"
        if isinstance(image, Path):
            stem += f"-{image.stem}"
            message_name += f" ({image})"
        saved_path = None
        if output_directory is not None and not isinstance(outcome, Exception):
            try:
                saved_path = _save_in_directory(outcome["result"], output_directory, stem, guard)
            except InputError as error:
                outcome = error
        if isinstance(outcome, Exception):
            exit_code = max(exit_code, get_exit_code(outcome))
            progress_bar.write(f"Error in {message_name}: {format_error(outcome, send)}", sys.stderr)
            failure = outcome if isinstance(outcome, SemlinkError) else SemlinkError(str(outcome))
            progress_bar.write(json.dumps(failure.to_payload()) if as_json else "")
        elif as_json:
            progress_bar.write(json.dumps(outcome))
        else:
            progress_bar.write(describe_result(outcome["result"], saved_path).replace("\n", " "))
    return exit_code


def _save_in_directory(result: TaskResult, output_directory: Path, stem: str, guard: OutputGuard) -> Path:
    if "image" in result or "mask" in result:
        suffix = ".png"
    elif "text" in result:
        suffix = ".txt"
    else:
        suffix = ".json"
    path = output_directory / (stem + suffix)
    guard.check_derived(path)
    save_result(result, path)
    record_output(path)
    return path
