"""Channel settings: their defaults, their validation, and the channels that each applies to."""

import math
import secrets
import statistics
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypedDict, cast, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from semlink.radio.registry import CHANNELS, FLAT_CHANNELS, TDL_CHANNELS, get_plugin_channels
from semlink.utils.math import ceil_div
from semlink.utils.validation import AnyCase, Decibels, validate_model

MAX_ANTENNAS = 16
MAX_TRACE_LENGTH = 100_000
MAX_SEED = 2**63 - 1
TRAINING_SNR_RANGE_DB = (-6.0, 18.0)  # The SNRs that models and components are trained for.
Modulation = Literal["bpsk", "qpsk", "16qam", "64qam", "256qam"]
MODULATIONS = dict(zip(get_args(Modulation), (1, 2, 4, 6, 8), strict=True))  # Bits per symbol.

_QAM_ORDERS = (4, 16, 64, 256, 1024, 4096)
_PLUGIN = "a plugin's"
_NOISY_CHANNELS = (*CHANNELS[1:], _PLUGIN)
_APPLIES_TO = {
    "k_factor": ("rician",),
    "coherence": (*FLAT_CHANNELS, "trace", _PLUGIN),
    "parameters": (_PLUGIN,),
    "h": ("fixed",),
    **dict.fromkeys(["tx_antennas", "rx_antennas"], (*FLAT_CHANNELS, *TDL_CHANNELS, "fixed", _PLUGIN)),
    "doppler_hz": (*FLAT_CHANNELS, *TDL_CHANNELS),
    "symbol_rate_hz": FLAT_CHANNELS,
    **dict.fromkeys(["delay_spread_s", "subcarriers", "subcarrier_spacing_hz"], TDL_CHANNELS),
    **dict.fromkeys(["trace_snr_db", "trace_gain"], ("trace",)),
    **dict.fromkeys(["csi", "pilots", "pilot_spacing", "equalizer"], _NOISY_CHANNELS),
}


class ChannelSettingsDict(TypedDict, total=False):
    """Channel settings in their JSON form, in which a complex gain is a string such as "0.5-1j"."""

    channel: str
    snr_db: float
    k_factor: float
    coherence: int | None
    tx_antennas: int
    rx_antennas: int
    h: list[list[str]] | None
    doppler_hz: float
    symbol_rate_hz: float
    delay_spread_s: float
    subcarriers: int
    subcarrier_spacing_hz: float
    trace_snr_db: list[float] | None
    trace_gain: list[str] | None
    parameters: dict[str, float] | None
    csi: Literal["perfect", "pilots", "none"]
    pilots: int
    pilot_spacing: int
    equalizer: Literal["lmmse", "zf"]
    clip_db: float | None
    qam: int | None


def _check_gain(gain: complex) -> complex:
    if not math.hypot(gain.real, gain.imag) <= 1e4:
        raise ValueError("a gain must be finite, and at most 10,000 in magnitude")
    return gain


def _convert_to_list(value: Any) -> Any:
    """Convert an array, a tensor, or the JSON text of a form field or a flag."""
    if not isinstance(value, str | bytes):
        return value.tolist() if hasattr(value, "tolist") else value
    if len(value) > 64 * MAX_TRACE_LENGTH:
        raise ValueError(f"it may hold at most {MAX_TRACE_LENGTH:,} values")
    return from_json(value)


AsList = BeforeValidator(_convert_to_list)
Gain = Annotated[complex, AfterValidator(_check_gain)]
Antennas = Annotated[int, Field(ge=1, le=MAX_ANTENNAS)]


