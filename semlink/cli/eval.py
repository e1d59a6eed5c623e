"""`semlink eval`."""

import math
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click
from click.core import ParameterSource

from semlink.cli import options
from semlink.cli.output import describe_channel, print_report
from semlink.cli.output_guard import create_guard
from semlink.client.base import make_request
from semlink.client.http import Client
from semlink.errors import InputError
from semlink.evaluation.outputs import check_report_directory
from semlink.radio.settings import MODULATIONS, ChannelSettings, Modulation
from semlink.schemas.evaluation import EvalRow
from semlink.settings import read_settings
from semlink.utils.validation import validate_model

if TYPE_CHECKING:
    from semlink.radio.modem import Code

MAX_SNR_COUNT = 1000


def _create_choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command(
    "eval",
    epilog="--snr takes a list or a range, and --channel a list. "
    "Example: semlink eval image --data uoft-cs/cifar10 --scheme semantic,digital --snr=-6:18:3 --out results",
)
@click.argument("task")
@click.option("--data", "source", required=True, help="A hub id, Parquet, a directory of images, a CSV or a .txt file.")
@click.option("--split", help="A split, or a slice such as train[:500].  [default: test, or else validation]")
@options.column_option
@options.label_map_option
@click.option(
    "--limit", type=click.IntRange(1), help="Send a stratified sample of this many rows. A gallery keeps all rows."
)
@click.option("--rate", "rates", help="A list, such as 1/12,1/6.")
@click.option(
    "--scheme",
    "schemes",
    default="semantic",
    show_default=True,
    help="A list of semantic, noiseless, single-task, digital, capacity, paper-digital, decide-then-send, "
    "or a custom scheme as module:Class.",
)
@click.option("--codec", type=_create_choice("hevc", "avif", "webp", "jpeg", "bpg"), help="For digital and capacity.")
@click.option("--modulation", type=_create_choice(*MODULATIONS), help="For both digital schemes.")
@click.option("--code", type=_create_choice("ldpc", "turbo"), default="ldpc", show_default=True, help="For digital.")
@click.option("--code-rate", help="For digital, such as 2/3. Unset parameters are optimized for each channel.")
@click.option(
    "--single-task",
    "single_task_path",
    type=options.FILE,
    help="The single-task scheme's model.  [default: runs/shipped-TASK/model.safetensors]",
)
@options.component_option
@click.option("--url", help="Evaluate semantic over HTTP, on the running link with this transmitter.")
@click.option(
    "--out",
    "output_directory",
    type=options.DIRECTORY,
    help="A directory for the tables and plots. An interrupted sweep resumes.",
)
@click.option("--seed", type=click.IntRange(0, 2**62), default=0, show_default=True, help="Row i uses this plus i.")
@click.option(
    "--draws",
    "draw_count",
    type=click.IntRange(1, 1000),
    help="Channel realizations per row.  [default: up to 5 for small data sets]",
)
@options.receiver_option
@options.model_option
@options.json_option
@options.add_channel_options
def evaluate(
    *,
    task: str,
    source: str,
    split: str | None,
    columns: dict[str, str],
    label_map: dict[str, str],
    limit: int | None,
    rates: str | None,
    schemes: str,
    codec: str | None,
    modulation: Modulation | None,
    code: Code,
    code_rate: str | None,
    single_task_path: Path | None,
    components: tuple[str, ...],
    url: str | None,
    output_directory: Path | None,
    seed: int,
    draw_count: int | None,
    receiver: str | None,
    model_path: Path | None,
    as_json: bool,
    channel_fields: options.ChannelFields,
) -> None:
    """Evaluate a task and its baselines on a data set."""
    scheme_names = [name if ":" in name else name.lower() for name in _parse_list(schemes)]
    _check_remote_options(url, receiver, scheme_names, components)
    if output_directory is not None:
        check_report_directory(output_directory, create_guard())
    channels = _expand_channels(channel_fields)

    from semlink.baselines.coded_link import CodingConstraints
    from semlink.data.dataset import DatasetSpec
    from semlink.data.feature_cache import load_cached_backbones
    from semlink.evaluation.experiment import Experiment
    from semlink.evaluation.schemes.digital import DigitalConfig

    if any(":" in name for name in scheme_names):
        sys.path.append(str(Path.cwd()))  # A custom scheme's module may be in the working directory.
    constraints = CodingConstraints(code=code, modulation=modulation, code_rate=_parse_rate(code_rate))
    experiment = Experiment(
        task.lower(),
        validate_model(DatasetSpec, {"source": source, "split": split, "columns": columns, "label_map": label_map}),
        channels,
        scheme_names=scheme_names,
        rates=[_parse_rate(rate) for rate in _parse_list(rates)] if rates else [None],
        limit=limit,
        seed=seed,
        draw_count=draw_count,
        digital_config=DigitalConfig(codec_name=codec, constraints=constraints),
        single_task_path=single_task_path,
    )
    settings = read_settings()
    with Client(url) if url else nullcontext() as client:
        rows = experiment.run(
            options.create_local_link(model_path, components).receiver,
            load_cached_backbones(settings),
            settings,
            output_directory=output_directory,
            client=client,
            receiver_name=receiver,
        )
    print_report(rows, as_json, "\n".join(map(_describe_row, rows)))


