"""The rows that `semlink eval` prints and writes to `results.json`."""

from typing import NotRequired, TypedDict

from semlink.radio.settings import ChannelSettingsDict


class CodingReport(TypedDict, total=False):
    """The channel code, MCS and source codecs of one digital transmission."""

    code: str
    code_rate: float
    modulation: str
    source: str


class CodingSummary(TypedDict, total=False):
    """The sorted distinct values of each `CodingReport` field over many transmissions."""

    code: list[str]
    code_rate: list[float]
    modulation: list[str]
    source: list[str]


class PointMetrics(TypedDict):
    """The measurements of one scheme, at one rate, on one channel."""

    metric: str
    value: float
    low: float  # With `high`, the 95% bootstrap interval of `value`.
    high: float
    symbols: float  # The mean per message, including pilots.
    n: int  # The message count.
    lost: float  # The mean count of lost messages per draw.
    also: dict[str, float]
    coding: CodingSummary


class SweepRow(PointMetrics):
    """A sweep point with its measurements."""

    task: str
    scheme: str
    channel: str
    snr_db: float | None
    rate: float
    link: ChannelSettingsDict
    seed: int
    draws: int


class Provenance(TypedDict):
    """What is needed to reproduce an experiment."""

    data: dict[str, object]  # The data set's non-default `DatasetSpec` fields, its split and the row limit.
    model: str
    components: list[str]
    backbones: list[str]
    versions: dict[str, str]


class SchemeMetadata(TypedDict, total=False):
    """The fields that a scheme adds to its rows, or overrides in their `Provenance`."""

    model: str
    components: list[str]
    transmitter_flops: dict[str, int]


class EvalRow(SweepRow, Provenance):
    """One result row. Only rows in `results.json` have `format`."""

    transmitter_flops: NotRequired[dict[str, int]]
    format: NotRequired[int]