class ChannelOptions(BaseModel):
    """A subset of the channel settings, which overrides the defaults."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    channel: Annotated[str, AnyCase] = Field(
        "awgn", max_length=64, description=f"One of {', '.join(CHANNELS)}, or {_PLUGIN}.", examples=list(CHANNELS)
    )
    snr_db: Decibels = Field(12.0, description="Es/N0 at each receive antenna, for a signal of power 1.")
    k_factor: float = Field(
        4.0, ge=0, le=1e6, description="Rician K: line-of-sight power over scattered power, linear."
    )
    coherence: int | None = Field(
        None, ge=1, le=2**40, description="Time slots that share a fade (default: all) or a trace entry (default: 1)."
    )
    tx_antennas: Antennas = Field(1, description="Transmit antennas, each with its own stream.")
    rx_antennas: Antennas = Field(1, description="Receive antennas.")
    h: Annotated[list[list[Gain]] | None, AsList] = Field(
        None, description="The fixed channel's matrix, one row for each receive antenna."
    )
    doppler_hz: float = Field(0.0, ge=0, le=1e6, description="Maximum Doppler shift. Above 0, fades change smoothly.")
    symbol_rate_hz: float = Field(
        15e3, ge=1, le=1e12, description="Time slots per second, for flat fading with Doppler."
    )
    delay_spread_s: float = Field(100e-9, ge=0, le=1e-3, description="RMS delay spread of a TDL profile.")
    subcarriers: int = Field(288, ge=1, le=4096, description="OFDM subcarriers.")
    subcarrier_spacing_hz: float = Field(30e3, ge=1, le=1e9, description="OFDM subcarrier spacing.")
    trace_snr_db: Annotated[list[Decibels] | None, AsList] = Field(
        None, min_length=1, max_length=MAX_TRACE_LENGTH, description="SNRs to replay."
    )
    trace_gain: Annotated[list[Gain] | None, AsList] = Field(
        None, min_length=1, max_length=MAX_TRACE_LENGTH, description="Amplitudes h to replay."
    )
    parameters: Annotated[dict[str, float] | None, AsList] = Field(
        None, max_length=32, description="A plugin channel's parameters by name, as JSON."
    )
    csi: Annotated[Literal["perfect", "pilots", "none"], AnyCase] = Field(
        "perfect", description="The receiver's channel state information."
    )
    pilots: int = Field(2, ge=1, le=1024, description="Pilot slots for each transmit antenna in each estimate.")
    pilot_spacing: int = Field(12, ge=1, le=2**40, description="Time slots between estimates, with Doppler or TDL.")
    equalizer: Annotated[Literal["lmmse", "zf"], AnyCase] = Field("lmmse", description="LMMSE or zero-forcing.")
    clip_db: float | None = Field(None, ge=-20, le=60, description="Limit each symbol's power to this many dB above 1.")
    qam: int | None = Field(None, description="Round each symbol to this square QAM: 4, 16, 64, 256, 1024 or 4096.")

    @model_validator(mode="before")
    @classmethod
    def _infer_channel(cls, fields: Any) -> Any:
        for name in ("h", "trace_snr_db", "trace_gain"):
            if isinstance(fields, dict) and fields.get(name) is not None:
                return {"channel": _APPLIES_TO[name][0]} | fields
        return fields

    @model_validator(mode="before")
    @classmethod
    def _reject_booleans(cls, fields: Any) -> Any:
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if isinstance(value, bool) and (field := cls.model_fields.get(name)) and field.annotation is not bool:
                raise ValueError(f"{name} cannot be true or false")
        return fields

    def dump_overrides(self) -> ChannelSettingsDict:
        """Return the channel settings that the caller set."""
        return cast(ChannelSettingsDict, self.model_dump(mode="json", include=self.model_fields_set & _SETTING_NAMES))


_SETTING_NAMES = frozenset(ChannelOptions.model_fields)


class LinkOptions(ChannelOptions):
    """The channel overrides, seed and receiver of one message or push."""

    seed: int | None = Field(None, ge=0, le=MAX_SEED, description="Fixes the noise and the fades. Random by default.")
    receiver: str | None = Field(None, max_length=64, description="The receiver's name.")


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or a random one that is small enough for every JSON parser to represent exactly."""
    return secrets.randbits(48) if seed is None else seed


