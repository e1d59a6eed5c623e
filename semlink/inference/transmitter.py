"""The transmitter's half of the link."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from semlink.errors import InputError
from semlink.inference.gallery_embedding import embed_symbols
from semlink.inference.rate_control import select_rate
from semlink.inference.task_info import find_task_info, get_task_rates
from semlink.io.images import decode_reduced_image
from semlink.layers.backbones import Backbones
from semlink.models.unified import UnifiedModel
from semlink.radio.effective_snr import estimate_nominal_snr_db
from semlink.radio.settings import ChannelSettings
from semlink.radio.symbol_counts import count_symbols
from semlink.schemas.frames import ChannelReport, DecodeResult, FrameHeader
from semlink.schemas.requests import Request
from semlink.schemas.responses import AutoRateReport, Constellation, InferResponse, LinkReport, TaskInfo
from semlink.tasks.base import Example, Sample, Shape, Task, collate, get_batch_key
from semlink.utils.batching import map_batches, map_grouped, map_with_errors, unwrap_result


@dataclass(frozen=True)
class ReceiverLookup:
    """Queries about a receiver. Each takes its name, or "" for the first receiver."""

    get_tasks: Callable[[str], list[TaskInfo]]
    get_channel_defaults: Callable[[str], ChannelSettings]


@dataclass(frozen=True)
class Frame:
    """An encoded message. `symbols` is complex, [symbols], with unit mean power.

    `auto_rate` is set if the transmitter selected the rate, and `assumed_channel` if the rate or the code depends on
    the channel. `encode_ms` is the time of the whole batch.
    """

    header: FrameHeader
    symbols: Tensor
    task: Task
    request: Request
    auto_rate: AutoRateReport | None
    assumed_channel: ChannelSettings | None
    encode_ms: float


@dataclass(slots=True)
class _Message:
    """A validated request. `task_name` is the requested task, and `task` the base task that encodes it."""

    task_name: str
    task: Task
    rate: float
    sample: Sample
    request: Request
    auto_rate: AutoRateReport | None = None
    assumed_channel: ChannelSettings | None = None
    tuned_snr_db: int | None = None


class Transmitter:
    """Encodes requests into frames."""

    def __init__(self, model: UnifiedModel, backbones: Backbones) -> None:
        self.model = model
        self.backbones = backbones

    @torch.inference_mode()
    def encode(self, requests: Sequence[tuple[str, Request]], lookup: ReceiverLookup) -> list[Frame | Exception]:
        """Return each (task name, request)'s frame or error. Those of one task, rate and shape run as a batch."""
        start_time = time.perf_counter()
        cached_lookup = ReceiverLookup(_cache_outcomes(lookup.get_tasks), _cache_outcomes(lookup.get_channel_defaults))
        messages = map_with_errors(lambda item: self._prepare_message(*item, cached_lookup), requests)
        return map_batches(
            lambda batch: self._encode_batch(batch, start_time),
            messages,
            lambda message: (message.task, message.rate, message.tuned_snr_db),
        )

    @torch.inference_mode()
    def embed_images(self, files_by_name: Mapping[str, bytes]) -> np.ndarray:
        """Return the gallery embeddings of image files, as [images, size]. Errors name the file."""
        task = self.model.get_task("retrieval")
        symbols = []
        for name, file in files_by_name.items():
            sample = Sample(image=decode_reduced_image(file, task.photo_side, name).image)
            batch = collate(task.preprocess([sample], self.backbones))
            symbols.append(task.encode(self.model.core, batch, task.rates.highest)[0])
        return embed_symbols(task, self.model.core, torch.cat(symbols))

    def build_response(
        self,
        frame: Frame,
        channel_report: ChannelReport,
        receiver_name: str,
        decoded: DecodeResult,
        get_received_symbols: Callable[[], np.ndarray],
    ) -> InferResponse:
        """Assemble the response. `get_received_symbols` is called only if the request asks for a constellation."""
        response: InferResponse = {
            "task": frame.header.task,
            "result": decoded.result,
            "link": _build_link_report(frame, channel_report, decoded.exit_layer),
            "receiver": receiver_name,
            "model": {"base": self.model.digest, "components": decoded.components},
            "timing_ms": {
                "encode": round(frame.encode_ms, 2),
                "channel": round(channel_report.channel_ms, 2),
                "decode": round(decoded.decode_ms, 2),
            },
        }
        if frame.request.constellation:
            response["constellation"] = _sample_constellation(frame, get_received_symbols())
        return response

    def _prepare_message(self, task_name: str, request: Request, lookup: ReceiverLookup) -> _Message:
        """Validate a request, decode its image and resolve its rate. The receiver is queried only if necessary."""
        task_name = task_name.lower()
        receiver_name = request.receiver or ""
        if task_name in self.model.tasks and request.rate != "auto":
            task_info = None
            task = self.model.get_task(task_name)
            rates = task.rates
        else:
            task_info = find_task_info(task_name, lookup.get_tasks(receiver_name))
            task = self.model.get_task(task_info["reads"])
            rates = get_task_rates(task_info)
        rate = rates.resolve_rate(None if request.rate == "auto" else request.rate)
        message = _Message(task_name, task, rate, _read_sample(task_name, task, request), request)
        if task.tuned_snr_db is None and request.quality is None:
            return message
        settings = lookup.get_channel_defaults(receiver_name).with_overrides(request.dump_overrides())
        message.assumed_channel = settings
        message.tuned_snr_db = task.with_tuned_snr(estimate_nominal_snr_db(settings)).tuned_snr_db
        if task_info is None or request.quality is None:
            return message
        if not task_info["curves"]:
            raise InputError(
                f'{task_name} has no measured curves, which rate "auto" needs and components lack: set a numeric rate'
            )
        image = message.sample.image
        source_size = image.width * image.height if image else 1
        rate, message.auto_rate = select_rate(
            task_info["curves"], source_size, settings, request.quality, is_integer=task.rates.is_integer
        )
        message.rate = task.rates.resolve_rate(rate)
        return message

    def _encode_batch(self, messages: list[_Message], start_time: float) -> list[Frame]:
        task = messages[0].task.with_tuned_snr(messages[0].tuned_snr_db)
        rate = messages[0].rate

        def encode_examples(examples: list[Example]) -> list[tuple[Shape, Tensor]]:
            batch = collate(examples)
            shape = task.get_shape(batch)
            return [(shape, symbols) for symbols in task.encode(self.model.core, batch, rate)[0]]

        examples = task.preprocess([message.sample for message in messages], self.backbones)
        signals = map_grouped(encode_examples, examples, get_batch_key)
        encode_ms = 1000 * (time.perf_counter() - start_time)
        task_digest = self.model.get_task_digest(task.name)
        frames = []
        for message, (shape, symbols) in zip(messages, signals, strict=True):
            header = FrameHeader(
                task=message.task_name,
                rate=rate,
                shape=shape,
                model=task_digest,
                gallery=message.request.gallery if task.searches_gallery else "",
                tuned_snr_db=message.tuned_snr_db,
            )
            frame = Frame(
                header=header,
                symbols=symbols,
                task=task,
                request=message.request,
                auto_rate=message.auto_rate,
                assumed_channel=message.assumed_channel,
                encode_ms=encode_ms,
            )
            frames.append(frame)
        return frames


