"""The interface through which a receiver decodes, with either a task of the base model or a component."""

from typing import Protocol

from torch import Tensor

from semlink.layers.shared import Core
from semlink.radio.signal import Received
from semlink.tasks.base import Rates, Result, Shape, Task
from semlink.tasks.gallery import Gallery


class TaskDecoder(Protocol):
    """Converts the symbols of `base_task` to results. See `Task` for `decode` and `postprocess`."""

    @property
    def base_task(self) -> Task:
        """The task whose encoder produces the symbols."""

    @property
    def result_class(self) -> type[Task]:
        """The task that declares the result format, the ground truth and the metric."""

    @property
    def rates(self) -> Rates: ...

    @property
    def labels(self) -> list[str]: ...

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor: ...

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result: ...


def tune_decoder(decoder: TaskDecoder, snr_db: float | None) -> TaskDecoder:
    """Return the decoder for a code designed for `snr_db`. A component does not depend on the design SNR."""
    task = decoder.base_task
    return task.with_tuned_snr(snr_db) if decoder is task else decoder
