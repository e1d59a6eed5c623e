"""Options that several commands share, and the objects that are built from them."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from semlink.client.http import Client
from semlink.client.transport import DEFAULT_URL
from semlink.errors import InputError
from semlink.radio.settings import MAX_ANTENNAS, MAX_SEED, ChannelOptions, ChannelSettings
from semlink.utils.validation import validate_model

if TYPE_CHECKING:
    from semlink.inference.link import Link

type Command = Callable[..., Any]
type ChannelFields = dict[str, Any]  # The channel options on the command line, not yet validated.

FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
model_option = click.option("--model", "model_path", type=FILE, envvar="SEMLINK_MODEL", help="A custom checkpoint.")
component_option = click.option(
    "--component", "components", multiple=True, help="A component to install: a shipped component's name, or a file."
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, MAX_SEED), help="Seeds the noise and the fading.  [default: random]"
)
receiver_option = click.option("--to", "receiver", metavar="RECEIVER", help="The receiver's name.")
transmitter_url_option = click.option("--url", default=DEFAULT_URL, show_default=True, help="The transmitter's URL.")
basestation_url_option = click.option(
    "--url", default="http://127.0.0.1:8001", show_default=True, help="The base station's URL."
)


def _parse_pairs(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if not all(pair.partition("=")):
            raise click.BadParameter(f"{pair!r} is not {option.metavar}")
    return dict(pair.split("=", 1) for pair in pairs)


label_map_option = click.option(
    "--map-label",
    "label_map",
    multiple=True,
    metavar="DATA_LABEL=MODEL_LABEL",
    callback=_parse_pairs,
    help="Rename one of the data's labels, such as 0=negative.",
)
column_option = click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="ROLE=NAME",
    callback=_parse_pairs,
    help="The data's column for text, image, label, mask or boxes, such as text=review.",
)


def add_message_options(command: Command) -> Command:
    """Add the TASK argument, and a message's options other than its text and image."""
    for option in (
        click.option("--gallery", help="The gallery that retrieval searches.  [default: samples]"),
        click.option("--quality", type=float, help="The target of --rate auto: PSNR in dB, or a score from 0 to 1."),
        click.option("--rate", help="Symbols per unit, such as 64 or 1/6, or auto."),
        click.argument("task"),
    ):
        command = option(command)
    return command


def add_channel_options(command: Command) -> Command:
    """Add an option for each channel setting. The command receives those that are set as `channel_fields`."""
    names = [name for name in ChannelOptions.model_fields if not name.startswith("trace_")]

    @functools.wraps(command)
    def collect_fields(trace: Path | None, **arguments: Any) -> Any:
        values = {name: arguments.pop(name) for name in names}
        channel_fields = {name: value for name, value in values.items() if value is not None}
        if trace is not None:
            from semlink.radio.traces import read_trace

            channel_fields |= read_trace(trace)
        if "h" in channel_fields:
            channel_fields["h"] = _parse_matrix(channel_fields["h"])
        return command(channel_fields=channel_fields, **arguments)

    click.option("--trace", type=FILE, help="A CSV or .npy file of SNRs or gains to replay.")(collect_fields)
    for name in reversed(names):
        field = ChannelOptions.model_fields[name]
        help_text = field.description or ""
        if name == "h":
            help_text += " JSON, or a .npy file."
        if field.default is not None:
            help_text += f"  [default: {field.default}]"
        flag = "--snr" if name == "snr_db" else f"--{name.replace('_', '-')}"
        click.option(flag, name, metavar="VALUE", help=help_text)(collect_fields)
    return collect_fields


def create_basestation_client(url: str) -> Client:
    return Client(url, basestation_url=url)


def create_local_link(model_path: Path | None, components: tuple[str, ...]) -> Link:
    from semlink.inference.link import Link

    link = Link(model_path)
    for component in components:
        link.install(component)
    return link


def build_setting_overrides(model_path: Path | None, channel_fields: ChannelFields) -> dict[str, str]:
    """Return the `Settings` fields that pass `--model` and the channel options to a service."""
    overrides = {}
    if model_path:
        overrides["model"] = str(model_path)
    if channel_fields:
        overrides["channel_defaults"] = json.dumps(validate_model(ChannelSettings, channel_fields).dump_effective())
    return overrides


def _parse_matrix(argument: str) -> object:
    if not argument.lower().endswith(".npy"):
        try:
            return json.loads(argument)
        except ValueError as error:
            raise InputError(f'--h must be a .npy file, or JSON such as [[1, "0.5-1j"], [0, 1]]: {error}') from error
    from semlink.io.recordings import read_array

    matrix = read_array(Path(argument))
    if matrix.ndim != 2 or matrix.size > MAX_ANTENNAS**2:
        raise InputError(
            f"{argument} must be a matrix of receive × transmit antennas, at most {MAX_ANTENNAS} × {MAX_ANTENNAS}, "
            f"but its shape is {matrix.shape}"
        )
    return matrix.tolist()
