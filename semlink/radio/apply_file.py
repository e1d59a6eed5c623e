"""Applies a channel to a recording, in chunks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from semlink.errors import InputError
from semlink.io.output_guard import OutputGuard
from semlink.io.recordings import (
    Recording,
    check_recording_path,
    get_output_paths,
    is_npy,
    open_recording,
    open_recording_writer,
    resolve_recording_path,
)
from semlink.io.sigmf_types import SigmfFields, SigmfMetadata
from semlink.radio.channel import Channel
from semlink.radio.measurements import PowerMeasurements
from semlink.radio.power_meter import PowerMeter, compute_total_energy
from semlink.radio.recording_fields import add_extension_fields
from semlink.radio.settings import ChannelSettings, ChannelSettingsDict
from semlink.radio.snr_files import (
    LINEAR_SNR_TAG,
    back_up_untagged_snr_file,
    check_snr_path,
    get_snr_path,
    is_snr_file,
)
from semlink.radio.symbol_counts import SymbolCounts, count_symbols


class ChannelFileReport(ChannelSettingsDict):
    """The effective settings and the measurements of one pass. `scale` is the normalization factor."""

    seed: int
    symbols: SymbolCounts
    scale: float
    measured: PowerMeasurements
    file: str
    snr_file: str | None


def apply_channel_to_file(
    input_path: Path,
    output_path: Path,
    channel: Channel,
    seed: int,
    *,
    normalize: bool,
    raw: bool,
    guard: OutputGuard | None = None,
) -> ChannelFileReport:
    """Write the equalized symbols of the recording `input_path`, or with `raw` the antenna samples.

    An SNR that differs between symbols is written to a sidecar of `output_path`. `guard` has the caller's other inputs.
    """
    recording = open_recording(input_path)
    channel = _apply_sample_rate(channel, recording.metadata["global"].get("core:sample_rate"))
    settings = channel.settings
    if raw and (settings.csi != "perfect" or settings.equalizer != "lmmse"):
        raise InputError("raw output is y before the equalizer, so csi and equalizer have no effect", parameter="raw")
    shape = _get_output_shape(recording, output_path, settings, raw=raw)
    has_snr_file = not raw and (settings.channel not in ("ideal", "awgn") or settings.csi != "perfect")
    snr_path = get_snr_path(resolve_recording_path(output_path))
    guard = (guard or OutputGuard()).with_inputs(recording.paths)
    check_recording_path(output_path, guard)
    check_snr_path(snr_path, guard, is_written=has_snr_file, sample_count=math.prod(shape))
    stale_paths = get_output_paths(snr_path) if not has_snr_file and is_snr_file(snr_path) else []

    scale = _compute_unit_power_scale(recording) if normalize else 1.0
    channel_pass = _ChannelPass(recording, channel, seed, raw=raw, has_snr_file=has_snr_file)
    with ExitStack() as stack:
        get_metadata = None if is_npy(output_path) else channel_pass.build_metadata
        write_samples = stack.enter_context(open_recording_writer(output_path, shape, np.complex64, get_metadata))
        write_snr = None
        if has_snr_file:
            snr_writer = open_recording_writer(snr_path, shape, np.float32, channel_pass.build_snr_metadata)
            write_snr = stack.enter_context(snr_writer)
        progress = stack.enter_context(
            tqdm(total=len(recording), unit="symbol", unit_scale=True, delay=2, disable=None)
        )
        for offset, samples in _read_aligned_chunks(recording, channel):
            signal = torch.from_numpy(samples * np.float32(scale))
            if raw:
                write_samples(channel_pass.propagate_chunk(signal, offset))
            else:
                symbols, snr = channel_pass.equalize_chunk(signal, offset)
                write_samples(symbols)
                if write_snr:
                    write_snr(snr)
            progress.update(len(signal))
        back_up_untagged_snr_file(snr_path)
    for stale_path in stale_paths:  # An earlier run's sidecar would be read as this run's.
        stale_path.unlink(missing_ok=True)
    return {
        **settings.dump_effective(),
        "seed": seed,
        "symbols": count_symbols(len(recording), 0, settings),
        "scale": scale,
        "measured": channel_pass.meter.get_measurements(),
        "file": str(resolve_recording_path(output_path)),
        "snr_file": str(snr_path) if has_snr_file else None,
    }


class _ChannelPass:
    """Applies the channel to each chunk, and accumulates the powers that the output's metadata records."""

    def __init__(self, recording: Recording, channel: Channel, seed: int, *, raw: bool, has_snr_file: bool) -> None:
        self.meter = PowerMeter()
        self._recording = recording
        self._channel = channel
        self._seed = seed
        self._is_raw = raw
        self._has_snr_file = has_snr_file
        self._output_energy = 0.0

    def propagate_chunk(self, signal: torch.Tensor, offset: int) -> np.ndarray:
        return self._channel.propagate(signal, seed=self._seed, offset=offset, meter=self.meter).numpy()

    def equalize_chunk(self, signal: torch.Tensor, offset: int) -> tuple[np.ndarray, np.ndarray]:
        symbols, snr = self._channel(signal, seed=self._seed, offset=offset, meter=self.meter)
        self._output_energy += compute_total_energy(symbols.numpy())
        return symbols.numpy(), snr.numpy()

    def build_metadata(self) -> SigmfMetadata:
        metadata = self._recording.metadata
        if self._is_raw and self._channel.settings.tx_antennas > 1:
            metadata = {"global": metadata["global"]}  # Captures and annotations index symbols, not time slots.
        return add_extension_fields(self._build_extension_fields(), metadata)

    def build_snr_metadata(self) -> SigmfMetadata:
        powers = self._build_extension_fields()["semlink:powers"]
        return add_extension_fields({**LINEAR_SNR_TAG, "semlink:powers": powers})

    def _build_extension_fields(self) -> SigmfFields:
        is_input_noisy = self._recording.metadata["global"].get("semlink:snr", "noiseless") != "noiseless"
        if self._is_raw or is_input_noisy:  # This pass cannot determine the output's SNR.
            return {"semlink:snr": "unknown", "semlink:powers": None}
        snr: str | float = self._channel.settings.snr_db
        if self._has_snr_file:
            snr = "file"
        elif self._channel.settings.channel == "ideal":
            snr = "noiseless"
        input_power = self.meter.get_measurements()["input_power"]
        output_power = self._output_energy / len(self._recording)
        return {"semlink:snr": snr, "semlink:powers": {"input": input_power, "output": output_power}}


