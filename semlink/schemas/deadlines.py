"""Timeouts, and the time that a message adds to SEMLINK_DEADLINE_S.

Together the terms are several times the worst case on one CPU core. A generous deadline does not delay the detection of
a dead peer, which relies on keepalive pings.
"""

import math
from collections.abc import Sequence

from semlink.radio.settings import ChannelOptions
from semlink.schemas.requests import Request

STALL_TIMEOUT_S = 60.0

_TRANSFER_S_PER_SYMBOL = 1e-4  # A symbol is 8 bytes into the channel and 12 bytes out: 1.6 Mbit/s.
_DECODE_S_PER_TOKEN = 2e-2  # At low SNR, the text decoder scores 160 × 160 candidate bigrams for each token.
_DECODE_S_PER_PIXEL = 1e-5
_TDL_S_PER_DRAW = 2e-4  # The taps of one antenna pair for one OFDM symbol.
_DOPPLER_S_PER_SYMBOL = 4e-6  # Clarke's model, for each receive antenna.
_MAX_SYMBOLS_PER_TOKEN = 16


def estimate_delivery_time_s(symbol_count: int, shape: Sequence[int] = ()) -> float:
    """Return an upper bound on the time to transfer and decode a frame at any SNR.

    `shape` is the header's: [tokens], [height, width], or empty.
    """
    decode_s_per_element = _DECODE_S_PER_TOKEN if len(shape) == 1 else _DECODE_S_PER_PIXEL
    element_count = min(math.prod(shape), 2**32)  # The header is not validated yet, and gRPC's timeout can overflow.
    return symbol_count * _TRANSFER_S_PER_SYMBOL + element_count * decode_s_per_element


def estimate_fading_time_s(symbol_count: int, settings: ChannelOptions) -> float:
    """Return an upper bound on the time to draw time-varying fading. Block fading is negligible beside the transfer."""
    if settings.channel.startswith("tdl"):
        return symbol_count * settings.rx_antennas / settings.subcarriers * _TDL_S_PER_DRAW
    return symbol_count * settings.rx_antennas * _DOPPLER_S_PER_SYMBOL if settings.doppler_hz else 0.0


def estimate_request_time_s(request: Request) -> float:
    """Return an upper bound on the time that the services add to the deadline for `request`, at any task and rate."""
    token_count = len((request.text or "").encode(errors="replace"))  # A token has at least one byte.
    symbol_count = _MAX_SYMBOLS_PER_TOKEN * token_count
    time_s = estimate_delivery_time_s(symbol_count, [token_count])
    if request.image:
        from semlink.io.images import count_pixels

        pixel_count = count_pixels(request.image)
        symbol_count += pixel_count
        time_s += estimate_delivery_time_s(pixel_count, [pixel_count, 1])
    return time_s + estimate_fading_time_s(symbol_count, request)
