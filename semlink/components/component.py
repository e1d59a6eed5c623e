"""A component that is installed on a model, and decodes in place of its base task."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from semlink.components.adapter import LowRankAdapter
from semlink.components.file_format import decode_weights, unpack_component
from semlink.components.metadata import ComponentMetadata
from semlink.errors import InputError
from semlink.layers.calibration import compute_inverse_temperature
from semlink.layers.shared import Core
from semlink.models.unified import UnifiedModel
from semlink.radio.signal import Received
from semlink.runtime.compile import compilable
from semlink.tasks.base import Rates, Result, Shape
from semlink.tasks.gallery import Gallery
from semlink.tasks.heads import ExtensibleTask
from semlink.tasks.registry import get_extensible_class


class Component(nn.Module):
    """A `TaskDecoder` loaded from a .smc `file`, and verified against `model`."""

    def __init__(self, file: bytes, model: UnifiedModel) -> None:
        super().__init__()
        contents = unpack_component(file)
        metadata = contents.metadata
        metadata.check_base_model(model)
        self.file = file
        self.digest = contents.digest
        self.metadata = metadata
        self.labels = metadata.labels
        self.rates = get_component_rates(model, metadata)
        self.task = get_extensible_task(model, metadata.reads)
        self.adapter = create_adapter(model, metadata)
        self.weights = decode_weights(contents, self.adapter.get_weight_shapes(metadata.rank))
        self.result_class = get_extensible_class(metadata.kind)
        self.head_spec = self.result_class.head_spec
        if metadata.calibration and self.result_class.target_field != "label":
            raise InputError(f"{metadata.name} has a calibration, but its kind {metadata.kind} does not predict labels")
        self.adapter.merge_deltas(self.weights)
        self.eval()
        self.validate_forward_pass()

    @property
    def base_task(self) -> ExtensibleTask:
        return self.task

    def validate_forward_pass(self) -> None:
        """Run one forward pass, which detects non-finite weights and makes an attached backend compile the graph."""
        ones = torch.ones(1, int(self.rates.highest))
        decoder_input = self.task.build_decoder_input(Received(ones.to(torch.complex64), ones))
        if not self.compute_outputs(decoder_input).isfinite().all():
            raise InputError(f"{self.metadata.name} has weights that are NaN or infinite")

    @compilable()
    def compute_outputs(self, decoder_input: Tensor) -> Tensor:
        return self.adapter(decoder_input)

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        outputs = self.compute_outputs(self.task.build_decoder_input(received))
        if self.metadata.calibration:
            outputs = outputs * compute_inverse_temperature(received, torch.tensor(self.metadata.calibration))
        return self.head_spec.render_outputs(outputs, shape)

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        return self.head_spec.build_result(output, self.labels)


def get_extensible_task(model: UnifiedModel, task_name: str) -> ExtensibleTask:
    """Return a task of `model`. Raise InputError if it does not support components."""
    get_extensible_class(task_name)
    return cast(ExtensibleTask, model.get_task(task_name))


def create_adapter(model: UnifiedModel, metadata: ComponentMetadata) -> LowRankAdapter:
    """Return an adapter, with no weights merged, on the decoder stages of the task `metadata.reads`."""
    task = get_extensible_task(model, metadata.reads)
    result_class = get_extensible_class(metadata.kind)
    head_spec = result_class.head_spec
    keeps_head = metadata.extends_base_head(task.labels)
    if metadata.provides == task.name and not keeps_head:
        raise InputError(f"{metadata.name} provides {task.name}, so it must have that kind and list its labels first")
    if result_class.inputs != task.inputs or result_class.shape_axes != task.shape_axes:
        raise InputError(f"{metadata.name} reads {task.name}, so it cannot have the kind {metadata.kind}")
    if result_class.target_field != "label" and len(metadata.labels) != len(head_spec.classes):
        raise InputError(
            f"{metadata.name} has {len(metadata.labels)} labels, "
            f"but must have as many classes as {metadata.kind}: {len(head_spec.classes)}"
        )
    stages = task.build_stages(model.core)
    metadata.check_split(len(stages))
    output_size = head_spec.get_output_size(metadata.labels)
    return LowRankAdapter(stages, task.head, metadata.split, output_size, keeps_head=keeps_head)


def get_component_rates(model: UnifiedModel, metadata: ComponentMetadata) -> Rates:
    """Return the rates of the task `metadata.provides`. A new task needs at least its base's `min_general_rate`."""
    task = get_extensible_task(model, metadata.reads)
    if metadata.provides == metadata.reads:
        return task.rates
    if metadata.provides in model.tasks:
        raise InputError(f"{metadata.name} reads {metadata.reads}, so it cannot provide {metadata.provides}")
    rates = replace(task.rates, lowest=max(task.rates.lowest, task.min_general_rate))
    return replace(rates, default=rates.resolve_rate(metadata.rate))
