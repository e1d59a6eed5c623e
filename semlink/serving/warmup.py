"""Runs every task once before a service accepts requests, so that none waits for a download or a compilation."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock
from PIL import Image

from semlink.client.base import make_request
from semlink.errors import InputError, SemlinkError, UnavailableError
from semlink.inference.transmitter import ReceiverLookup, Transmitter
from semlink.models.loading import BACKBONES_DIGEST, load_compiled_backbones, load_compiled_model
from semlink.models.unified import UnifiedModel
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import Received
from semlink.runtime.backends import uses_openvino
from semlink.runtime.graph_cache import prepare_graph_directory
from semlink.samples import FOLDER
from semlink.serving.lifecycle import exit_with_stdin
from semlink.settings import Settings, read_settings
from semlink.tasks.base import Sample, Task, collate
from semlink.utils.batching import unwrap_result

type LinkSide = Literal["transmitter", "receiver"]


def build_graphs(settings: Settings, model: UnifiedModel, side: LinkSide) -> None:
    """Compile one side's graphs into the cache, in a subprocess so that the compiler's memory is freed.

    A file lock makes concurrent callers wait for the first.
    """
    if not uses_openvino(settings):
        return
    directories = [prepare_graph_directory(settings, digest) for digest in (model.digest, BACKBONES_DIGEST)]
    manifest_path = directories[0] / f"{side}.json"
    if _matches_manifest(manifest_path):
        return
    try:
        with FileLock(manifest_path.with_suffix(".lock")):
            if not _matches_manifest(manifest_path):
                _run_builder(side)
                blobs = [path for directory in directories for path in directory.glob("*.blob")]
                sizes = {f"{path.parent.name}/{path.name}": path.stat().st_size for path in blobs}
                manifest_path.write_text(json.dumps(sizes))
    except OSError as error:
        raise InputError(f"cannot write to {manifest_path.parent} ({error.strerror}): set SEMLINK_CACHE") from error


def _matches_manifest(manifest_path: Path) -> bool:
    """Return whether the manifest is readable and every blob that it lists still has the recorded size."""
    try:
        sizes = json.loads(manifest_path.read_bytes())
        return all((manifest_path.parents[1] / name).stat().st_size == size for name, size in sizes.items())
    except OSError, ValueError:
        return False


def _run_builder(side: LinkSide) -> None:
    with subprocess.Popen([sys.executable, "-P", "-m", __name__, side], stdin=subprocess.PIPE) as builder:
        exit_code = builder.wait()
    if exit_code:
        raise UnavailableError(
            f"the model could not be prepared: compiling the {side}'s graphs exited with code {exit_code}, "
            "and the cause is printed above"
        )


def warm_up_transmitter(transmitter: Transmitter) -> None:
    """Encode one request for each task, and its `warmup_cases`."""
    request = make_request(text="What is this?", image=FOLDER / "orange.png")
    lookup = ReceiverLookup(get_tasks=lambda _: [], get_channel_defaults=lambda _: ChannelSettings())
    for frame in transmitter.encode([(task_name, request) for task_name in transmitter.model.tasks], lookup):
        unwrap_result(frame)
    model = transmitter.model
    for task in map(model.get_task, model.tasks):
        for side, snr_db in task.warmup_cases:
            batch = collate(task.preprocess([Sample(image=Image.new("RGB", (side, side)))], transmitter.backbones))
            with torch.inference_mode():
                task.with_tuned_snr(snr_db).encode(model.core, batch, task.rates.default)


@torch.inference_mode()
def warm_up_receiver(model: UnifiedModel) -> None:
    """Decode one all-zero signal for each task, and its `warmup_cases`."""
    for task in map(model.get_task, model.tasks):
        _decode_zeros(model, task, 64)
        for side, snr_db in task.warmup_cases:
            _decode_zeros(model, task.with_tuned_snr(snr_db), side)


def _decode_zeros(model: UnifiedModel, task: Task, side: int) -> None:
    rate = task.rates.default
    shape = (side,) * task.shape_axes
    snr = torch.ones(1, sum(task.count_symbols(rate, shape)))
    task.decode(model.core, Received(torch.zeros_like(snr, dtype=torch.complex64), snr), rate, shape)


def _compile_side(side: str) -> None:
    settings = read_settings()
    model = load_compiled_model(settings)
    if side == "transmitter":
        warm_up_transmitter(Transmitter(model, load_compiled_backbones(settings)))
    else:
        warm_up_receiver(model)


if __name__ == "__main__":
    threading.Thread(target=exit_with_stdin, daemon=True).start()
    try:
        _compile_side(sys.argv[1])
    except SemlinkError as error:
        sys.exit(str(error))
