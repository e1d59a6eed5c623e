"""Link adaptation: selects the modulation and coding scheme (MCS) from the channel's statistics.

- `select_mcs_by_threshold` is for files, which HARQ retransmits until they are decoded.
- `select_mcs_by_utility` is for a message with a fixed symbol budget and no retransmission.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from semlink.errors import ConflictError
from semlink.radio.block_errors import estimate_block_success_probability
from semlink.radio.effective_snr import estimate_ergodic_snr_db
from semlink.radio.modem import TURBO_TAIL_BITS, Code
from semlink.radio.settings import MODULATIONS, ChannelSettings
from semlink.radio.transport_blocks import MESSAGE_CRC_BITS, Mcs, TransportBlockLayout

# Maps payload sizes in bits to the utility of a delivered message.
type UtilityFunction = Callable[[np.ndarray], np.ndarray]

# 0.5 dB above the lowest AWGN SNR, in steps of 0.5 dB, at which each MCS had no error in 24 full-size blocks.
MCS_THRESHOLDS_DB = {
    Mcs(2, 1 / 5): -3.0,
    Mcs(2, 1 / 3): 0.0,
    Mcs(2, 1 / 2): 2.0,
    Mcs(2, 2 / 3): 4.5,
    Mcs(4, 0.45): 6.5,
    Mcs(4, 0.6): 8.5,
    Mcs(4, 0.75): 11.0,
    Mcs(6, 0.6): 13.5,
    Mcs(6, 0.75): 16.0,
    Mcs(6, 0.9): 19.5,
}
MAX_REPETITIONS = 64
MIN_CODE_RATE = 1e-4
MAX_CODE_RATE = 948 / 1024
TURBO_CODE_RATE = 1 / 2
_CANDIDATE_RATE_COUNT = 2000
_MAX_LDPC_BLOCK_BITS = 8448
_MAX_LOW_RATE_LDPC_BLOCK_BITS = 3824  # 5G's longer blocks support no code rate below 1/3.
_MAX_TURBO_BLOCK_BITS = 6144


@dataclass(frozen=True)
class McsSelection:
    """`success_probability` is the estimate that all blocks pass. `layout.bit_count` is 0 if no MCS is usable."""

    mcs: Mcs
    layout: TransportBlockLayout
    success_probability: float


def select_mcs_by_threshold(settings: ChannelSettings) -> tuple[Mcs, int]:
    """Return the highest MCS that the channel's ergodic SNR supports, and the repetition count of each block."""
    snr_db = estimate_ergodic_snr_db(settings)
    supported = [mcs for mcs, threshold_db in MCS_THRESHOLDS_DB.items() if threshold_db <= snr_db]
    if supported:
        return supported[-1], 1
    lowest_mcs, threshold_db = next(iter(MCS_THRESHOLDS_DB.items()))
    repetition_count = math.ceil(10 ** ((threshold_db - snr_db) / 10))
    if repetition_count > MAX_REPETITIONS:
        raise ConflictError(
            f"the channel is too poor: an effective SNR of {snr_db:g} dB needs {repetition_count:,} repetitions "
            f"of each block, and the limit is {MAX_REPETITIONS}"
        )
    return lowest_mcs, repetition_count


def select_mcs_by_utility(
    symbol_snr: np.ndarray,
    symbol_count: int,
    utility: UtilityFunction,
    *,
    code: Code = "ldpc",
    modulation: str | None = None,
    code_rate: float | None = None,
    min_success_probability: float = 1e-3,
) -> McsSelection:
    """Return the MCS and block layout in `symbol_count` symbols that maximize success probability × `utility`.

    `symbol_snr` holds linear SNRs, [draws, symbols]. `modulation` and `code_rate` restrict the search. Candidates
    below `min_success_probability` are excluded.
    """
    fixed_rate = TURBO_CODE_RATE if code == "turbo" else code_rate
    empty_layout = TransportBlockLayout(1, 0, symbol_count, MODULATIONS["qpsk"], code)
    best = McsSelection(Mcs(empty_layout.bits_per_symbol, 0.0), empty_layout, success_probability=0.0)
    best_utility = 0.0 if min_success_probability else -1.0
    for name in [modulation] if modulation else MODULATIONS:
        bits_per_symbol = MODULATIONS[name]
        block_counts, block_bit_counts = _list_layouts(symbol_count, bits_per_symbol, code, fixed_rate)
        if not len(block_counts):
            continue
        block_probabilities = estimate_block_success_probability(
            symbol_snr, bits_per_symbol, symbol_count // block_counts, block_bit_counts + MESSAGE_CRC_BITS
        )
        probabilities = (block_probabilities**block_counts).mean(0)
        bit_counts = block_counts * block_bit_counts
        utilities = utility(bit_counts) + 1e-9 * np.log1p(bit_counts)  # The larger payload wins a tie.
        expected_utilities = np.where(probabilities >= min_success_probability, probabilities, 0.0) * utilities
        index = expected_utilities.argmax()
        if expected_utilities[index] > best_utility:
            block_count = int(block_counts[index])
            layout = TransportBlockLayout(
                block_count=block_count,
                block_bit_count=int(block_bit_counts[index]),
                block_symbol_count=symbol_count // block_count,
                bits_per_symbol=bits_per_symbol,
                code=code,
            )
            mcs = Mcs(bits_per_symbol, fixed_rate or _compute_code_rate(layout))
            best = McsSelection(mcs, layout, success_probability=float(probabilities[index]))
            best_utility = expected_utilities[index]
    return best


def _list_layouts(
    symbol_count: int, bits_per_symbol: int, code: Code, fixed_rate: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the block count, and the payload bits per block, of each layout that fills `symbol_count`."""
    rates = np.array([fixed_rate]) if fixed_rate else np.geomspace(MIN_CODE_RATE, MAX_CODE_RATE, _CANDIDATE_RATE_COUNT)
    if code == "turbo":
        max_block_bits = np.full(len(rates), _MAX_TURBO_BLOCK_BITS)
        tail_bit_count = TURBO_TAIL_BITS
    else:
        max_block_bits = np.where(rates > 0.34, _MAX_LDPC_BLOCK_BITS, _MAX_LOW_RATE_LDPC_BLOCK_BITS)
        tail_bit_count = 0
    block_counts = np.ceil(rates * (symbol_count * bits_per_symbol) / max_block_bits).astype(int)
    coded_bit_counts = symbol_count // block_counts * bits_per_symbol - tail_bit_count
    bit_counts = (rates * coded_bit_counts + 1e-6).astype(int) - MESSAGE_CRC_BITS
    block_counts, bit_counts = np.unique(np.stack([block_counts, bit_counts])[:, bit_counts > 0], axis=1)
    return block_counts, bit_counts


def _compute_code_rate(layout: TransportBlockLayout) -> float:
    return (layout.block_bit_count + layout.crc_bit_count) / (layout.block_symbol_count * layout.bits_per_symbol)
