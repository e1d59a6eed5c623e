"""What the services exchange about one frame, besides its symbols."""

from dataclasses import dataclass

from semlink.radio.measurements import PowerMeasurements
from semlink.radio.settings import ChannelSettings
from semlink.schemas.results import TaskResult


@dataclass(frozen=True)
class FrameHeader:
    """All that a receiver gets besides the symbols. Only `shape` depends on the source.

    `model` is the digest of the task that encoded the frame.
    """

    task: str
    rate: float
    shape: tuple[int, ...]
    model: str
    gallery: str = ""
    tuned_snr_db: int | None = None


@dataclass(frozen=True)
class ChannelReport:
    """The settings and seed that the channel applied to one signal, and what it measured."""

    settings: ChannelSettings
    seed: int
    measured: PowerMeasurements
    channel_ms: float


@dataclass(frozen=True)
class DecodeResult:
    """A receiver's output for one frame. `components` names the components that it had installed."""

    result: TaskResult
    exit_layer: int
    components: list[str]
    decode_ms: float
