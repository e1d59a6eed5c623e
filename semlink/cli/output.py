"""Prints responses, reports and errors, and saves results to files."""

import base64
import json
import mimetypes
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from semlink.errors import InputError, SemlinkError
from semlink.io.files import write_atomically
from semlink.schemas.results import TaskResult


def print_report(report: object, as_json: bool, text: str) -> None:
    click.echo(json.dumps(report, indent=2) if as_json else text)


def print_response(response: Mapping[str, Any], output_path: Path | None, as_json: bool, summary: str) -> None:
    """Save the response's result to `output_path`, and print it. `summary` goes to standard error."""
    if output_path is not None:
        save_result(response["result"], output_path)
    if as_json:
        click.echo(json.dumps(response, indent=2 if sys.stdout.isatty() else None))
    else:
        click.echo(describe_result(response["result"], output_path))
        click.echo(summary, err=True)


def get_exit_code(error: Exception) -> int:
    return 2 if isinstance(error, InputError) else 1


def format_error(error: Exception, command: click.Command) -> str:
    """Return the error's message, with the flag of its `parameter` if `command` has such an option."""
    if isinstance(error, SemlinkError) and error.parameter:
        flag = f"--{error.parameter.replace('_', '-')}"
        for option in command.params:
            if isinstance(option, click.Option) and (option.name == error.parameter or flag in option.opts):
                return f"{error} (see {option.opts[0]})"
    return str(error)


def describe_fields(fields: Mapping[str, object]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in fields.items())


def describe_channel(report: Mapping[str, Any]) -> str:
    """Describe the `channel` and `snr_db` of a link report or an evaluation row."""
    if report["channel"] == "ideal" or report.get("snr_db") is None:
        return report["channel"]
    return f"{report['channel']} at {report['snr_db']:g} dB"


def describe_link(report: Mapping[str, Any]) -> str:
    """Describe the report of a message or of a recording."""
    text = f"{report['symbols']['total']:,} symbols, {describe_channel(report)}, seed {report['seed']}"
    if auto := report.get("auto"):
        text += f"; rate {report['rate']:.3g}, at which {auto['metric']} {auto['expected']:g} is expected"
        if not auto["reachable"]:
            text += f": {auto['quality']:g} is out of reach"
    return text


def describe_result(result: TaskResult, output_path: Path | None = None) -> str:
    match result:
        case {"text": text}:
            return str(text)
        case {"label": label, "score": score} | {"answer": label, "score": score}:
            return f"{label} ({score:.2f})"
        case {"matches": matches}:
            return ", ".join(f"{match['id']} ({match['score']:.2f})" for match in matches)
        case {"boxes": boxes}:
            return ", ".join(f"{box['box']} ({box['score']:.2f})" for box in boxes) or "no detections"
        case {"mask": _, "classes": classes} if output_path:
            return f"saved {output_path}, whose pixels are the indices of {', '.join(classes)}, from 0"
        case {"image": _} | {"mask": _}:
            return f"saved {output_path}" if output_path else "the result is an image: save it with --out FILE"
    return json.dumps(result)


def save_result(result: TaskResult, path: Path) -> None:
    if encoded_image := result.get("image") or result.get("mask"):
        _save_png(base64.b64decode(encoded_image), path, is_mask="mask" in result)
    elif "text" in result:
        _check_text_suffix(path, "text")
        write_atomically(path, result["text"].encode())
    else:
        _check_text_suffix(path, "JSON")
        write_atomically(path, json.dumps(result).encode())


def _save_png(png: bytes, path: Path, *, is_mask: bool) -> None:
    """Save `png` in the format of the suffix of `path`."""
    if path.suffix.lower() in ("", ".png"):
        write_atomically(path, png)
        return
    if is_mask:
        raise InputError(f"a mask has exact class indices, so it must be saved as .png, not {path.suffix}")
    from semlink.io.images import decode_image, save_image

    save_image(decode_image(png), path)


def _check_text_suffix(path: Path, result_format: str) -> None:
    media_type = mimetypes.MimeTypes().guess_file_type(path)[0] or ""
    if media_type.startswith(("image/", "audio/", "video/", "application/pdf")):
        raise InputError(f"--out {path} names a file of type {media_type}, but the result is {result_format}")
