"""The transmitter's responses, which `Link` and `Client` return as dictionaries."""

from typing import Literal, NotRequired, TypedDict

from semlink.radio.measurements import PowerMeasurements
from semlink.radio.settings import ChannelSettingsDict
from semlink.radio.symbol_counts import SymbolCounts
from semlink.schemas.curves import Curves
from semlink.schemas.evaluation import CodingReport
from semlink.schemas.results import TaskResult


class AutoRateReport(TypedDict):
    """The target of the rate "auto", and the value of `metric` that is expected at the selected rate."""

    metric: str
    quality: float
    expected: float
    reachable: bool


class LinkReport(ChannelSettingsDict):
    """The channel settings in effect, and what the message cost."""

    seed: int
    rate: float
    rate_unit: str
    auto: NotRequired[AutoRateReport]
    exit_layer: int
    symbols: SymbolCounts
    time_slots: int
    measured: PowerMeasurements


class ModelReport(TypedDict):
    """The digest of the transmitter's checkpoint, and the names of the receiver's components."""

    base: str
    components: list[str]


class TimingReport(TypedDict):
    """The processing time of each hop, in milliseconds. A batched message reports its whole batch's."""

    encode: float
    channel: float
    decode: float


class Constellation(TypedDict):
    """Symbols as [real, imaginary], at the same indices before and after the channel."""

    sent: list[list[float]]
    received: list[list[float]]


class InferResponse(TypedDict):
    """The response of `POST /v1/infer/{task}`."""

    task: str
    result: TaskResult
    link: LinkReport
    receiver: str
    model: ModelReport
    timing_ms: TimingReport
    constellation: NotRequired[Constellation]


class DigitalLinkReport(ChannelSettingsDict):
    """The channel settings in effect, and what the digital message cost."""

    seed: int
    symbols: SymbolCounts


class DigitalResponse(TypedDict):
    """The response of `POST /v1/digital/{task}`. If the message was lost, `lost` is the cause and `result` is null."""

    task: str
    result: TaskResult | None
    lost: str | None
    bits: int
    coding: CodingReport
    link: DigitalLinkReport


class RateRange(TypedDict):
    """The supported rates, in symbols per `rate_unit`."""

    default: float
    lowest: float
    highest: float


class InputLimits(TypedDict, total=False):
    """The maximum character count of a text, and the maximum pixel count and side of an image."""

    characters: int
    pixels: int
    side: int


class TaskInfo(TypedDict):
    """A task that a receiver offers: one item of `GET /v1/tasks`.

    `reads` is the base task that encodes it, and `digest` is that task's. `kind` is the task whose result type it has.
    """

    name: str
    reads: str
    digest: str
    kind: str
    inputs: list[str]
    rate_unit: str
    rates: RateRange
    exit_layer: int
    labels: list[str]
    curves: list[Curves]
    limits: InputLimits


class HealthResponse(TypedDict):
    """The response of `GET /health/live` and `GET /health/ready`."""

    status: Literal["live", "ready"]
