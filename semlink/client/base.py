"""The inference methods that `Link` and `Client` share, and the validation of their arguments."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from semlink.errors import InputError
from semlink.io.files import read_file
from semlink.schemas.requests import Request
from semlink.schemas.responses import InferResponse
from semlink.utils.batching import map_with_errors, unwrap_result
from semlink.utils.validation import validate_model

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

type ImageInput = bytes | str | PathLike[str] | Image | np.ndarray

_MESSAGE_EXAMPLE = '{"text": ...} or {"image": ...}'
_READ_AHEAD_COUNT = 64


class Endpoint(ABC):
    """Sends messages over a link."""

    def infer(
        self, task: str, text: str | None = None, image: ImageInput | None = None, **options: Any
    ) -> InferResponse:
        """Send one message, and return the response of `POST /v1/infer/{task}`.

        `image` is a path, a file's bytes, a Pillow image or a uint8 array. `options` are that route's other fields,
        such as `snr_db`, `channel`, `seed`, `rate`, `gallery` and `receiver`.
        """
        return self._send_request(check_string(task, "task"), make_request(text=text, image=image, **options))

    def infer_many(self, task: str, messages: Iterable[Mapping[str, Any]], **options: Any) -> list[InferResponse]:
        """Send many messages, faster than `infer` and with the same results. The first error is raised.

        Each message holds arguments of `infer`, which override `options`. If `options` has a `seed`, message i uses
        seed + i.
        """
        return [unwrap_result(outcome) for outcome in self.infer_each(task, messages, **options)]

    def infer_each(
        self, task: str, messages: Iterable[Mapping[str, Any]], **options: Any
    ) -> Iterator[InferResponse | Exception]:
        """Like `infer_many`, but yield each message's response or error in order."""
        check_string(task, "task")
        if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
            raise InputError(
                f"messages must be an iterable of mappings such as {_MESSAGE_EXAMPLE}, not {type(messages).__name__}"
            )
        options["seed"] = make_request(seed=options.get("seed")).seed
        for batch in batched(enumerate(messages), _READ_AHEAD_COUNT, strict=False):
            requests = map_with_errors(lambda item: _make_batch_request(*item, options), batch)
            valid_requests = [request for request in requests if isinstance(request, Request)]
            outcomes = iter(self._send_requests(task, valid_requests))
            yield from (next(outcomes) if isinstance(request, Request) else request for request in requests)

    def _send_request(self, task: str, request: Request) -> InferResponse:
        return unwrap_result(self._send_requests(task, [request])[0])

    @abstractmethod
    def _send_requests(self, task: str, requests: list[Request]) -> list[InferResponse | Exception]:
        """Return each request's response or error."""


def make_request(image: ImageInput | None = None, **fields: Any) -> Request:
    """Validate a caller's fields. A field that is None counts as unset."""
    fields["image"] = None if image is None else to_image_bytes(image)
    return validate_model(Request, {name: value for name, value in fields.items() if value is not None})


def to_image_bytes(image: ImageInput) -> bytes:
    """Return `image` as the bytes of an image file."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | PathLike):
        return read_file(parse_path(image, "image"))
    # A caller that sends only files and text does not need to load NumPy or Pillow.
    import numpy as np
    from PIL import Image

    from semlink.io.images import encode_image

    if isinstance(image, Image.Image):
        return encode_image(image)
    if not isinstance(image, np.ndarray):
        raise InputError(
            f"image must be a path, a file's bytes, a Pillow image or a NumPy array, not {type(image).__name__}"
        )
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            "an image array must be uint8 with the shape [height, width] or [height, width, 3 or 4] (RGB or RGBA), "
            f"not {image.dtype} with the shape {list(image.shape)}"
        )
    return encode_image(Image.fromarray(image))


def parse_path(value: object, parameter: str) -> Path:
    """Return the argument `value` as a path."""
    if not isinstance(value, str | PathLike):
        raise InputError(f"{parameter} must be a path, not {type(value).__name__}")
    path = os.fsdecode(value)
    if not path or "\0" in path:
        raise InputError(f"{parameter} must be a path, not {path[:40]!r}")
    return Path(path)


def check_string(value: object, parameter: str) -> str:
    """Return the argument `value`, which must be a non-empty string."""
    if not isinstance(value, str) or not value:
        raise InputError(f"{parameter} must be a non-empty string, not {value!r:.40}")
    return value


def _make_batch_request(index: int, message: object, options: Mapping[str, Any]) -> Request:
    if not isinstance(message, Mapping) or not all(isinstance(key, str) for key in message):
        raise InputError(f"messages[{index}] must be a mapping such as {_MESSAGE_EXAMPLE}, not {message!r:.40}")
    seed = options.get("seed")
    return make_request(**{**options, "seed": None if seed is None else seed + index, **message})
