"""Benchmarks semlink's channel against Sionna's in one process.

Both sample a new Rayleigh H for every time slot, add noise at 10 dB, and return the LMMSE estimates with their SNRs.
Sionna runs with and without whitening, and the faster of the two is reported.
"""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from sionna.phy.channel import FlatFadingChannel
from sionna.phy.mimo import lmmse_equalizer

from semlink.benchmark.rows import BenchmarkRow, build_row
from semlink.radio.channel import Channel

type ChannelFunction = Callable[[torch.Tensor], object]

_NOISE_POWER = 0.1
_ROUND_COUNT_BY_SYMBOL_COUNT = {512: 500, 262_144: 15}


def benchmark_channel() -> Iterator[BenchmarkRow]:
    for antenna_count in (1, 4):
        channels: list[ChannelFunction] = [
            Channel(channel="rayleigh", snr_db=10, coherence=1, tx_antennas=antenna_count, rx_antennas=antenna_count),
            _build_sionna_channel(antenna_count, whiten=True),
            _build_sionna_channel(antenna_count, whiten=False),
        ]
        for symbol_count, round_count in _ROUND_COUNT_BY_SYMBOL_COUNT.items():
            semlink_ms, *sionna_times_ms = _measure_median_times_ms(channels, symbol_count, round_count)
            case = f"channel, {antenna_count} × {antenna_count}, {symbol_count:,} symbols"
            yield build_row(case, peer="Sionna", unit="ms", ours=semlink_ms, theirs=min(sionna_times_ms))


def _build_sionna_channel(antenna_count: int, *, whiten: bool) -> ChannelFunction:
    channel = FlatFadingChannel(antenna_count, antenna_count, return_channel=True)
    noise_covariance = _NOISE_POWER * antenna_count * torch.eye(antenna_count, dtype=torch.complex64)

    def apply_channel(signal: torch.Tensor) -> object:
        received, gains = channel(signal.view(-1, antenna_count), _NOISE_POWER * antenna_count)
        return lmmse_equalizer(received, gains, noise_covariance, whiten_interference=whiten)

    return apply_channel


def _measure_median_times_ms(channels: list[ChannelFunction], symbol_count: int, round_count: int) -> list[float]:
    """The channels alternate, on a new signal in each round, so that background load affects them equally."""
    durations_s: list[list[float]] = [[] for _ in channels]
    for _ in range(round_count):
        signal = torch.randn(symbol_count, dtype=torch.complex64)
        for channel, channel_durations_s in zip(channels, durations_s, strict=True):
            start_time = time.perf_counter()
            channel(signal)
            channel_durations_s.append(time.perf_counter() - start_time)
    return [1000 * statistics.median(channel_durations_s) for channel_durations_s in durations_s]
