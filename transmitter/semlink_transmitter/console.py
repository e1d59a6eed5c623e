"""Serves the web console and its sample inputs."""

from pathlib import Path
from typing import TypedDict

import fastapi
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles

from semlink import samples
from semlink.radio.registry import get_plugin_channels
from semlink.radio.settings import ChannelSettingsDict

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_CHANNEL_PRESETS: dict[str, ChannelSettingsDict] = {
    "AWGN": {"channel": "awgn"},
    "Rayleigh, block fading": {"channel": "rayleigh"},
    "Rayleigh, fast fading": {"channel": "rayleigh", "coherence": 1},
    "Rician": {"channel": "rician"},
    "2 × 2 MIMO with pilots": {"channel": "rayleigh", "tx_antennas": 2, "rx_antennas": 2, "csi": "pilots"},
    "OFDM, TDL-C": {"channel": "tdl-c"},
    "Ideal": {"channel": "ideal"},
}

router = fastapi.APIRouter(include_in_schema=False)


class ConsolePresets(TypedDict):
    """The paths of the sample images, an example input by task name, and channel settings by label."""

    images: list[str]
    examples: dict[str, dict[str, str]]
    channels: dict[str, ChannelSettingsDict]


def mount_static_files(app: fastapi.FastAPI) -> None:
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/samples", StaticFiles(directory=samples.FOLDER))


@router.get("/")
def get_index_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "index.html", headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})


@router.get("/presets")
def get_presets() -> ConsolePresets:
    plugin_presets = {name: ChannelSettingsDict(channel=name) for name in get_plugin_channels()}
    return ConsolePresets(
        images=samples.list_sample_images(), examples=samples.EXAMPLES, channels=_CHANNEL_PRESETS | plugin_presets
    )
