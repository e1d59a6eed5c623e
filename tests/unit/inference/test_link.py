"""The in-process link's batching, image decoding and settings."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from semlink import Link
from semlink.client.base import make_request
from semlink.errors import InputError
from semlink.settings import Settings
from tests.helpers.assertions import decode_result_image
from tests.helpers.inputs import PERSON

ROTATE_CLOCKWISE_ORIENTATION = 6


def segment_image(link, image):
    return decode_result_image({"image": link.infer("segmentation", image=image, channel="ideal")["result"]["mask"]})


def test_invalid_messages_do_not_fail_their_batch(link):
    texts = ["A joy.", "a " * 9000, "", "Dull."]
    first, too_long, empty, last = link.infer_batch([("sentiment", make_request(text=text, seed=1)) for text in texts])
    assert isinstance(too_long, InputError)
    assert isinstance(empty, InputError)
    assert first["result"]["label"] == "positive"
    assert last["result"]["label"] == "negative"


def test_rotated_jpeg_decoded_at_reduced_size_gets_a_full_size_mask(link):
    upright_image = Image.open(PERSON).convert("RGB").resize((1500, 2800))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE_ORIENTATION
    jpeg_file = io.BytesIO()
    upright_image.transpose(Image.Transpose.ROTATE_90).save(jpeg_file, "JPEG", quality=95, exif=exif)
    mask = segment_image(link, jpeg_file.getvalue())
    expected_mask = segment_image(link, upright_image)
    assert mask.shape == (2800, 1500, 3)
    assert 0.05 < expected_mask.mean() < 0.99
    assert np.equal(mask, expected_mask).mean() > 0.99


def test_settings_parameter_replaces_the_environment(monkeypatch):
    monkeypatch.setenv("SEMLINK_RECEIVER_NAME", "from-environment")
    link = Link(settings=Settings(receiver_name="from-parameter", engine="torch"))
    assert link.infer("text", "a")["receiver"] == "from-parameter"


@pytest.mark.parametrize(
    ("task_name", "options", "expected_code"),
    [("poetry", {}, "unknown_task"), ("text", {"receiver": "edge-9"}, "unknown_receiver")],
)
def test_unknown_name_has_its_own_code(link, task_name, options, expected_code):
    with pytest.raises(InputError) as raised:
        link.infer(task_name, "a", **options)
    assert raised.value.code == expected_code
