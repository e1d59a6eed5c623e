"""Digital links that send a bitstream in a fixed symbol count, with link adaptation and no retransmission.

A bitstream is a non-negative integer. The transmitter knows the channel's statistics, but not its realization.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from semlink.errors import InputError
from semlink.radio.channel import Channel
from semlink.radio.effective_snr import MAX_PROBE_SYMBOL_COUNT, PROBE_DRAW_COUNT, probe_symbol_snr, sample_symbol_snr
from semlink.radio.link_adaptation import (
    MAX_CODE_RATE,
    MIN_CODE_RATE,
    TURBO_CODE_RATE,
    UtilityFunction,
    select_mcs_by_utility,
)
from semlink.radio.modem import Code
from semlink.radio.settings import ChannelSettings
from semlink.radio.transport_blocks import get_cached_codec
from semlink.schemas.evaluation import CodingReport
from semlink.utils.math import ceil_div


@dataclass(frozen=True)
class CodingConstraints:
    """The fixed part of the channel coding. Link adaptation selects each field that is None."""

    code: Code = "ldpc"
    modulation: str | None = None
    code_rate: float | None = None

    def __post_init__(self) -> None:
        if self.code_rate is None:
            return
        if self.code == "turbo" and self.code_rate != TURBO_CODE_RATE:
            raise InputError(
                f"the code rate of the turbo code must be 1/2, got {self.code_rate:g}", parameter="code_rate"
            )
        if not MIN_CODE_RATE <= self.code_rate <= MAX_CODE_RATE:
            raise InputError(
                f"the code rate must be between {MIN_CODE_RATE} and {MAX_CODE_RATE:.3f}, got {self.code_rate:g}",
                parameter="code_rate",
            )


class DigitalLink(ABC):
    """Sends any bitstream below 2^`bit_count` in `symbol_count` symbols."""

    bit_count: int
    coding: CodingReport

    def __init__(self, symbol_count: int, settings: ChannelSettings) -> None:
        if settings.qam is not None or settings.clip_db is not None:
            raise InputError("qam and clip_db must be unset for a digital scheme, which selects its own constellation")
        self.symbol_count = symbol_count
        self._channel = Channel(settings)

    @abstractmethod
    def transmit(self, bitstreams: list[int], seeds: list[int]) -> list[int | None]:
        """Send each bitstream with its channel seed. Return the received bitstreams, with None for each lost one."""


class IdealLink(DigitalLink):
    """A capacity-achieving code: a message is delivered if `bit_count` ≤ Σ log₂(1 + SNR) over its equalized symbols.

    This is a bound, so it has no CRC, and its receiver has perfect CSI regardless of `settings.csi`.
    """

    def __init__(self, symbol_count: int, settings: ChannelSettings, utility: UtilityFunction) -> None:
        super().__init__(symbol_count, settings.with_overrides({"csi": "perfect"}))
        self.coding = {"code": "ideal code"}
        symbol_snr = probe_symbol_snr(self._channel.simulator, symbol_count)
        capacities = np.sort(self._compute_capacity_bits(symbol_snr))[::-1]
        success_counts = np.arange(1, len(capacities) + 1)
        self.bit_count = int(capacities[np.argmax(utility(capacities) * success_counts)])

    def transmit(self, bitstreams: list[int], seeds: list[int]) -> list[int | None]:
        return [
            None if self._is_in_outage(seed) else bitstream for bitstream, seed in zip(bitstreams, seeds, strict=True)
        ]

    def _is_in_outage(self, seed: int) -> bool:
        symbol_snr = sample_symbol_snr(self._channel.simulator, 1, self.symbol_count, seed)
        return bool(self._compute_capacity_bits(symbol_snr)[0] < self.bit_count)

    def _compute_capacity_bits(self, symbol_snr: np.ndarray) -> np.ndarray:
        """Return the capacity of each channel realization, from linear SNRs of shape [realizations, symbols]."""
        return np.floor(self.symbol_count * np.log2(1 + symbol_snr).mean(1))


class CodedLink(DigitalLink):
    """Encodes, transmits and decodes every transport block. A message is lost if any block fails its CRC.

    Link adaptation excludes each MCS whose estimated success probability is below `min_success_probability`.
    `bit_count` is 0 if none remains.
    """

    def __init__(
        self,
        symbol_count: int,
        settings: ChannelSettings,
        utility: UtilityFunction,
        constraints: CodingConstraints,
        min_success_probability: float = 1e-3,
    ) -> None:
        super().__init__(symbol_count, settings)
        selection = select_mcs_by_utility(
            probe_symbol_snr(self._channel.simulator, symbol_count),
            symbol_count,
            utility,
            code=constraints.code,
            modulation=constraints.modulation,
            code_rate=constraints.code_rate,
            min_success_probability=min_success_probability,
        )
        self._layout = selection.layout
        self.bit_count = selection.layout.bit_count
        self.success_probability = selection.success_probability
        self.coding = {"code": constraints.code.upper()}
        if self.bit_count:
            self.coding["code_rate"] = round(selection.mcs.code_rate, 3)
            self.coding["modulation"] = selection.mcs.modulation.upper()

    def transmit(self, bitstreams: list[int], seeds: list[int]) -> list[int | None]:
        codec = get_cached_codec(self._layout)
        signals = codec.encode_blocks(self._segment_bitstreams(bitstreams))
        llrs = [
            codec.compute_llrs(self._channel(signal, seed=seed)) for signal, seed in zip(signals, seeds, strict=True)
        ]
        bits, crc_passed = codec.decode_blocks(torch.cat(llrs))
        decoded_bytes = np.packbits(bits.reshape(len(bitstreams), -1), axis=1, bitorder="little")
        return [
            int.from_bytes(message_bytes, "little") if block_results.all() else None
            for message_bytes, block_results in zip(decoded_bytes, crc_passed.reshape(len(bitstreams), -1), strict=True)
        ]

    def _segment_bitstreams(self, bitstreams: list[int]) -> np.ndarray:
        """Return the bits, least significant first, as [messages, blocks, block_bit_count]."""
        byte_count = ceil_div(self.bit_count, 8)
        data = b"".join(bitstream.to_bytes(byte_count, "little") for bitstream in bitstreams)
        packed = np.frombuffer(data, np.uint8).reshape(-1, byte_count)
        bits = np.unpackbits(packed, axis=1, count=self.bit_count, bitorder="little")
        return bits.reshape(len(bitstreams), self._layout.block_count, self._layout.block_bit_count)


def count_probe_symbols(symbol_count: int) -> int:
    """Return how many symbols link adaptation simulates on a fading channel for a link of `symbol_count` symbols."""
    return PROBE_DRAW_COUNT * min(symbol_count, MAX_PROBE_SYMBOL_COUNT)
