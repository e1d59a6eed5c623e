"""The interface of a transmission scheme."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from semlink.evaluation.context import Chunk
from semlink.radio.settings import ChannelSettings
from semlink.schemas.evaluation import CodingReport, SchemeMetadata
from semlink.tasks.base import Result


@dataclass(frozen=True, kw_only=True)
class TransmissionOutcome:
    """The outcome of one message.

    `result` is None if the message is lost. `symbol_count` excludes pilots. `extra_metrics` are averaged over the
    messages into a row's `also`.
    """

    result: Result | None
    symbol_count: int
    coding: CodingReport = field(default_factory=CodingReport)
    extra_metrics: Mapping[str, float] = field(default_factory=dict)


# Sends a chunk over a channel, with one seed per sample, and returns the outcomes in the samples' order.
type TransmitFunction = Callable[[ChannelSettings, list[int]], Iterable[TransmissionOutcome]]


class Scheme(ABC):
    """A method of obtaining a task's result across a channel."""

    # False if the results depend on code or services that the checkpoint's identity does not cover.
    is_resumable: ClassVar[bool] = True

    @abstractmethod
    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        """Do the work that is independent of the channel, and return the function that does the rest."""

    def get_metadata(self) -> SchemeMetadata:
        """Return the fields that this scheme adds to its rows."""
        return {}
