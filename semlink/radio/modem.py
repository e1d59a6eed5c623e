"""Maps bits to symbols and back: a CRC, a scrambler, Sionna's 5G LDPC or LTE turbo code, and Gray-coded QAM."""

import binascii
import threading
import zlib
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.radio.signal import Received, to_symbols, to_values

Code = Literal["ldpc", "turbo"]
MIN_LDPC_RATE = 1 / 5
TURBO_TAIL_BITS = 8
MAX_DEMAPPER_SNR = 1e4
_MAX_TURBO_LLR = 20  # Sionna's turbo decoder works with probabilities, which larger LLRs overflow.
_LDPC_ITERATION_COUNTS = (8, 8, 16, 32)  # Only blocks whose CRC still fails continue to the next round.
_MAX_BATCH_BITS = 2**16  # Larger batches exceed the CPU's cache.


class Qam:
    """A constellation of mean power 1. Square QAM is two PAMs, which are much faster to demap separately."""

    def __init__(self, bits_per_symbol: int) -> None:
        self.axis_count = min(2, bits_per_symbol)
        self.bits_per_axis = bits_per_symbol // self.axis_count
        mapping = _import_sionna().mapping
        self._mapper = mapping.Mapper("pam", self.bits_per_axis, device="cpu")
        self._demapper = mapping.Demapper("app", "pam", self.bits_per_axis, device="cpu")

    def map_bits(self, bits: Tensor) -> Tensor:
        """Map [blocks, bits] to [blocks, symbols]. As in 5G, a symbol's bits alternate between its two axes."""
        levels = self._mapper(bits.view(len(bits), -1, self.bits_per_axis, self.axis_count).mT.flatten(1)).real
        return to_symbols(levels / 2**0.5) if self.axis_count == 2 else levels.to(torch.complex64)

    def compute_llrs(self, received: Received) -> Tensor:
        """Return the log-likelihood ratio ln p(1) / p(0) of each bit."""
        levels = to_values(received.symbols) * 2**0.5 if self.axis_count == 2 else received.symbols.real
        axis_snr = received.snr.clamp(1e-12, MAX_DEMAPPER_SNR).repeat_interleave(self.axis_count, -1)
        llrs = self._demapper(levels.to(torch.complex64), self.axis_count / axis_snr)
        return llrs.view(len(llrs), -1, self.axis_count, self.bits_per_axis).mT.flatten(1)


class Modem:
    """Encodes each block of `bit_count` bits, and its CRC, into `symbol_count` symbols.

    LDPC uses the lowest code rate that fits, and the turbo code has the rate 1/2. A shorter codeword is repeated.
    """

    def __init__(
        self, bit_count: int, symbol_count: int, bits_per_symbol: int, code: Code = "ldpc", crc_bit_count: int = 16
    ) -> None:
        self.bit_count = bit_count
        self.symbol_count = symbol_count
        self._code = code
        self._crc_bit_count = crc_bit_count
        self._qam = Qam(bits_per_symbol)
        self._coded_bit_count = symbol_count * bits_per_symbol
        info_bit_count = bit_count + crc_bit_count
        # Without scrambling, a run of equal bits would map to a few constellation points, at the wrong power.
        self._scrambler = np.random.default_rng(0).integers(2, size=info_bit_count, dtype=np.uint8)
        fec = _import_sionna().fec
        if code == "turbo":
            self._encoder = fec.turbo.TurboEncoder(constraint_length=4, rate=1 / 2, terminate=True, device="cpu")
            self._codeword_length = self._encoder(torch.zeros(1, info_bit_count)).shape[1]
        else:
            max_length = int(info_bit_count / MIN_LDPC_RATE) // bits_per_symbol * bits_per_symbol
            self._codeword_length = min(self._coded_bit_count, max_length)
            self._encoder = fec.ldpc.LDPC5GEncoder(info_bit_count, self._codeword_length, bits_per_symbol, device="cpu")
        self._decoder: Any = None
        self._turbo_lock = threading.Lock()

    def modulate(self, bits: np.ndarray) -> Tensor:
        """Map [blocks, bits] to [blocks, symbols]."""
        scrambled = np.concatenate([bits, self._compute_crc(bits)], 1) ^ self._scrambler
        codewords = self._encoder(torch.from_numpy(scrambled).float())
        return self._qam.map_bits(codewords[:, torch.arange(self._coded_bit_count) % self._codeword_length])

    def compute_llrs(self, received: Received) -> Tensor:
        """Return the codewords' LLRs, summed over their repetitions."""
        llrs = F.pad(self._qam.compute_llrs(received), (0, -self._coded_bit_count % self._codeword_length))
        return llrs.view(len(llrs), -1, self._codeword_length).sum(1)

    def decode(self, llrs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return each block's bits, and whether its CRC passed."""
        decode_batch = self._decode_turbo if self._code == "turbo" else self._decode_ldpc
        batch_size = max(1, _MAX_BATCH_BITS // self._codeword_length)
        info_bits = np.concatenate([decode_batch(batch) for batch in llrs.split(batch_size)])
        return info_bits[:, : self.bit_count], self._check_crc(info_bits)

    def _decode_turbo(self, llrs: Tensor) -> np.ndarray:
        with self._turbo_lock:  # Sionna's decoder sets its block lengths during its first call.
            if self._decoder is None:
                self._decoder = _import_sionna().fec.turbo.TurboDecoder(self._encoder, num_iter=8, device="cpu")
            return self._decoder(llrs.clamp(-_MAX_TURBO_LLR, _MAX_TURBO_LLR)).byte().numpy() ^ self._scrambler

    def _decode_ldpc(self, llrs: Tensor) -> np.ndarray:
        if self._decoder is None:
            self._decoder = _import_sionna().fec.ldpc.LDPC5GDecoder(
                self._encoder, cn_update="boxplus", return_state=True, device="cpu"
            )
        info_bits = np.zeros((len(llrs), len(self._scrambler)), np.uint8)
        pending_indices = np.arange(len(llrs))
        state = None
        for iteration_count in _LDPC_ITERATION_COUNTS:
            bits, state = self._decoder(llrs[pending_indices], num_iter=iteration_count, msg_v2c=state)
            info_bits[pending_indices] = bits.byte().numpy() ^ self._scrambler
            has_failed = ~self._check_crc(info_bits[pending_indices])
            pending_indices = pending_indices[has_failed]
            state = state[has_failed]
            if not len(pending_indices):
                break
        return info_bits

    def _check_crc(self, info_bits: np.ndarray) -> np.ndarray:
        return (self._compute_crc(info_bits[:, : self.bit_count]) == info_bits[:, self.bit_count :]).all(1)

    def _compute_crc(self, bits: np.ndarray) -> np.ndarray:
        """Return CRC-32, or 5G's CRC-16, as [blocks, CRC bits]."""
        blocks = (block.tobytes() for block in np.packbits(bits, 1))
        checksums = [zlib.crc32(block) if self._crc_bit_count == 32 else binascii.crc_hqx(block, 0) for block in blocks]
        return (np.array(checksums)[:, None] >> np.arange(self._crc_bit_count) & 1).astype(np.uint8)


@cache
def _import_sionna() -> Any:
    """Import Sionna on first use, because it takes seconds. The import reseeds torch's global generator."""
    with torch.random.fork_rng():
        import sionna.phy
    return sionna.phy
