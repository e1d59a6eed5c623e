"""A cache of the channel service's default settings."""

import time
from dataclasses import dataclass

from semlink.radio.settings import ChannelSettings
from semlink.serving.grpc.channel_client import ChannelClient

_MAX_ENTRY_COUNT = 64


@dataclass(frozen=True)
class _CacheEntry:
    settings: ChannelSettings
    expiry_time: float


class ChannelDefaultsCache:
    """Caches each receiver's channel defaults for `ttl_s`. The caller must detect a stale entry and `clear` it."""

    def __init__(self, channel: ChannelClient, ttl_s: float = 1.0) -> None:
        self._channel = channel
        self._ttl_s = ttl_s
        self._entries: dict[str, _CacheEntry] = {}
        self._first_receiver_name = ""

    def get_defaults(self, receiver_name: str) -> ChannelSettings:
        """Return the defaults for `receiver_name`, or for the first receiver if it is empty."""
        now = time.monotonic()
        entry = self._entries.get(receiver_name)
        if entry and now < entry.expiry_time:
            return entry.settings
        # The first receiver may have its own SNR, so it is queried by name.
        settings = self._channel.get_defaults(receiver_name or self._get_first_receiver_name())
        if len(self._entries) >= _MAX_ENTRY_COUNT:
            self._entries.clear()
        self._entries[receiver_name] = _CacheEntry(settings, now + self._ttl_s)
        return settings

    def clear(self) -> None:
        self._entries.clear()
        self._first_receiver_name = ""

    def _get_first_receiver_name(self) -> str:
        name = self._first_receiver_name or self._channel.describe_receiver("").receiver
        self._first_receiver_name = name
        return name