class ChannelSettings(ChannelOptions):
    """A complete, validated set of channel settings."""

    @model_validator(mode="before")
    @classmethod
    def _infer_antenna_counts(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "h" in fields:
            h = validate_model(ChannelOptions, {"h": fields["h"]}).h
            if h and h[0]:
                return {"rx_antennas": len(h), "tx_antennas": len(h[0])} | fields
        return fields

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.channel not in CHANNELS:
            self._check_plugin_channel()
        for name in self.model_fields_set:
            is_default = getattr(self, name) == ChannelOptions.model_fields[name].default
            if not is_default and (reason := self._explain_no_effect(name)):
                raise ValueError(f"{name} {reason}")
        if self.qam is not None and self.qam not in _QAM_ORDERS:
            raise ValueError(f"qam must be 4, 16, 64, 256, 1024 or 4096, got {self.qam}")
        if self.channel == "trace" and (self.trace_snr_db is None) == (self.trace_gain is None):
            raise ValueError("the trace channel needs either trace_snr_db or trace_gain")
        if self.csi == "none" and self.tx_antennas != self.rx_antennas:
            raise ValueError(
                "with csi none, antenna i's output is the estimate of stream i, so tx_antennas must equal rx_antennas"
            )
        if self.csi == "pilots" and self.channel in TDL_CHANNELS and self.subcarriers % self.pilot_spacing:
            raise ValueError(f"pilot_spacing ({self.pilot_spacing}) must divide subcarriers ({self.subcarriers})")
        row_lengths = [len(row) for row in self.h or []]
        if self.channel == "fixed" and row_lengths != [self.tx_antennas] * self.rx_antennas:
            raise ValueError(
                f"the fixed channel needs h of shape {self.rx_antennas} × {self.tx_antennas} "
                f"(receive × transmit antennas), but its rows have the lengths {row_lengths[:MAX_ANTENNAS]}"
            )
        if self.equalizer == "zf":
            self._check_invertible()
        return self

    def _check_plugin_channel(self) -> None:
        plugin_channels = get_plugin_channels()
        if self.channel not in plugin_channels:
            raise ValueError(f"unknown channel {self.channel!r}: use {', '.join([*CHANNELS, *plugin_channels])}")
        defaults = plugin_channels[self.channel].defaults
        unknown_names = (self.parameters or {}).keys() - defaults.keys()
        if unknown_names:
            raise ValueError(f"{self.channel} has no parameter {min(unknown_names)[:80]!r}, only {list(defaults)}")

    def _check_invertible(self) -> None:
        import numpy as np  # `semlink --help` and `Client` import this module.

        if self.tx_antennas > self.rx_antennas:
            raise ValueError("zero-forcing needs at least as many receive as transmit antennas: use lmmse")
        if (self.h and np.linalg.matrix_rank(self.h, rtol=1e-6) < self.tx_antennas) or 0 in (self.trace_gain or []):
            raise ValueError("H is singular, so zero-forcing cannot invert it: use lmmse")

    def _explain_no_effect(self, name: str) -> str | None:
        """Return why the setting `name` has no effect on this channel, or None if it has one."""
        channel = self.channel if self.channel in CHANNELS else _PLUGIN
        if channel not in _APPLIES_TO.get(name, (channel,)):
            return f"does not apply to the {self.channel} channel, only to {', '.join(_APPLIES_TO[name])}"
        conditions = {
            "snr_db": (self.trace_snr_db is None, "has no effect with trace_snr_db, which sets the SNR"),
            "coherence": (not self.doppler_hz, "and doppler_hz are mutually exclusive: set only one"),
            "symbol_rate_hz": (self.doppler_hz, "needs doppler_hz"),
            "pilots": (self.csi == "pilots", "needs csi pilots"),
            "pilot_spacing": (
                self.csi == "pilots" and self._varies_within_block,
                "needs csi pilots, and doppler_hz or a TDL channel",
            ),
            "equalizer": (self.csi != "none", "needs csi perfect or pilots"),
        }
        has_effect, reason = conditions.get(name, (True, None))
        return None if has_effect else reason

    @property
    def _varies_within_block(self) -> bool:
        return bool(self.doppler_hz) or self.channel in TDL_CHANNELS

    @property
    def block(self) -> int | None:
        """The number of time slots per fading block or channel estimate. None means the whole signal."""
        if self._varies_within_block:
            return self.pilot_spacing
        return self.coherence or (1 if self.channel == "trace" else None)

    @cached_property
    def mean_snr_db(self) -> float:
        """`snr_db`, or the mean of `trace_snr_db`."""
        return statistics.fmean(self.trace_snr_db or [self.snr_db])

    @cached_property
    def mean_gain_power(self) -> float:
        """E|h|², which is 1 unless `h` or `trace_gain` is set."""
        gains = self.trace_gain or [gain for row in self.h or [[1]] for gain in row]
        return statistics.fmean(abs(gain) ** 2 for gain in gains)

    def count_time_slots(self, symbol_count: int) -> int:
        return ceil_div(symbol_count, self.tx_antennas)

    def count_pilot_symbols(self, symbol_count: int) -> int:
        """Return the pilot overhead of `symbol_count`. Each estimate takes pilots · Nt slots on all Nt antennas."""
        if self.csi != "pilots":
            return 0
        estimate_count = ceil_div(self.count_time_slots(symbol_count), self.block) if self.block else 1
        return estimate_count * self.pilots * self.tx_antennas**2

    def dump_effective(self) -> ChannelSettingsDict:
        """Return the settings that have an effect, which are sufficient to reconstruct this channel."""
        return self._effective_settings.copy()

    @cached_property
    def _effective_settings(self) -> ChannelSettingsDict:
        fields = self.model_dump(mode="json", exclude_none=True)
        effective = {name: value for name, value in fields.items() if not self._explain_no_effect(name)}
        return cast(ChannelSettingsDict, effective)

    def with_overrides(self, overrides: Mapping[str, object]) -> ChannelSettings:
        """Return these defaults with `overrides` applied, without the defaults that then have no effect.

        Overriding `channel` resets every other setting except `snr_db`.
        """
        if not overrides:
            return self
        fields: dict[str, Any] = dict(validate_model(ChannelOptions, overrides).dump_overrides())
        defaults = {"snr_db": self.snr_db} if "channel" in fields else self.model_dump(exclude_defaults=True)
        merged = ChannelSettings.model_construct(**defaults | fields)
        applicable_defaults = {name: value for name, value in defaults.items() if not merged._explain_no_effect(name)}
        return validate_model(ChannelSettings, applicable_defaults | fields)
