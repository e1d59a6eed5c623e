"""A semantic communication link that people can run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from semlink.client.http import Client
    from semlink.errors import SemlinkError
    from semlink.inference.link import Link
    from semlink.radio.channel import Channel

__all__ = ["Channel", "Client", "Link", "SemlinkError"]
__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "Channel": "radio.channel",
    "Client": "client.http",
    "Link": "inference.link",
    "SemlinkError": "errors",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `Client` and the command line start without torch."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'semlink' has no attribute {name!r}")
    return getattr(import_module(f"semlink.{_MODULE_BY_NAME[name]}"), name)
