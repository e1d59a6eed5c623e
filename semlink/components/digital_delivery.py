"""Lossless delivery of a file as transport blocks, with HARQ and Chase combining."""

import numpy as np
import torch
from torch import Tensor

from semlink.errors import InputError
from semlink.radio.link_adaptation import MCS_THRESHOLDS_DB
from semlink.radio.signal import Received
from semlink.radio.transport_blocks import Mcs, TransportBlockCodec, segment_file


class _SegmentedFile:
    """The segmentation of a file of `file_bytes` into equal transport blocks, which both ends derive alike."""

    def __init__(self, file_bytes: int, mcs: Mcs) -> None:
        if mcs not in MCS_THRESHOLDS_DB:
            raise InputError(f"unsupported modulation and coding scheme {mcs}")
        layout = segment_file(file_bytes, mcs)
        self.file_bytes = file_bytes
        self.block_count = layout.block_count
        self.block_bytes = layout.block_bit_count // 8
        self.symbols_per_block = layout.block_symbol_count
        self._codec = TransportBlockCodec(layout)


class TransportBlockEncoder(_SegmentedFile):
    """Maps a file's transport blocks to unit-power symbols."""

    def modulate_blocks(self, file: bytes, block_indices: list[int]) -> Tensor:
        size = self.block_bytes
        payload = b"".join(file[index * size : (index + 1) * size].ljust(size, b"\0") for index in block_indices)
        bits = np.unpackbits(np.frombuffer(payload, np.uint8)).reshape(len(block_indices), -1)
        return self._codec.encode_blocks(bits)


class HarqBuffer(_SegmentedFile):
    """Sums the LLRs of each block's transmissions (Chase combining) until the block's CRC passes."""

    def __init__(self, file_bytes: int, mcs: Mcs) -> None:
        super().__init__(file_bytes, mcs)
        self._llrs: dict[int, Tensor] = {}
        self._decoded_blocks: dict[int, bytes] = {}

    def add_transmission(self, block_indices: list[int], received: Received) -> None:
        if not all(0 <= index < self.block_count for index in block_indices):
            raise InputError(f"block indices must be below {self.block_count}, got {block_indices}")
        expected_count = len(block_indices) * self.symbols_per_block
        if len(received.symbols) != expected_count:
            raise InputError(
                f"expected {expected_count} symbols for blocks {block_indices}, got {len(received.symbols)}"
            )
        for index, llrs in zip(block_indices, self._codec.compute_llrs(received), strict=True):
            self._llrs[index] = self._llrs.get(index, 0) + llrs

    def decode_blocks(self, block_indices: list[int]) -> list[int]:
        """Decode these blocks, and return the indices of those whose CRC fails."""
        bits, crc_results = self._codec.decode_blocks(torch.stack([self._llrs[index] for index in block_indices]))
        for index, block, crc_passed in zip(block_indices, np.packbits(bits, 1), crc_results, strict=True):
            if crc_passed:
                self._decoded_blocks[index] = block.tobytes()
                del self._llrs[index]
        return [index for index in block_indices if index not in self._decoded_blocks]

    def assemble_file(self) -> bytes | None:
        """Return the file, or None until every block is decoded."""
        if len(self._decoded_blocks) < self.block_count:
            return None
        return b"".join(self._decoded_blocks[index] for index in range(self.block_count))[: self.file_bytes]
