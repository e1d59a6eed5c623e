"""One channel realization: y = Hx / √Nt + n, then channel estimation and equalization."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from semlink.radio.draws import NOISE, PILOT_NOISE, complex_normal
from semlink.radio.equalizers import EQUALIZERS, compile_kernel
from semlink.radio.estimation import get_pilot_equalizer
from semlink.radio.fading import Fading, held
from semlink.radio.power_meter import PowerMeter

_GAINS_PER_BLOCK = 2**16  # This many entries of H fit in the CPU's cache.
_MIN_SLOTS_PER_BLOCK = 256


@dataclass(slots=True)
class SlotBlock:
    """Consecutive time slots from `start`, with H / √Nt, y and σ², shaped as in `equalizers`."""

    start: int
    h: np.ndarray
    y: np.ndarray
    noise_power: np.ndarray


@dataclass(slots=True)
class ChannelRealization:
    """The fading and noise of one `seed`, from the time slot `offset`. `noise_power` is σ² as [batch or 1, 1]."""

    fading: Fading
    noise_power: np.ndarray
    seed: int
    offset: int

    def propagate_and_equalize(
        self, signal: np.ndarray, meter: PowerMeter | None = None, *, add_noise: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the equalized `signal`, [batch, symbols], and its SNRs. `add_noise` does not affect the equalizer."""
        outputs = [self._equalize_block(block) for block in self.propagate(signal, meter, add_noise=add_noise)]
        if len(outputs) == 1:
            return outputs[0]
        return np.concatenate([symbols for symbols, _ in outputs], 1), np.concatenate([snr for _, snr in outputs], 1)

    def propagate(
        self, signal: np.ndarray, meter: PowerMeter | None = None, *, add_noise: bool = True
    ) -> Iterator[SlotBlock]:
        """Yield the received signal for `signal`, [batch, symbols]."""
        settings = self.fading.settings
        batch_size, symbol_count = signal.shape
        tx_antennas = settings.tx_antennas
        noise_shape = (settings.rx_antennas, batch_size)
        gains_per_slot = batch_size * tx_antennas * settings.rx_antennas
        max_slot_count = max(_MIN_SLOTS_PER_BLOCK, _GAINS_PER_BLOCK // gains_per_slot)
        symbol_index = 0
        while symbol_index < symbol_count:
            # In a partly filled last slot the remaining antennas are inactive: padding is never transmitted.
            stream_count = min(tx_antennas, symbol_count - symbol_index)
            start = self.offset + symbol_index // tx_antennas
            slot_count = min(max_slot_count, (symbol_count - symbol_index) // stream_count)
            h = self.fading.get_checked_gains(self.seed, batch_size, start, slot_count)
            h = np.ascontiguousarray(h if tx_antennas == 1 else h[:, :stream_count] * tx_antennas**-0.5)
            x = np.ascontiguousarray(signal[:, symbol_index : symbol_index + slot_count * stream_count])
            if add_noise and settings.channel != "ideal":
                unit_noise = complex_normal(self.seed, NOISE, start, slot_count, noise_shape)
            else:
                unit_noise = np.zeros((*noise_shape, slot_count), np.complex64)
            noise_power = self._get_noise_power(start, slot_count)
            y = _compute_received_signal(h, x, unit_noise, noise_power)
            if meter is not None:
                meter.record_reception(_compute_received_signal(h, x, np.zeros_like(y), noise_power), y)
            yield SlotBlock(start=start, h=h, y=y, noise_power=noise_power)
            symbol_index += slot_count * stream_count

    def _get_noise_power(self, start: int, count: int) -> np.ndarray:
        trace_noise_power = self.fading.get_noise_power(start, count)
        return self.noise_power if trace_noise_power is None else trace_noise_power

    def _equalize_block(self, block: SlotBlock) -> tuple[np.ndarray, np.ndarray]:
        settings = self.fading.settings
        if settings.csi == "pilots":
            slots = np.arange(block.start, block.start + block.y.shape[2])
            correlation = self.fading.compute_correlation(slots % settings.block) if settings.block else None
            equalizer = get_pilot_equalizer(self.fading)
            return equalizer.equalize(self._observe_pilots(block), correlation, block.y, block.noise_power)
        h = block.h
        if settings.csi == "none":
            h = np.eye(*h.shape[:2], dtype=np.complex64)[..., None, None] * settings.tx_antennas**-0.5
        return EQUALIZERS[settings.equalizer](h, block.y, block.noise_power)

    def _observe_pilots(self, block: SlotBlock) -> np.ndarray:
        """Orthogonal pilots at a fading block's first slot reduce exactly to H + E, with E ~ CN(0, σ² / pilots)."""
        settings = self.fading.settings
        _, batch_size, slot_count = block.y.shape
        stride = settings.block or 1
        shape = (settings.rx_antennas, settings.tx_antennas, batch_size)

        def draw_observations(first_index: int, count: int) -> np.ndarray:
            start = first_index * stride
            span = (count - 1) * stride + 1
            h = self.fading.get_checked_gains(self.seed, batch_size, start, span)[..., ::stride]
            noise_power = self._get_noise_power(start, span)[:, ::stride]
            unit_noise = complex_normal(self.seed, PILOT_NOISE, first_index, count, shape)
            return h + unit_noise * np.sqrt(noise_power / settings.pilots)

        return held(draw_observations, settings.block, block.start, slot_count)[:, : block.h.shape[1]]


@compile_kernel
def _compute_received_signal(h: np.ndarray, x: np.ndarray, y: np.ndarray, noise_power: np.ndarray) -> np.ndarray:
    """Overwrite `y`, which holds noise of power 1, with Hx + n."""
    antenna_count, batch_size, slot_count = y.shape
    stream_count = h.shape[1]
    gain_stride = h.shape[3] > 1
    noise_stride = noise_power.shape[1] > 1
    for row in range(batch_size):
        row_noise_power = noise_power[row % len(noise_power)]
        for r in range(antenna_count):
            for t in range(slot_count):
                y[r, row, t] *= np.sqrt(row_noise_power[t * noise_stride])
            for s in range(stream_count):
                gains = h[r, s, row % h.shape[2]]
                for t in range(slot_count):
                    y[r, row, t] += gains[t * gain_stride] * x[row, t * stream_count + s]
    return y
