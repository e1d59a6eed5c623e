"""`semlink smc`. Its training subcommands are in `smc_build`."""

from collections.abc import Iterable
from typing import Any

import click

from semlink.cli import options, smc_build
from semlink.cli.output import describe_channel, describe_fields, print_report
from semlink.io.files import read_file
from semlink.schemas.basestation import ComponentRow, PushJob, PushProgress, ReceiverRow

_PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"

smc = click.Group(
    "smc",
    commands=[smc_build.build_component, smc_build.choose_split],
    help="Model components: weight deltas that add classes or tasks to receivers.",
    epilog="Example: semlink smc push classes-60",
)


def _add_delivery_options(command: options.Command) -> options.Command:
    for option in (
        options.add_channel_options,
        options.seed_option,
        options.json_option,
        options.basestation_url_option,
        options.receiver_option,
        click.option("--bandwidth-hz", type=float, help="The bandwidth for the reported airtime.  [default: 1e6]"),
    ):
        command = option(command)
    return command


@smc.command("push", epilog="Example: semlink smc push classes-60 --snr 6")
@click.argument("component", metavar="NAME_OR_FILE")
@click.option("--mode", help="digital (exact) or analog (fewer symbols, but noisy).  [default: digital]")
@click.option(
    "--min-snr", "min_snr_db", type=float, help="The minimum SNR in dB for analog delivery.  [default: the component's]"
)
@click.option("--replace", is_flag=True, help="Install it even if the receiver loses labels.")
@_add_delivery_options
def push_component(
    component: str, url: str, as_json: bool, channel_fields: options.ChannelFields, **fields: Any
) -> None:
    """Push a component through the channel, and wait until it is served."""
    from tqdm import tqdm

    with (
        options.create_basestation_client(url) as client,
        tqdm(total=1, bar_format=_PROGRESS_FORMAT, leave=False, disable=None) as progress_bar,
    ):

        def update_progress(progress: PushProgress) -> None:
            progress_bar.n = progress["share"]
            progress_bar.set_description_str(f"{progress['part']} to {progress['receiver']}")

        job = client.push(component, update_progress, **fields, **channel_fields)
    print_report(job, as_json, describe_push_job(job))


@smc.command("rollback", epilog="Example: semlink smc rollback --to edge-2")
@_add_delivery_options
def roll_back_push(url: str, as_json: bool, channel_fields: options.ChannelFields, **fields: Any) -> None:
    """Undo the last push."""
    with options.create_basestation_client(url) as client:
        job = client.rollback(**fields, **channel_fields)
    print_report(job, as_json, describe_push_job(job))


@smc.command("list", epilog="Example: semlink smc list --json")
@options.basestation_url_option
@options.json_option
def list_components(url: str, as_json: bool) -> None:
    """List the base station's components, and those installed on each receiver."""
    with options.create_basestation_client(url) as client:
        components = client.components()
        receivers = client.receivers()
    lines = [*map(_describe_component_row, components), *map(_describe_receiver_row, receivers)]
    print_report({"components": components, "receivers": receivers}, as_json, "\n".join(lines))


@smc.command("inspect", epilog="Example: semlink smc inspect classes-60")
@click.argument("component", metavar="NAME_OR_FILE")
@options.json_option
def inspect_component(component: str, as_json: bool) -> None:
    """Validate a component file or a shipped component, and show its metadata."""
    from semlink.components.file_format import describe_component, find_component

    report = describe_component(read_file(find_component(component)))
    fields = {name: ", ".join(map(str, value)) if isinstance(value, list) else value for name, value in report.items()}
    print_report(report, as_json, describe_fields(fields))


def describe_push_job(job: PushJob) -> str:
    lines = [
        f"{delivery['receiver']} serves {_join_names(delivery['installed'])}: "
        f"{delivery['symbols']['total']:,} symbols on {describe_channel(delivery['link'])}, "
        f"{delivery['retransmissions']} blocks retransmitted, "
        f"{delivery['airtime_s']:.3g} s at {job['bandwidth_hz'] / 1e6:g} MHz "
        f"(the whole model: {delivery['whole_model']['airtime_s']:.3g} s)"
        for delivery in job["deliveries"]
    ]
    if len(lines) > 1:
        airtime_s = job["airtime_s"]
        lines.append(f"one by one {airtime_s['one_by_one']:.3g} s, as a broadcast {airtime_s['broadcast']:.3g} s")
    lines += [f"{name} is offline, and is updated when it reconnects" for name in job["away"]]
    return "\n".join(lines)


def _describe_component_row(row: ComponentRow) -> str:
    text = f"{row['name']}@{row['version']}: {row['provides']} with {len(row['labels'])} labels, {row['bytes']:,} bytes"
    return text if row["fits"] else f"{text}, built for another model"


def _describe_receiver_row(row: ReceiverRow) -> str:
    status = f"runs {_join_names(row['components'])}" if row["connected"] else "is offline"
    text = f"{row['name']} {status}"
    if not row["synced"]:
        text += f", and should run {_join_names(row['desired'])}"
    if row["problem"]:
        text += f": {row['problem']}"
    return text


def _join_names(component_names: Iterable[str]) -> str:
    return ", ".join(component_names) or "the base model"
