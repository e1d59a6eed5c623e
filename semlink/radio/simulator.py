"""The channel on NumPy arrays. `Channel` adds gradients to it, and the channel service runs it without torch."""

import operator
from collections.abc import Iterable, Iterator
from typing import SupportsIndex

import numpy as np

from semlink.errors import InputError
from semlink.radio.fading import Fading, FixedGains, FlatFading, TraceReplay
from semlink.radio.power_meter import PowerMeter, compute_total_energy
from semlink.radio.realization import ChannelRealization
from semlink.radio.registry import CHANNELS, FLAT_CHANNELS, TDL_CHANNELS, get_plugin_channels
from semlink.radio.settings import MAX_SEED, ChannelSettings

MAX_ENERGY = 1e30  # Far below the float32 maximum.
MAX_OFFSET = 2**62


class ChannelSimulator:
    """Applies the channel of `settings` to contiguous complex64 signals."""

    def __init__(self, settings: ChannelSettings) -> None:
        self.settings = settings
        self.fading = _create_fading_model(settings)
        self._has_tx_impairments = settings.qam is not None or settings.clip_db is not None
        self._noise_power = self._compute_noise_power(np.array(settings.snr_db))

    def apply_channel(
        self, signal: np.ndarray, seed: int, offset: int, meter: PowerMeter
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the equalized `signal`, [symbols], and each symbol's linear SNR."""
        realization = self.create_realization(seed, offset)
        symbols, snr = realization.propagate_and_equalize(self.apply_tx_impairments(signal[None], meter), meter)
        return symbols[0], snr[0]

    def apply_tx_impairments(self, signal: np.ndarray, meter: PowerMeter | None) -> np.ndarray:
        """Validate `signal`, [batch, symbols], and return it after quantization and clipping."""
        if not signal.size:
            raise InputError("the signal is empty")
        energy = compute_total_energy(signal)
        if not energy <= MAX_ENERGY:
            raise InputError(
                "the signal has a sample that is NaN, infinite or too large: "
                f"its energy must be at most {MAX_ENERGY:g}, got {energy:g}"
            )
        transmitted = signal
        if self._has_tx_impairments:
            import torch  # No other setting needs it.

            from semlink.radio.impairments import quantize_and_clip

            transmitted = quantize_and_clip(torch.tensor(signal), self.settings).numpy()
        if meter is not None:
            meter.record_transmission(signal, transmitted)
        return transmitted

    def create_realization(self, seed: int, offset: int, snr_db: np.ndarray | None = None) -> ChannelRealization:
        """Return the fading and noise of `seed`, from the time slot `offset`. `snr_db` is [batch or 1]."""
        seed = _validate_integer("seed", seed, MAX_SEED)
        offset = _validate_integer("offset", offset, MAX_OFFSET)
        if snr_db is not None and self.settings.trace_snr_db:
            raise InputError("snr_db has no effect with trace_snr_db, which sets the SNR")
        noise_power = self._noise_power if snr_db is None else self._compute_noise_power(snr_db)
        return ChannelRealization(fading=self.fading, noise_power=noise_power, seed=seed, offset=offset)

    def align_to_slots(self, chunks: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """Rechunk a signal so that no chunk ends inside a time slot. Yield each chunk's `offset` and samples."""
        tx_antennas = self.settings.tx_antennas
        offset = 0
        remainder = np.empty(0, np.complex64)
        for chunk in chunks:
            pending = np.concatenate([remainder, chunk]) if len(remainder) else chunk
            slot_count = len(pending) // tx_antennas
            remainder = pending[slot_count * tx_antennas :]
            if slot_count:
                yield offset, pending[: slot_count * tx_antennas]
                offset += slot_count
        if len(remainder) or not offset:  # An empty signal is yielded too, so that the channel rejects it.
            yield offset, remainder

    def _compute_noise_power(self, snr_db: np.ndarray) -> np.ndarray:
        noise_power = np.asarray(10 ** (-snr_db / 10), np.float32).reshape(-1, 1)
        return np.zeros_like(noise_power) if self.settings.channel == "ideal" else noise_power


def _validate_integer(name: str, value: SupportsIndex, maximum: int) -> int:
    """Convert NumPy integers and scalar tensors, which the compiled loops do not accept."""
    try:
        integer = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, got {value!r:.80}") from None
    if not 0 <= integer <= maximum:
        raise InputError(f"{name} must be between 0 and {maximum}, got {integer}")
    return integer


def _create_fading_model(settings: ChannelSettings) -> Fading:
    if settings.channel not in CHANNELS:
        return get_plugin_channels()[settings.channel](settings)
    if settings.channel in TDL_CHANNELS:
        from semlink.radio.tdl import TappedDelayLine  # Sionna takes seconds to import.

        return TappedDelayLine(settings)
    if settings.channel in FLAT_CHANNELS:
        return FlatFading(settings)
    return TraceReplay(settings) if settings.channel == "trace" else FixedGains(settings)
