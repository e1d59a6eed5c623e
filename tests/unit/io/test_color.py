"""Every mode, bit depth and color space gives the right sRGB values, or an error that names the cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from semlink.client.base import to_image_bytes
from semlink.errors import InputError, TooLargeError
from semlink.io.icc import build_profile
from semlink.io.images import create_thumbnail, decode_image, encode_png
from tests.helpers.inputs import FIXTURES_DIRECTORY

COLORS = np.array([[(200, 90, 60), (90, 180, 100)], [(70, 90, 190), (128, 128, 128)]], np.uint8)
QUADRANTS = Image.fromarray(COLORS).resize((64, 32), Image.Resampling.NEAREST)
P3_CHROMATICITIES = (0.3127, 0.3290, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
P3_PROFILE = build_profile(P3_CHROMATICITIES, (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
RAMP = np.arange(256).reshape(16, 16)


def encode_srgb(linear):
    """IEC 61966-2-1."""
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


# The published matrices from linear Display P3 and linear Adobe RGB to linear sRGB.
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
ADOBE_TO_SRGB = np.array([[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]])
P3_IN_SRGB = encode_srgb(((COLORS / 255 + 0.055) / 1.055) ** 2.4 @ P3_TO_SRGB.T)


def save_image(image, format_name="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def save_png_with_chunk(chunk_type, content):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(chunk_type, content)
    return save_image(QUADRANTS, pnginfo=chunks)


def save_avif_with_nclx(primaries, transfer):
    encoded = save_image(QUADRANTS, "AVIF", quality=100, subsampling="4:4:4")
    offset = encoded.index(b"nclx") + 4
    return encoded[:offset] + struct.pack(">HH", primaries, transfer) + encoded[offset + 4 :]


def build_gray_tiff(samples, bit_depth, photometric=1, sample_format=1):
    """Return a TIFF of one row of two pixels."""
    tags = {256: 2, 257: 1, 258: bit_depth, 262: photometric, 273: 8, 279: len(samples), 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I16sH", 24, samples, len(tags)) + entries + bytes(4)


def build_linear_gray_profile():
    header = P3_PROFILE[:128].replace(b"RGB ", b"GRAY")
    return header + struct.pack(">I4sII", 1, b"kTRC", 144, 12) + b"curv" + bytes(8)


def assert_quadrants(image, expected, tolerance=1.5):
    centers = np.asarray(image, float)[image.height // 4 :: image.height // 2, image.width // 4 :: image.width // 2]
    np.testing.assert_allclose(centers, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("mode", "format_name", "tolerance"),
    [("RGB", "PNG", 1.5), ("RGBA", "PNG", 1.5), ("P", "PNG", 1.5), ("RGB", "TIFF", 1.5)]
    + [("RGB", name, 5) for name in ("JPEG", "WEBP", "AVIF")],
)
def test_icc_profile_is_applied(mode, format_name, tolerance):
    image = QUADRANTS.convert(mode, palette=Image.Palette.ADAPTIVE)
    options = {} if format_name == "TIFF" else {"quality": 100}
    encoded = save_image(image, format_name, icc_profile=P3_PROFILE, **options)
    assert_quadrants(decode_image(encoded), P3_IN_SRGB, tolerance)


P3_FILES = {
    "iccp": save_image(QUADRANTS, icc_profile=P3_PROFILE),
    "cicp": save_png_with_chunk(b"cICP", bytes([12, 13, 0, 1])),
    "chrm": save_png_with_chunk(b"cHRM", struct.pack(">8I", *(round(1e5 * value) for value in P3_CHROMATICITIES))),
    "avif": save_avif_with_nclx(12, 13),
    "heif": (FIXTURES_DIRECTORY / "display-p3.heic").read_bytes(),
}


@pytest.mark.parametrize("name", P3_FILES)
def test_color_space_is_converted_once_on_every_input_path(name, tmp_path):
    encoded = P3_FILES[name]
    (tmp_path / "image").write_bytes(encoded)
    loaded = Image.open(tmp_path / "image")
    loaded.load()
    unloaded = Image.open(io.BytesIO(encoded))
    for variant in (encoded, to_image_bytes(unloaded), to_image_bytes(loaded), encode_png(decode_image(encoded))):
        assert_quadrants(decode_image(variant), P3_IN_SRGB, 5 if name in ("avif", "heif") else 1.5)


def test_thumbnail_is_srgb():
    assert_quadrants(Image.open(io.BytesIO(create_thumbnail(P3_FILES["iccp"]))), P3_IN_SRGB, 5)


def test_heif_rotation_is_applied():
    image = decode_image((FIXTURES_DIRECTORY / "rotated.heic").read_bytes())
    assert image.size == QUADRANTS.size
    assert_quadrants(image, COLORS, 2)


def test_exif_adobe_rgb_flag_is_applied():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    encoded = save_image(QUADRANTS, "JPEG", quality=100, exif=exif.tobytes())
    assert_quadrants(decode_image(encoded), encode_srgb((COLORS / 255) ** (563 / 256) @ ADOBE_TO_SRGB.T), 4)


@pytest.mark.parametrize(("gamma", "expected"), [(100_000, encode_srgb(COLORS / 255)), (45_455, COLORS)])
def test_png_gamma_is_applied(gamma, expected):
    assert_quadrants(decode_image(save_png_with_chunk(b"gAMA", struct.pack(">I", gamma))), expected)


def test_srgb_profile_changes_no_sample():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert decode_image(save_image(noise, icc_profile=profile)).tobytes() == noise.tobytes()


@pytest.mark.parametrize(("mode", "full_scale"), [("L", 255), ("LA", 255), ("I;16", 65535)])
def test_gray_profile_is_applied_at_full_bit_depth(mode, full_scale):
    image = Image.fromarray(RAMP.astype(np.uint16 if mode == "I;16" else np.uint8)).convert(mode)
    decoded = decode_image(save_image(image, icc_profile=build_linear_gray_profile()))
    np.testing.assert_allclose(np.asarray(decoded)[..., 0], encode_srgb(RAMP / full_scale), atol=1)


def build_16_bit_png(samples, chunks):
    header = struct.pack(">II5B", samples.shape[1], samples.shape[0], 16, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    buffer = io.BytesIO()
    buffer.write(b"\x89PNG\r\n\x1a\n")
    for chunk_type, content in {b"IHDR": header, **chunks, b"IDAT": pixels, b"IEND": b""}.items():
        PngImagePlugin.putchunk(buffer, chunk_type, content)
    return buffer.getvalue()


def test_linear_16_bit_color_keeps_its_shadows():
    samples = np.random.default_rng(0).integers(200, 700, (8, 8, 3))
    encoded = build_16_bit_png(samples, {b"cICP": bytes([12, 8, 0, 1])})
    np.testing.assert_allclose(decode_image(encoded), encode_srgb(samples / 65535 @ P3_TO_SRGB.T), atol=1.5)


def test_16_bit_transparent_color_is_white():
    samples = np.array([[(0x1234, 0x2345, 0x3456), (0x3434, 0x4545, 0x5656)]])
    encoded = build_16_bit_png(samples, {b"tRNS": samples[0, 0].astype(">u2").tobytes()})
    assert decode_image(encoded).tobytes() == bytes.fromhex("ffffff 344556")


def test_thumbnail_of_a_small_webp_keeps_its_colors():
    encoded = save_image(QUADRANTS, "WEBP", lossless=True)
    assert_quadrants(Image.open(io.BytesIO(create_thumbnail(encoded))), COLORS, 5)


def test_alpha_is_composited_after_the_profile():
    image = QUADRANTS.copy()
    image.putalpha(51)
    assert_quadrants(decode_image(save_image(image, icc_profile=P3_PROFILE)), 0.2 * P3_IN_SRGB + 0.8 * 255)


@pytest.mark.parametrize("mode", ["HSV", "YCbCr", "LAB", "CMYK", "RGBX", "RGBA"])
def test_pillow_color_modes_are_converted(mode):
    assert_quadrants(decode_image(to_image_bytes(QUADRANTS.convert(mode))), COLORS, 4)


@pytest.mark.parametrize(("mode", "color"), [("RGBa", (50, 50, 50, 128)), ("La", (50, 128))])
def test_premultiplied_alpha_is_composited_on_white(mode, color):
    assert decode_image(to_image_bytes(Image.new(mode, (1, 1), color))).getpixel((0, 0)) == pytest.approx(
        [177] * 3, abs=1
    )


@pytest.mark.parametrize(("dtype", "scale"), [("i4", 1), ("i4", 257), ("<u2", 257), (">u2", 257)])
def test_integer_modes_are_scaled(dtype, scale):
    image = Image.fromarray((RAMP * scale).astype(dtype))
    for encoded in (to_image_bytes(image), save_image(image, "TIFF")):
        np.testing.assert_array_equal(np.asarray(decode_image(encoded))[..., 0], RAMP)


@pytest.mark.parametrize(
    ("encoded", "expected"),
    [
        (build_gray_tiff(bytes.fromhex("333fff"), 12), [51, 255]),
        (build_gray_tiff(struct.pack("<2H", 0, 257 * 200), 16, photometric=0), [255, 55]),
        (build_gray_tiff(bytes([0, 200]), 8, photometric=0), [255, 55]),
        (b"P5 2 1 65535\n" + struct.pack(">2H", 0, 255), [0, 1]),
        (b"P5 2 1 1000\n" + struct.pack(">2H", 200, 1000), [51, 255]),
        (b"P6 2 1 15\n" + bytes([3] * 3 + [15] * 3), [51, 255]),
        (b"P2 2 1 1000\n200 1000\n", [51, 255]),
    ],
)
def test_file_declares_its_black_and_white_levels(encoded, expected):
    for variant in (encoded, to_image_bytes(Image.open(io.BytesIO(encoded)))):
        assert np.asarray(decode_image(variant))[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (build_gray_tiff(struct.pack("<2h", -5, 5), 16, sample_format=2), "signed 16-bit"),
        (build_gray_tiff(struct.pack("<2b", -5, 5), 8, sample_format=2), "signed 8-bit"),
        (build_gray_tiff(struct.pack("<2i", 0, 70_000), 32, sample_format=2), "0 to 70000"),
        (build_gray_tiff(struct.pack("<2f", 0, 1), 32, sample_format=3), "floating-point"),
        (build_gray_tiff(struct.pack("<2d", 0, 1), 64, sample_format=3), "TIFF sample format"),
        (save_avif_with_nclx(9, 16), "HDR .PQ"),
        (save_png_with_chunk(b"cICP", bytes([9, 18, 0, 1])), "HDR .HLG"),
        (save_png_with_chunk(b"cHRM", struct.pack(">8I", *[1] * 8)), "cHRM"),
        (save_image(QUADRANTS, icc_profile=b"not a profile"), "ICC profile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_image_error_names_the_cause(encoded, cause):
    with pytest.raises(InputError, match=cause) as error:
        decode_image(encoded)
    assert error.value.code == "unsupported_image"


def save_png_with_text(byte_count):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "x" * byte_count, zip=True)
    return save_image(QUADRANTS, pnginfo=chunks)


def test_large_png_metadata_is_accepted():
    assert decode_image(save_png_with_text(3 * 2**20)).tobytes() == QUADRANTS.tobytes()


def test_png_metadata_above_the_limit_is_rejected():
    with pytest.raises(TooLargeError, match="PNG metadata"):
        decode_image(save_png_with_text(65 * 2**20))