def _get_output_shape(
    recording: Recording, output_path: Path, settings: ChannelSettings, *, raw: bool
) -> tuple[int, ...]:
    if raw and settings.tx_antennas * settings.rx_antennas > 1:
        return settings.count_time_slots(len(recording)), settings.rx_antennas
    return recording.shape if is_npy(output_path) else (len(recording),)


def _read_aligned_chunks(recording: Recording, channel: Channel) -> Iterator[tuple[int, np.ndarray]]:
    """Yield chunks, each with its first time slot. A time-varying channel advances during the recording's gaps."""
    settings = channel.settings
    gaps = recording.gaps if settings.block else {}
    for index, length in gaps.items():
        if length < 0 or index % settings.tx_antennas or length % settings.tx_antennas:
            raise InputError(
                f"core:global_index in {recording.paths[0]} jumps by {length} at sample {index}, which a time-varying "
                f"channel with tx_antennas = {settings.tx_antennas} cannot follow: split the recording there"
            )
    lost_count = 0
    for start, stop in pairwise([0, *gaps, len(recording)]):
        lost_count += gaps.get(start, 0)
        for offset, samples in channel.simulator.align_to_slots(recording.iter_chunks(start, stop)):
            yield (start + lost_count) // settings.tx_antennas + offset, samples


def _apply_sample_rate(channel: Channel, sample_rate_hz: float | None) -> Channel:
    """Use the recording's sample rate for Doppler fading, unless the caller set `symbol_rate_hz`."""
    settings = channel.settings
    uses_default_rate = "symbol_rate_hz" in settings.dump_effective().keys() - settings.model_fields_set
    if sample_rate_hz and uses_default_rate:
        return Channel(settings, symbol_rate_hz=sample_rate_hz)
    return channel


def _compute_unit_power_scale(recording: Recording) -> float:
    power = sum(map(compute_total_energy, recording.iter_chunks())) / len(recording)
    if power == 0:
        raise InputError("the signal is all zeros, so it cannot be scaled to power 1")
    return float(power**-0.5)
