"""The whole link in one process, for sweeps and notebooks."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import numpy as np

from semlink.client.base import Endpoint, check_string, parse_path
from semlink.components.component import Component
from semlink.components.file_format import find_component
from semlink.components.metadata import check_labels_kept
from semlink.errors import NotFoundError
from semlink.inference.receiver import Receiver
from semlink.inference.transmitter import Frame, ReceiverLookup, Transmitter
from semlink.io.files import read_file
from semlink.io.images import find_images
from semlink.models.loading import load_compiled_backbones, load_compiled_model
from semlink.radio.power_meter import PowerMeter
from semlink.radio.settings import ChannelSettings, resolve_seed
from semlink.radio.signal import Received
from semlink.radio.simulator import ChannelSimulator
from semlink.runtime.backends import attach_backend
from semlink.samples import GALLERY
from semlink.schemas.frames import ChannelReport
from semlink.schemas.requests import SAMPLE_GALLERY, Request
from semlink.schemas.responses import InferResponse
from semlink.settings import Settings, read_settings
from semlink.tasks.gallery import Gallery
from semlink.utils.batching import iter_bounded_batches, map_with_errors, unwrap_result
from semlink.utils.validation import check_name

_MAX_BATCH_SIZE = 64
_MAX_BATCH_BYTES = 2**18
_BYTES_PER_CHARACTER = 16  # Weighs a text against image bytes in a batch.


@dataclass(frozen=True)
class _Transmission:
    frame: Frame
    channel_report: ChannelReport
    received: Received


class Link(Endpoint):
    """Runs the same code as the services, with no network and no stored state.

    `model` is the path of a checkpoint. `settings` is by default read from the environment.
    """

    def __init__(self, model: str | PathLike[str] | None = None, *, settings: Settings | None = None) -> None:
        self._settings = settings or read_settings()
        self.model = load_compiled_model(self._settings, parse_path(model, "model") if model else None)
        self.transmitter = Transmitter(self.model, load_compiled_backbones(self._settings))
        self.receiver = Receiver(self.model)
        self.receiver_name = self._settings.receiver_name
        self._channel_defaults = ChannelSettings()
        self._lookup = ReceiverLookup(
            get_tasks=lambda _: self.receiver.describe_tasks(), get_channel_defaults=lambda _: self._channel_defaults
        )

    def add_gallery(self, name: str, folder: str | PathLike[str]) -> None:
        """Add the images under the directory `folder` to a gallery."""
        check_name(check_string(name, "name"), "gallery")
        paths_by_id = find_images(parse_path(folder, "folder"))
        embeddings = [self.transmitter.embed_images({str(path): read_file(path)}) for path in paths_by_id.values()]
        gallery = Gallery(list(paths_by_id), np.concatenate(embeddings))
        self.receiver.galleries[name] = gallery.merge_into(self.receiver.galleries.get(name))

    def install(self, component: str | PathLike[str], *, replace: bool = False) -> None:
        """Install a shipped component by name, or a file. With `replace`, the task may lose labels."""
        new_component = Component(read_file(find_component(str(component))), self.model)
        task_name = new_component.metadata.provides
        components = self.receiver.components
        if task_name in components and not replace:
            check_labels_kept(components[task_name].labels, new_component.metadata)
        attach_backend(new_component, self._settings)
        self.receiver.components = components | {task_name: new_component}

    def load_sample_gallery(self, gallery: str) -> None:
        """Embed the sample images if `gallery` names them and they are not loaded yet."""
        if gallery == SAMPLE_GALLERY and gallery not in self.receiver.galleries:
            self.add_gallery(gallery, GALLERY)

    def encode(self, task: str, request: Request) -> Frame:
        return unwrap_result(self.transmitter.encode([(task, request)], self._lookup)[0])

    def infer_batch(self, requests: Sequence[tuple[str, Request]]) -> list[InferResponse | Exception]:
        """Send (task name, request) pairs as one batch, and return each one's response or error."""
        transmissions = map_with_errors(self._apply_channel, self.transmitter.encode(requests, self._lookup))
        decode_results = self.receiver.decode_all(
            map_with_errors(lambda transmission: (transmission.frame.header, transmission.received), transmissions)
        )

        def build_response(index: int) -> InferResponse:
            transmission = unwrap_result(transmissions[index])
            return self.transmitter.build_response(
                transmission.frame,
                transmission.channel_report,
                self.receiver_name,
                unwrap_result(decode_results[index]),
                transmission.received.symbols.numpy,
            )

        return map_with_errors(build_response, range(len(requests)))

    def _send_requests(self, task: str, requests: list[Request]) -> list[InferResponse | Exception]:
        return [
            outcome
            for batch in iter_bounded_batches(requests, _MAX_BATCH_SIZE, _MAX_BATCH_BYTES, _estimate_request_bytes)
            for outcome in self.infer_batch([(task, request) for request in batch])
        ]

    def _apply_channel(self, frame: Frame) -> _Transmission:
        request = frame.request
        if request.receiver not in (None, self.receiver_name):
            raise NotFoundError(
                f"unknown receiver {request.receiver!r}: this link has {self.receiver_name}", code="unknown_receiver"
            )
        self.load_sample_gallery(frame.header.gallery)
        settings = self._channel_defaults.with_overrides(request.dump_overrides())
        seed = resolve_seed(request.seed)
        meter = PowerMeter()
        start_time = time.perf_counter()
        symbols, snr = ChannelSimulator(settings).apply_channel(frame.symbols.contiguous().numpy(), seed, 0, meter)
        channel_report = ChannelReport(
            settings=settings,
            seed=seed,
            measured=meter.get_measurements(),
            channel_ms=1000 * (time.perf_counter() - start_time),
        )
        return _Transmission(frame, channel_report, Received.from_numpy(symbols, snr))


def _estimate_request_bytes(request: Request) -> int:
    return len(request.image or b"") + _BYTES_PER_CHARACTER * len(request.text or "")
