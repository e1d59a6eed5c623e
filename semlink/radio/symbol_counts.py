"""The channel uses that a message costs."""

from typing import TypedDict

from semlink.radio.settings import ChannelSettings


class SymbolCounts(TypedDict):
    """Complex symbols by purpose. `side` is the side information that depends on the content."""

    payload: int
    pilots: int
    side: int
    total: int


def count_symbols(payload_count: int, side_count: int, settings: ChannelSettings) -> SymbolCounts:
    """Count the payload, the side information, and the pilots that they need."""
    pilot_count = settings.count_pilot_symbols(payload_count + side_count)
    return {
        "payload": payload_count,
        "pilots": pilot_count,
        "side": side_count,
        "total": payload_count + pilot_count + side_count,
    }
