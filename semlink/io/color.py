"""Converts every Pillow mode, bit depth and color space to opaque 8-bit sRGB."""

import io
import sys
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from semlink.errors import InputError
from semlink.io.icc import find_profile, replace_curve_with_srgb

_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
_MAX_CACHED_PROFILE_BYTES = 2**20
_GRAY_MODES = ("1", "L", "LA", "La")
_TIFF_SIGNED_INTEGER = 2
_TIFF_WHITE_IS_ZERO = 0
_PNG_BIT_DEPTH_OFFSET = 24
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def convert_to_srgb(image: Image.Image, encoded: bytes = b"") -> Image.Image:
    """Return `image` in mode 1, L or RGB, composited on white. `encoded` is its file, if it has one.

    `image` is not modified, and is returned itself if it needs no conversion.
    """
    _check_sample_format(image)
    profile = None if image.mode == "LAB" else find_profile(image, encoded)
    if image.mode.startswith("I"):
        return _convert_integer_gray(image, profile)
    is_deep_color = image.mode in ("RGB", "RGBA") and _get_bit_depth(image, encoded) == 16
    original = image
    image, alpha = _split_alpha(image, encoded)
    if profile and encoded and is_deep_color and _is_linear(profile):
        image, profile = _gamma_encode(original, encoded, profile) or (image, profile)
    if profile:
        image = _apply_profile(image, profile)
    if image.mode not in ("1", "L", "RGB"):
        image = image.convert("RGB")
    return Image.composite(image, Image.new(image.mode, image.size, "white"), alpha) if alpha else image


def _get_tiff_tag(image: Image.Image, tag: int) -> object:
    value = image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None
    return value[0] if isinstance(value, tuple) else value


def _get_bit_depth(image: Image.Image, encoded: bytes) -> object:
    if image.format == "PNG" and len(encoded) > _PNG_BIT_DEPTH_OFFSET:
        return encoded[_PNG_BIT_DEPTH_OFFSET]
    return _get_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE)


def _check_sample_format(image: Image.Image) -> None:
    advice = "convert it to unsigned 8-bit or 16-bit integers"
    if image.mode == "F":
        raise InputError(f"its floating-point samples have no defined black and white levels: {advice}")
    bit_depth = _get_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE)
    # Pillow writes mode I as signed 32-bit, whatever its values.
    if _get_tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT) == _TIFF_SIGNED_INTEGER and bit_depth != 32:
        raise InputError(f"its signed {bit_depth}-bit samples have no defined black and white levels: {advice}")


def _convert_integer_gray(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Pillow's own conversion clips these modes at 255, and ignores the TIFF bit depth and photometric tags."""
    samples = np.asarray(image)
    full_scale = 4095 if _get_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) == 12 else 65535
    if image.mode == "I" and image.format != "PPM":  # Pillow scales PGM samples to 16 bits.
        if samples.min() < 0 or samples.max() > 65535:
            raise InputError(
                f"its 32-bit samples range from {samples.min()} to {samples.max()}: scale them to 0-255 or 0-65535"
            )
        full_scale = 255 if samples.max() <= 255 else 65535
    levels = np.linspace(0, 1, full_scale + 1)
    if _get_tiff_tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        levels = 1 - levels
    lookup_table = _build_gray_table(levels, profile)
    if isinstance(key := image.info.get("transparency"), int) and 0 <= key <= full_scale:
        lookup_table[key] = 255
    gray = Image.fromarray(lookup_table[samples])
    return _apply_profile(gray, profile) if profile and _get_color_space(profile) == "RGB" else gray


