"""Decoders that consist of stages and a head, so that a component can replace the head and the last stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from semlink.layers.shared import Core
from semlink.radio.signal import Received
from semlink.tasks.base import MAX_DECODER_SNR, Result, Shape, Task
from semlink.tasks.gallery import Gallery
from semlink.tasks.metrics import Metric


class HeadSpec(ABC):
    """The meaning of a linear head's outputs. It has no parameters, so tasks and components share it."""

    metric: Metric
    classes: tuple[str, ...] = ()  # Empty if the labels come from the training data.

    @abstractmethod
    def get_output_size(self, labels: Sequence[str]) -> int:
        """Return the output size of a head for `labels`."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the training loss of a head's outputs."""

    def render_outputs(self, outputs: Tensor, shape: Shape) -> Tensor:
        """Map a batch of the head's outputs to the source's `shape`."""
        return outputs

    @abstractmethod
    def build_result(self, output: Tensor, labels: Sequence[str]) -> Result:
        """Convert one message's rendered output to the response's `result`."""


class StagedTask(Task):
    """A task whose decoder is a sequence of stages followed by a head."""

    @abstractmethod
    def build_decoder_input(self, received: Received) -> Tensor:
        """Return the first stage's input."""

    @abstractmethod
    def build_stages(self, core: Core) -> list[nn.Module]:
        """Return the decoder's modules before the head."""

    def compute_head_input(self, core: Core, decoder_input: Tensor) -> Tensor:
        return nn.Sequential(*self.build_stages(core))(decoder_input)


class ExtensibleTask(StagedTask):
    """A task that components can extend. Its head is linear."""

    head: nn.Linear
    head_spec: ClassVar[HeadSpec]
    min_general_rate: ClassVar[int] = 0  # Below this rate, the symbols carry only what the task's own labels need.

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        return self.head_spec.build_result(output, self.labels)


def compute_lmmse_input(received: Received) -> tuple[Tensor, Tensor]:
    """Return the LMMSE estimates of the symbols, and a real reliability feature: the gain snr / (1 + snr), scaled."""
    snr = received.snr.clamp_max(MAX_DECODER_SNR)
    lmmse_gain = snr / (1 + snr)
    return received.symbols * lmmse_gain, lmmse_gain / 4
