"""The Python API rejects an invalid argument with an `InputError` that names it, before it sends anything."""

import numpy as np
import pytest
from PIL import Image

from semlink import Client
from semlink.client.base import Endpoint, to_image_bytes
from semlink.errors import InputError
from semlink.io.images import decode_image


class EchoEndpoint(Endpoint):
    def _send_requests(self, task, requests):
        return [{"text": request.text, "seed": request.seed} for request in requests]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (["good"], {}, r"messages\[0\] must be a mapping"),
        ([{1: "good"}], {}, r"messages\[0\] must be a mapping"),
        ("good", {}, "messages must be an iterable of mappings"),
        ({"text": "good"}, {}, "messages must be an iterable of mappings"),
        (None, {}, "messages must be an iterable of mappings"),
        ([{"text": "good"}], {"seed": "first"}, "seed"),
    ],
)
def test_infer_many_names_the_invalid_argument(messages, options, cause):
    with pytest.raises(InputError, match=cause):
        EchoEndpoint().infer_many("sentiment", messages, **options)


def test_invalid_message_does_not_stop_the_others():
    first, second, third = EchoEndpoint().infer_each("sentiment", [{"text": "a"}, "b", {"text": "c"}], seed=5)
    assert first == {"text": "a", "seed": 5}
    assert isinstance(second, InputError)
    assert third == {"text": "c", "seed": 7}


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (5, "not int"),
        ("a\0b", "must be a path"),
        (np.zeros((4, 4, 3)), "not float64"),
        (np.zeros((3, 8, 8), np.uint8), r"shape \[3, 8, 8\]"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (Image.new("F", (4, 4)), "floating-point"),
    ],
)
def test_infer_names_the_invalid_image(image, cause):
    with pytest.raises(InputError, match=cause):
        EchoEndpoint().infer("image", image=image)


def test_uint8_array_is_an_rgb_image():
    samples = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    np.testing.assert_array_equal(decode_image(to_image_bytes(samples)), samples)


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("infer", (["text"], "good"), "task must be"),
        ("add_gallery", ("mine", None), "folder must be a path"),
        ("add_photos", ("mine", ["a.png"]), "pair"),
        ("push", (None,), "component must be a path"),
        ("delete_photo", ("mine", 3), "name or id"),
    ],
)
def test_client_names_the_invalid_argument(method, arguments, cause, monkeypatch):
    monkeypatch.setattr("httpx.Client.request", lambda *_, **__: pytest.fail("the client sent a request"))
    with Client(token="unused") as client, pytest.raises(InputError, match=cause):
        getattr(client, method)(*arguments)