def parse_snrs(text: str) -> list[float]:
    """Parse a comma-separated list of values and inclusive ranges, such as "0,12" or "-6:18:3"."""
    try:
        snrs_db = [snr_db for part in text.split(",") for snr_db in _expand_range(part)]
    except ValueError, ZeroDivisionError, OverflowError:
        raise InputError(
            f"--snr {text!r} is not a list such as 0,12 or a range such as -6:18:3, of at most {MAX_SNR_COUNT} values"
        ) from None
    return list(dict.fromkeys(snrs_db))


def _expand_range(text: str) -> list[float]:
    fields = text.split(":") if ":" in text else [text, text, "1"]
    first, last, step = map(float, fields)
    count = math.floor((last - first) / step + 1e-9) + 1
    if not 0 < count <= MAX_SNR_COUNT:
        raise ValueError(f"the range has {count} values")
    return [round(first + index * step, 9) for index in range(count)]


def _check_remote_options(
    url: str | None, receiver: str | None, scheme_names: list[str], components: tuple[str, ...]
) -> None:
    if url is None and receiver is not None:
        raise click.UsageError("--to names a receiver of a running link, so it needs --url")
    has_model_flag = click.get_current_context().get_parameter_source("model_path") is ParameterSource.COMMANDLINE
    if url and (components or has_model_flag) and scheme_names == ["semantic"]:
        raise click.UsageError("a running link has its own model and components, so --url excludes those options")
    if url and "semantic" not in scheme_names:
        raise click.UsageError("--url measures the scheme semantic, which --scheme does not name")


def _expand_channels(channel_fields: options.ChannelFields) -> list[ChannelSettings]:
    """Return the settings for each combination of `--channel` and `--snr` values."""
    combinations = [channel_fields]
    if "channel" in channel_fields:
        combinations = [channel_fields | {"channel": name} for name in _parse_list(channel_fields["channel"])]
    if "snr_db" in channel_fields:
        snrs_db = parse_snrs(channel_fields["snr_db"])
        combinations = [fields | {"snr_db": snr_db} for fields in combinations for snr_db in snrs_db]
    return [validate_model(ChannelSettings, fields) for fields in combinations]


def _parse_rate(text: str | None) -> float | None:
    if text and text.lower() == "auto":
        raise InputError("eval compares at fixed rates, so it does not take auto")
    return cast(float | None, make_request(rate=text).rate)


def _parse_list(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",")))


def _describe_row(row: EvalRow) -> str:
    from semlink.evaluation.report import format_coding, format_rate

    parts = [
        f"{row['task']}  {row['scheme']}  {describe_channel(row)}  rate {format_rate(row['rate'])}",
        f"{row['metric']} {row['value']:.4f} [{row['low']:.4f}, {row['high']:.4f}]",
        f"{row['symbols']:.1f} symbols  n = {row['n']}",
        f"lost {row['lost']:g}" if row["lost"] else "",
        *(f"{name} {value:.5g}" for name, value in row["also"].items()),
        format_coding([row]),
    ]
    return "  ".join(filter(None, parts))
