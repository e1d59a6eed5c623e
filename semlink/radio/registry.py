"""The names of the built-in channel models, and the models that plugins add."""

from functools import cache
from typing import TYPE_CHECKING

from semlink.plugins import find_plugin_classes

if TYPE_CHECKING:
    from semlink.radio.fading import Fading

FLAT_CHANNELS = ("rayleigh", "rician")
TDL_CHANNELS = ("tdl-a", "tdl-b", "tdl-c", "tdl-d", "tdl-e")
CHANNELS = ("ideal", "awgn", *FLAT_CHANNELS, "fixed", "trace", *TDL_CHANNELS)


@cache
def get_plugin_channels() -> dict[str, type[Fading]]:
    """Return the plugins' fading models by name."""
    from semlink.radio.fading import Fading  # Imports Numba, which validating a built-in channel does not need.

    return find_plugin_classes(Fading, CHANNELS)