def _build_gray_table(levels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Return the 8-bit sRGB value of each level from 0 to 1. Only a GRAY profile is applied."""
    if not profile or _get_color_space(profile) != "GRAY":
        return np.round(255 * levels).astype(np.uint8)
    ramp = Image.fromarray(np.round(65535 * levels[None]).astype(np.uint16))
    # The optimized transform interpolates a coarse table, which is far off in the shadows of a linear profile.
    transform = _build_transform(profile, ramp.mode, ImageCms.Flags.NOOPTIMIZE)
    return np.array(transform.apply(ramp))[0, :, 1]


def _encode_srgb(linear: np.ndarray) -> np.ndarray:
    """Apply the transfer function of IEC 61966-2-1 to values from 0 to 1, and return 8-bit samples."""
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.round(255 * encoded).astype(np.uint8)


def _is_linear(profile: bytes) -> bool:
    if _get_color_space(profile) != "RGB":
        return False
    ramp = Image.frombytes("L", (256, 1), bytes(range(256))).convert("RGB")
    converted = np.asarray(_apply_profile(ramp, profile), int)[0, :, 1]
    return bool(np.abs(converted - _encode_srgb(np.linspace(0, 1, 256))).max() <= 1)


def _gamma_encode(image: Image.Image, encoded: bytes, profile: bytes) -> tuple[Image.Image, bytes] | None:
    """Return linear 16-bit RGB as 8 bits on sRGB's curve, with the profile for that, or None if that is not possible.

    Pillow keeps the high byte of each sample, which in linear light spans the darkest 13 levels of sRGB. Decoding
    again with the opposite byte order gives the low byte.
    """
    low_bytes = Image.open(io.BytesIO(encoded), formats=["PNG", "TIFF"])
    for index, tile in enumerate(low_bytes.tile):
        raw_mode, *other_arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if raw_mode.startswith(("RGBa", "LA")):
            return None
        swapped = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        low_bytes.tile[index] = tile._replace(args=(swapped, *other_arguments))
    low_bytes.load()
    with suppress(Exception):  # Pillow raises many exception types on malformed EXIF.
        if ExifTags.Base.Orientation not in image.getexif():
            ImageOps.exif_transpose(low_bytes, in_place=True)
    if low_bytes.size != image.size or not (encoded_profile := replace_curve_with_srgb(profile)):
        return None
    lookup_table = _encode_srgb(np.linspace(0, 1, 2**16)).reshape(256, 256)
    bands = [lookup_table[np.asarray(image.getchannel(band)), np.asarray(low_bytes.getchannel(band))] for band in "RGB"]
    return Image.fromarray(np.dstack(bands)), encoded_profile


def _split_alpha(image: Image.Image, encoded: bytes) -> tuple[Image.Image, Image.Image | None]:
    """Return the color bands, not premultiplied, and the alpha band."""
    if not image.has_transparency_data:
        return image, None
    key = image.info.get("transparency")
    if isinstance(key, tuple) and _get_bit_depth(image, encoded) == 16:
        image = image.copy()
        image.info["transparency"] = tuple(value >> 8 for value in key)  # Pillow reduces the samples, but not the key.
    mode = "L" if image.mode in _GRAY_MODES else "RGB"
    image = image.convert(mode + "A")
    return image.convert(mode), image.getchannel("A")


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """A profile of another color space than the pixels' is left over from a mode conversion, and is ignored."""
    color_space = _get_color_space(profile)
    if (color_space == "CMYK") != (image.mode == "CMYK") or color_space not in ("GRAY", "RGB", "CMYK"):
        return image
    if color_space == "GRAY":  # Pillow also opens gray files as P or RGBA.
        gray = image.convert("L")
        if image.mode not in _GRAY_MODES and gray.convert("RGB").tobytes() != image.convert("RGB").tobytes():
            return image
        return gray.point(_build_gray_table(np.linspace(0, 1, 256), profile).tolist())
    is_small = len(profile) <= _MAX_CACHED_PROFILE_BYTES
    if transform := (_find_transform if is_small else _find_transform.__wrapped__)(profile, color_space):
        return transform.apply(image if image.mode == color_space else image.convert(color_space))
    return image


def _get_color_space(profile: bytes) -> str:
    try:
        return ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.xcolor_space.strip()
    except (OSError, ValueError) as error:
        raise InputError(f"its ICC profile is invalid ({error}): remove or replace the profile") from error


def _build_transform(
    profile: bytes, mode: str, flags: ImageCms.Flags = ImageCms.Flags.NONE
) -> ImageCms.ImageCmsTransform:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError as error:
        raise InputError(f"its ICC profile cannot be applied ({error}): remove or replace the profile") from error


@lru_cache(8)
def _find_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a variant of sRGB, whose transform would only cost time and add rounding errors."""
    transform = _build_transform(profile, mode)
    if mode != "RGB":
        return transform
    grid = _build_rgb_grid()
    return transform if np.abs(np.asarray(transform.apply(grid), int) - np.asarray(grid)).max() > 1 else None


@cache
def _build_rgb_grid() -> Image.Image:
    return Image.fromarray(np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8))