def _read_sample(task_name: str, task: Task, request: Request) -> Sample:
    missing_fields = [field for field in task.inputs if not getattr(request, field)]
    if missing_fields:
        raise InputError(f"the task {task_name} needs {' and '.join(missing_fields)}, which is missing or empty")
    if request.image is None or "image" not in task.inputs:
        return Sample(text=request.text or "")
    decoded = decode_reduced_image(request.image, task.photo_side)
    return Sample(text=request.text or "", image=decoded.image, original_size=decoded.original_size)


def _build_link_report(frame: Frame, channel_report: ChannelReport, exit_layer: int) -> LinkReport:
    settings = channel_report.settings
    budget = frame.task.count_symbols(frame.header.rate, frame.header.shape)
    symbol_counts = count_symbols(budget.payload, budget.side, settings)
    report: LinkReport = {
        **cast(LinkReport, settings.dump_effective()),
        "seed": channel_report.seed,
        "rate": frame.header.rate,
        "rate_unit": frame.task.rates.unit,
        "exit_layer": exit_layer,
        "symbols": symbol_counts,
        "time_slots": settings.count_time_slots(symbol_counts["total"]),
        "measured": channel_report.measured,
    }
    if frame.auto_rate:
        report["auto"] = frame.auto_rate
    return report


def _sample_constellation(frame: Frame, received_symbols: np.ndarray) -> Constellation:
    """Return evenly spaced symbols, at the same indices before and after the channel."""
    symbol_count = len(received_symbols)
    indices = np.linspace(0, symbol_count - 1, min(symbol_count, frame.request.constellation)).astype(int)
    return Constellation(
        sent=_convert_to_points(frame.symbols.numpy()[indices]), received=_convert_to_points(received_symbols[indices])
    )


def _convert_to_points(symbols: np.ndarray) -> list[list[float]]:
    points: list[list[float]] = np.column_stack([symbols.real, symbols.imag]).astype(float).round(4).tolist()
    return points


def _cache_outcomes[Value](query: Callable[[str], Value]) -> Callable[[str], Value]:
    """Cache exceptions as well as results, so that a batch waits only once for an unavailable service."""
    outcomes: dict[str, Value | Exception] = {}

    def run_cached_query(receiver_name: str) -> Value:
        if receiver_name not in outcomes:
            outcomes[receiver_name] = map_with_errors(query, [receiver_name])[0]
        return unwrap_result(outcomes[receiver_name])

    return run_cached_query
