"""The receiver's half of the link."""

import base64
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image

from semlink.components.component import Component
from semlink.errors import ConflictError, InputError, NotFoundError
from semlink.inference.task_info import build_task_info
from semlink.io.images import MAX_PIXELS, MAX_SIDE, encode_png
from semlink.models.identity import PREDECESSOR_TASKS
from semlink.models.unified import UnifiedModel
from semlink.radio.signal import Received
from semlink.schemas.frames import DecodeResult, FrameHeader
from semlink.schemas.responses import TaskInfo
from semlink.schemas.results import TaskResult
from semlink.tasks.base import Result, Task
from semlink.tasks.decoder import TaskDecoder, tune_decoder
from semlink.tasks.gallery import Gallery
from semlink.tasks.registry import build_unknown_task_error
from semlink.utils.batching import map_batches, unwrap_result


class Receiver:
    """Decodes frames. To update `components` while it runs, assign a new dictionary: a batch reads it once."""

    def __init__(self, model: UnifiedModel) -> None:
        self.model = model
        self.components: dict[str, Component] = {}
        self.galleries: dict[str, Gallery] = {}

    def get_decoder(self, task_name: str) -> TaskDecoder:
        """Return the task's active component, or else the base model's task."""
        return self._select_decoder(task_name, self.components)

    def describe_tasks(self) -> list[TaskInfo]:
        """Describe the available tasks. A task that a component serves has no curves."""
        components = self.components
        task_infos = []
        for task_name in dict.fromkeys([*self.model.tasks, *components]):
            decoder = self._select_decoder(task_name, components)
            digest = self.model.get_task_digest(decoder.base_task.name)
            curves = [] if task_name in components else self.model.curves.get(task_name, [])
            task_infos.append(build_task_info(task_name, decoder, digest, curves))
        return task_infos

    def decode(self, header: FrameHeader, received: Received) -> DecodeResult:
        """Decode one message's equalized symbols, [symbols]."""
        return unwrap_result(self.decode_all([(header, received)])[0])

    @torch.inference_mode()
    def decode_all(self, frames: Sequence[tuple[FrameHeader, Received] | Exception]) -> list[DecodeResult | Exception]:
        """Return each frame's result or error. Frames with equal headers run as a batch."""
        return map_batches(self._decode_batch, frames, lambda frame: frame[0])

    def _decode_batch(self, frames: list[tuple[FrameHeader, Received]]) -> list[DecodeResult]:
        start_time = time.perf_counter()
        header = frames[0][0]
        components = self.components
        decoder = self._resolve_frame_decoder(header, components)
        task = decoder.base_task
        rate = decoder.rates.resolve_rate(header.rate)
        _check_shape(header, task)
        received = _stack_signals([signal for _, signal in frames])
        _check_signal(received, sum(task.count_symbols(rate, header.shape)))
        gallery = self._get_gallery(header.gallery) if task.searches_gallery else None
        outputs = tune_decoder(decoder, header.tuned_snr_db).decode(self.model.core, received, rate, header.shape)
        results = [serialize_result(decoder.postprocess(output, gallery)) for output in outputs]
        component_names = [component.metadata.name for component in components.values()]
        decode_ms = 1000 * (time.perf_counter() - start_time)
        return [
            DecodeResult(result=result, exit_layer=task.exit_layer, components=component_names, decode_ms=decode_ms)
            for result in results
        ]

    def _resolve_frame_decoder(self, header: FrameHeader, components: Mapping[str, Component]) -> TaskDecoder:
        """Return the decoder for the task name and the digest in `header`."""
        decoder = self._select_decoder(header.task, components)
        base_task_name = decoder.base_task.name
        if self.model.is_compatible(base_task_name, header.model):
            return decoder
        predecessor_name = PREDECESSOR_TASKS.get(header.task)
        if predecessor_name and self.model.is_compatible(predecessor_name, header.model):
            return self.model.get_task(predecessor_name)
        raise ConflictError(
            f"the frame was encoded by the model {header.model}, but this receiver's task {base_task_name} is "
            f"{self.model.get_task_digest(base_task_name)}: use the same weights for that task on both sides",
            code="model_mismatch",
        )

    def _select_decoder(self, task_name: str, components: Mapping[str, Component]) -> TaskDecoder:
        if task_name in components:
            return components[task_name]
        if task_name not in self.model.tasks:
            raise build_unknown_task_error(task_name, [*self.model.tasks, *components])
        return self.model.get_task(task_name)

    def _get_gallery(self, name: str) -> Gallery:
        gallery = self.galleries.get(name)
        if gallery is None:
            known_names = ", ".join(self.galleries) or "none"
            raise NotFoundError(f"unknown gallery {name!r}: this receiver has {known_names}", code="unknown_gallery")
        return gallery


def serialize_result(result: Result) -> TaskResult:
    """Return `result` in its JSON form, with each image as a base64 PNG."""
    return {
        key: base64.b64encode(encode_png(value)).decode() if isinstance(value, Image.Image) else value
        for key, value in result.items()
    }


def _stack_signals(signals: Sequence[Received]) -> Received:
    if len(signals) == 1:  # A view avoids copying a large frame.
        return Received(signals[0].symbols[None], signals[0].snr[None])
    return Received(*(torch.stack(rows) for rows in zip(*signals, strict=True)))


def _check_shape(header: FrameHeader, task: Task) -> None:
    shape = header.shape
    exceeds_side = len(shape) > 1 and max(shape) > MAX_SIDE
    if len(shape) != task.shape_axes or exceeds_side or not 0 < math.prod(shape) <= MAX_PIXELS:
        raise InputError(f"the header's shape {list(shape)} does not fit the task {task.name}")


def _check_signal(received: Received, expected_count: int) -> None:
    symbol_count = received.symbols.shape[1]
    if symbol_count != expected_count:
        raise InputError(f"the header describes {expected_count} symbols, but {symbol_count} were received")
    if not (np.isfinite(received.symbols.numpy()).all() and (received.snr.numpy() >= 0).all()):
        raise InputError("the received symbols or their SNRs contain NaN, infinite or negative values")
