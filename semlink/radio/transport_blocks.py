"""Transport blocks: segmentation, channel coding and interleaving, for component delivery and the digital baseline."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from semlink.errors import InputError
from semlink.radio.modem import Code, Modem
from semlink.radio.settings import MODULATIONS
from semlink.radio.signal import Received
from semlink.utils.math import ceil_div

MESSAGE_CRC_BITS = 16
FILE_CRC_BITS = 32
_MAX_FILE_BLOCK_BYTES = 474  # With its CRC, the longest block that 5G's low code rates support.
_MIN_FILE_BLOCK_BYTES = 16  # Rounding to whole symbols would raise a shorter block above the highest code rate.
_MODULATION_NAMES = {bits_per_symbol: name for name, bits_per_symbol in MODULATIONS.items()}


class Mcs(NamedTuple):
    """A modulation and coding scheme."""

    bits_per_symbol: int
    code_rate: float

    @property
    def modulation(self) -> str:
        return _MODULATION_NAMES[self.bits_per_symbol]


@dataclass(frozen=True)
class TransportBlockLayout:
    """Equal blocks, each of which encodes `block_bit_count` payload bits and a CRC into `block_symbol_count`."""

    block_count: int
    block_bit_count: int
    block_symbol_count: int
    bits_per_symbol: int
    code: Code = "ldpc"
    crc_bit_count: int = MESSAGE_CRC_BITS

    @property
    def bit_count(self) -> int:
        """The payload bits of all blocks."""
        return self.block_count * self.block_bit_count


def segment_file(file_bytes: int, mcs: Mcs) -> TransportBlockLayout:
    """Return the fewest LDPC blocks of whole bytes that hold a file of `file_bytes`."""
    if file_bytes < 1:
        raise InputError(f"file_bytes must be at least 1, got {file_bytes}")
    block_count = ceil_div(file_bytes, _MAX_FILE_BLOCK_BYTES)
    block_bit_count = 8 * max(_MIN_FILE_BLOCK_BYTES, ceil_div(file_bytes, block_count))
    return TransportBlockLayout(
        block_count=block_count,
        block_bit_count=block_bit_count,
        block_symbol_count=int((block_bit_count + FILE_CRC_BITS) / mcs.code_rate / mcs.bits_per_symbol),
        bits_per_symbol=mcs.bits_per_symbol,
        crc_bit_count=FILE_CRC_BITS,
    )


class TransportBlockCodec:
    """Encodes and decodes the blocks of `layout`. A transmission may hold any number of them, as in HARQ."""

    def __init__(self, layout: TransportBlockLayout) -> None:
        self.layout = layout
        self._modem = Modem(
            layout.block_bit_count, layout.block_symbol_count, layout.bits_per_symbol, layout.code, layout.crc_bit_count
        )

    def encode_blocks(self, bits: np.ndarray) -> Tensor:
        """Map uint8 `bits`, [..., blocks, bits], to unit-power symbols, [..., blocks · symbols].

        The blocks are interleaved symbol by symbol, so that a fade is spread over all of them.
        """
        symbols = self._modem.modulate(bits.reshape(-1, self.layout.block_bit_count))
        return symbols.view(*bits.shape[:-1], -1).mT.flatten(-2)

    def compute_llrs(self, received: Received) -> Tensor:
        """Deinterleave one transmission, [blocks · symbols], and return its LLRs as [blocks, codeword bits]."""
        shape = (self.layout.block_symbol_count, -1)
        return self._modem.compute_llrs(Received(received.symbols.view(shape).T, received.snr.view(shape).T))

    def decode_blocks(self, llrs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the payload bits, [blocks, bits], and whether each block's CRC passed."""
        return self._modem.decode(llrs)


@lru_cache(maxsize=64)
def get_cached_codec(layout: TransportBlockLayout) -> TransportBlockCodec:
    """Return a shared codec, because constructing Sionna's encoder and decoder is slow."""
    return TransportBlockCodec(layout)
