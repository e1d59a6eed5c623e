"""A frame as a SigMF recording: its symbols are the samples, and its header is in the metadata."""

import logging
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field

from semlink.errors import InputError
from semlink.io.recordings import get_output_paths, is_npy, open_recording, open_recording_writer, read_global_fields
from semlink.io.sigmf_types import SigmfFields
from semlink.radio.power_meter import compute_total_energy
from semlink.radio.recording_fields import add_extension_fields
from semlink.radio.scaling import MIN_GAIN_ERROR, estimate_gain
from semlink.radio.settings import ChannelOptions
from semlink.radio.signal import Received, db_to_linear
from semlink.radio.snr_files import get_snr_path
from semlink.schemas.frames import FrameHeader
from semlink.utils.validation import validate_model

FRAME_FORMAT = 1


class _FrameMetadata(BaseModel):
    format: int = FRAME_FORMAT
    header: FrameHeader


class _ChannelPowers(BaseModel):
    """The mean power of a channel pass's input and output, from which `read_frame` restores the scale."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)


def write_frame(path: Path, header: FrameHeader, symbols: torch.Tensor) -> None:
    if is_npy(path):
        raise InputError("a .npy file cannot hold the header: name a SigMF file, such as message.sigmf-meta")
    metadata = add_extension_fields({"semlink:frame": _FrameMetadata(header=header).model_dump(mode="json")})
    with open_recording_writer(path, (len(symbols),), np.complex64, lambda: metadata) as write_samples:
        write_samples(symbols.numpy())


def read_frame(path: Path, header_path: Path | None, snr_db: float | None) -> tuple[FrameHeader, Received]:
    """Read received symbols, rescaled to the transmitted amplitude.

    `header_path` and `snr_db` override the recording's own header and SNR.
    """
    recording = open_recording(path)
    fields = recording.metadata["global"]
    header = _parse_header(read_global_fields(header_path) if header_path else fields, header_path or path)
    if recording.gaps:
        raise InputError(f"{path} is not one contiguous frame: core:global_index jumps at sample {min(recording.gaps)}")
    symbols = recording.read_samples(0, len(recording))
    snr_path = get_snr_path(recording.paths[0])
    if "semlink:snr" not in fields and snr_path.exists():
        fields = fields | _read_sidecar_fields(snr_path, len(recording), is_required=snr_db is None)
    snr = _read_snr(path, snr_path, fields.get("semlink:snr") if snr_db is None else snr_db, len(symbols))
    gain, input_power = _find_gain(path, symbols, float(snr[0]), fields)
    if gain != 1:
        logging.getLogger(__name__).warning(f"{path} has {gain:.3g} times a frame's amplitude, and is rescaled")
    if snr_db is None:
        snr = snr * input_power  # A channel's SNR is defined for an input of power 1.
    return header, Received.from_numpy(symbols / gain, snr)


def list_frame_files(path: Path) -> list[Path]:
    """Return the files that `read_frame` may read for the recording or header `path`."""
    with suppress(InputError):
        paths = open_recording(path).paths
        return [*paths, *get_output_paths(get_snr_path(paths[0]))]
    return get_output_paths(path)


def _parse_header(fields: SigmfFields, path: Path) -> FrameHeader:
    frame = fields.get("semlink:frame")
    if frame is None:
        raise InputError(
            f"{path} has no semlink header: pass the header file that `semlink encode` wrote",
            code="missing_header",
            parameter="header",
        )
    if isinstance(frame, dict) and frame.get("format") != FRAME_FORMAT:
        raise InputError(
            f"the frame has format {frame.get('format')}, and this semlink reads format {FRAME_FORMAT}: upgrade semlink"
        )
    return validate_model(_FrameMetadata, frame).header


def _read_snr(path: Path, snr_path: Path, snr_field: object, symbol_count: int) -> np.ndarray:
    """Return each symbol's linear SNR. `snr_field` is a value of `semlink:snr`."""
    match snr_field:
        case "file":
            sidecar = open_recording(snr_path, np.float32)
            if len(sidecar) != symbol_count:
                raise InputError(f"{snr_path} has {len(sidecar)} SNRs for {symbol_count} symbols")
            return sidecar.read_samples(0, symbol_count)
        case "noiseless":
            return np.full(symbol_count, np.inf, np.float32)
        case int() | float():
            snr_db = validate_model(ChannelOptions, {"snr_db": snr_field}).snr_db
            return np.full(symbol_count, db_to_linear(snr_db), np.float32)
    raise InputError(f"{path} does not record its SNR, so snr_db is required", code="missing_snr", parameter="snr_db")


def _read_sidecar_fields(snr_path: Path, symbol_count: int, *, is_required: bool) -> SigmfFields:
    """Return the extension fields for a recording that has none. A mismatched sidecar is ignored unless required."""
    with suppress(InputError):
        if len(open_recording(snr_path, np.float32)) == symbol_count:
            return {"semlink:snr": "file", "semlink:powers": read_global_fields(snr_path).get("semlink:powers")}
    return {"semlink:snr": "file"} if is_required else {}


def _find_gain(path: Path, symbols: np.ndarray, snr: float, fields: SigmfFields) -> tuple[float, float]:
    """Return the samples' amplitude relative to the transmitted frame, and the power at the channel's input."""
    power = compute_total_energy(symbols) / len(symbols)
    if not math.isfinite(power):
        raise InputError(f"{path} has a sample that is NaN or infinite")
    powers = validate_model(_ChannelPowers, fields["semlink:powers"]) if fields.get("semlink:powers") else None
    if powers and powers.input and powers.output and power:
        input_power = 1.0 if abs(powers.input - 1) < MIN_GAIN_ERROR else powers.input
        gain = math.sqrt(power / powers.output * input_power)
        return 1.0 if abs(gain - 1) < MIN_GAIN_ERROR else gain, input_power
    is_channel_output = fields.get("semlink:snr", "unknown") != "unknown"
    is_encoder_output = "semlink:frame" in fields and "semlink:snr" not in fields and abs(power - 1) < MIN_GAIN_ERROR
    if is_channel_output or is_encoder_output:
        return 1.0, 1.0
    if not power:
        raise InputError(f"the samples in {path} are all zero")
    return estimate_gain(power, snr, len(symbols)), 1.0
