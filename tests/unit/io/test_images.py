"""Every supported image encoding decodes to the same pixels as a plain one."""

import base64
import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from semlink.client.base import to_image_bytes
from semlink.errors import InputError, TooLargeError
from semlink.io.images import decode_image, decode_reduced_image
from tests.helpers.assertions import compute_psnr
from tests.helpers.corruption import corrupt_bytes
from tests.helpers.inputs import CAT, FIXTURES_DIRECTORY

REFERENCE = decode_image(CAT.read_bytes()).resize((96, 64))
EXTREME_SIZES = [(1, 1), (1, 3000), (3000, 2)]


def encode_as(image, format_name="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def encode_rotated(format_name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {} if format_name == "TIFF" else {"quality": 100}
    return encode_as(REFERENCE.transpose(Image.Transpose.ROTATE_90), format_name, exif=exif.tobytes(), **options)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("is_pillow_input", [False, True])
def test_exif_orientation_is_applied(format_name, is_pillow_input):
    encoded = encode_rotated(format_name)
    if is_pillow_input:
        encoded = to_image_bytes(Image.open(io.BytesIO(encoded)))
    assert compute_psnr(decode_image(encoded), np.asarray(REFERENCE) + 0.01) > 33


@pytest.mark.parametrize(("format_name", "expected_size"), [("JPEG", (24, 16)), ("PNG", (96, 64))])
def test_reduced_image_reports_its_original_size(format_name, expected_size):
    decoded = decode_reduced_image(encode_rotated(format_name), side=8)
    assert decoded.image.size == expected_size
    assert decoded.original_size == REFERENCE.size


def test_orientation_is_applied_despite_a_corrupt_exif_tag():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72.0})
    rational_tag = struct.pack(">HH", ExifTags.Base.XResolution, 5)
    ascii_tag = struct.pack(">HH", ExifTags.Base.XResolution, 2)
    assert rational_tag in exif.tobytes()
    encoded = encode_as(REFERENCE, "JPEG", exif=exif.tobytes().replace(rational_tag, ascii_tag))
    assert decode_image(encoded).size == (64, 96)


def test_invalid_exif_block_is_ignored():
    assert decode_image(encode_as(REFERENCE, exif=b"junk")).tobytes() == REFERENCE.tobytes()


@pytest.mark.parametrize(("mode", "format_name"), [("CMYK", "TIFF"), ("RGBA", "PNG"), ("RGB", "BMP"), ("RGBA", "TIFF")])
def test_lossless_color_modes_decode_exactly(mode, format_name):
    assert decode_image(encode_as(REFERENCE.convert(mode), format_name)).tobytes() == REFERENCE.tobytes()


@pytest.mark.parametrize(
    ("mode", "format_name"),
    [("P", "GIF"), ("P", "PNG"), ("L", "JPEG"), ("LA", "PNG"), ("1", "TIFF"), ("CMYK", "JPEG")],
)
def test_palette_gray_and_cmyk_modes_are_converted_to_rgb(mode, format_name):
    image = REFERENCE.convert(mode)
    options = {"quality": 100} if format_name == "JPEG" else {}
    decoded = decode_image(encode_as(image, format_name, **options))
    assert compute_psnr(decoded, np.asarray(image.convert("RGB")) + 0.01) > 40


@pytest.mark.parametrize("size", EXTREME_SIZES)
@pytest.mark.parametrize(("task", "field"), [("image", "image"), ("segmentation", "mask")])
def test_result_has_the_size_of_a_tiny_or_narrow_image(link, task, field, size):
    result = link.infer(task, image=REFERENCE.resize(size), snr_db=18, seed=1)["result"]
    assert decode_image(base64.b64decode(result[field])).size == size


@pytest.mark.parametrize("size", EXTREME_SIZES)
def test_tiny_or_narrow_image_is_classified_like_its_enlargement(link, size):
    image = Image.new("RGB", size, "darkorange")
    result = link.infer("classification", image=image, channel="ideal")["result"]
    expected = link.infer("classification", image=image.resize((64, 64)), channel="ideal")["result"]
    assert result["label"] == expected["label"]
    assert result["score"] == pytest.approx(expected["score"], abs=0.03)


def test_16_bit_gray_is_scaled():
    gray = REFERENCE.convert("L")
    encoded = encode_as(Image.fromarray(np.asarray(gray, np.uint16) * 257))
    assert decode_image(encoded).tobytes() == gray.convert("RGB").tobytes()


def test_16_bit_gray_transparency_key_is_white():
    encoded = encode_as(Image.fromarray(np.array([[0, 257]], np.uint16)), transparency=0)
    assert decode_image(encoded).tobytes() == bytes([255] * 3 + [1] * 3)


def test_transparent_pixel_is_white():
    assert decode_image(encode_as(Image.new("RGBA", (1, 1), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)


def test_pixel_limit_is_checked_before_decoding():
    png = encode_as(REFERENCE)
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + png[24:29]
    with pytest.raises(TooLargeError, match="64,000,000 pixels"):
        decode_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_truncated_file_is_rejected():
    with pytest.raises(InputError) as error:
        decode_image(CAT.read_bytes()[:3000])
    assert error.value.code == "corrupt_image"


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "PPM", "HEIF"])
@given(data=st.data())
def test_corrupt_file_decodes_to_rgb_or_raises_input_error(format_name, data):
    if format_name == "HEIF":  # pi-heif has no encoder.
        encoded = (FIXTURES_DIRECTORY / "rotated.heic").read_bytes()
    else:
        encoded = encode_as(REFERENCE.resize((24, 16)), format_name)
    with suppress(InputError):
        assert decode_image(data.draw(corrupt_bytes(encoded))).mode == "RGB"
