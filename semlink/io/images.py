"""Decodes image files to 8-bit sRGB with the EXIF orientation applied, and encodes them."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from semlink.errors import InputError, TooLargeError
from semlink.io.color import convert_to_srgb
from semlink.io.directories import DirectoryListing
from semlink.io.files import atomic_write_path, read_file

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # As in JPEG. A narrow image is padded to whole blocks, which multiplies its pixels.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
MAX_ASCII_PPM_BYTES = 16 * 2**20  # Pillow parses these in Python, a sample at a time.
_SIGNATURE_BYTES = 16
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
_APPLIED_METADATA = ("icc_profile", "nclx_profile", "gamma", "chromaticity", "transparency", "exif", "xmp")
_THUMBNAIL_SIDE = 192
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.

pi_heif.register_heif_opener()
# Image editors write XMP chunks past Pillow's default of 1 MiB. Its limit on all text chunks together still applies.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
_FLOAT_SUFFIXES = {".pfm"}
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS} - _FLOAT_SUFFIXES


@dataclass(frozen=True)
class DecodedImage:
    """`original_size` is the (width, height) that `image` would have at full resolution."""

    image: Image.Image
    original_size: tuple[int, int]


def decode_image(data: bytes, name: str = "the image") -> Image.Image:
    """Decode an image file. Transparency is composited on white, and an animation gives its first frame."""
    return decode_reduced_image(data, 0, name).image


def decode_reduced_image(data: bytes, side: int, name: str = "the image") -> DecodedImage:
    """Like `decode_image`, but a JPEG may be downscaled while both sides stay at least 2 × `side`, unless that is 0."""
    with _translate_decoding_errors(name):
        decoded = _decode_pixels(data, side)
        return DecodedImage(image=_convert_to_rgb(decoded.image, data), original_size=decoded.original_size)


def decode_mask(data: bytes, name: str = "the mask") -> Image.Image:
    """Decode an image whose pixels are class indices."""
    with _translate_decoding_errors(name):
        return _convert_to_class_indices(_decode_pixels(data, 0).image)


def count_pixels(data: bytes) -> int:
    """Return the pixel count in an image file's header, or 0 if the header is invalid."""
    with suppress(Exception):
        return math.prod(Image.open(io.BytesIO(data), formats=FORMATS).size)
    return 0


def _decode_pixels(data: bytes, side: int) -> DecodedImage:
    image: Image.Image = _parse_header(data)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise Image.DecompressionBombError
    stored_size = image.size
    is_reduced = False
    if side and image.format in ("JPEG", "MPO"):
        image.draft(None, (2 * side, 2 * side))
        is_reduced = image.size != stored_size
    if image.format == "PPM":
        image = _decode_ppm(image, data)
    image.load()
    is_transposed = False
    with suppress(Exception):  # Pillow transposes the pixels, then rewrites the EXIF block, which may be malformed.
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        ImageOps.exif_transpose(image, in_place=True)
    if not is_reduced:
        return DecodedImage(image=image, original_size=image.size)
    return DecodedImage(image=image, original_size=stored_size[::-1] if is_transposed else stored_size)


@contextmanager
def _translate_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is not an image: the formats are {', '.join(FORMATS)}", code="not_an_image"
        ) from error
    except TooLargeError as error:
        raise error.with_message(f"cannot use {name}: {error}") from error
    except InputError as error:
        raise InputError(f"cannot use {name}: {error}", code="unsupported_image") from error
    except _DECODING_ERRORS as error:
        if "MAX_TEXT_" in str(error):  # Pillow raises a plain ValueError for this limit.
            limit = PngImagePlugin.MAX_TEXT_MEMORY
            raise TooLargeError(f"the PNG metadata of {name} exceeds the limit of {limit:,} bytes") from error
        raise InputError(f"{name} is corrupt or truncated: {error}", code="corrupt_image") from error


def _find_format(signature: bytes) -> str | None:
    """Return the first of `FORMATS` whose Pillow plugin recognizes a file's first bytes."""
    return next((name for name in FORMATS if (accept := Image.OPEN[name][1]) and accept(signature) is True), None)


def _parse_header(data: bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if not (format_name := _find_format(data[:_SIGNATURE_BYTES])):
            raise
    try:  # `Image.open` discards the plugin's reason.
        return Image.OPEN[format_name][0](io.BytesIO(data), "")
    except _DECODING_ERRORS as error:
        if str(error) == "unknown pixel mode":
            raise InputError(
                "its TIFF sample format or band layout is not supported: convert it to 8-bit or 16-bit integer RGB"
            ) from error
        raise InputError(f"its {format_name} header is invalid, unsupported or truncated: {error}") from error


def _decode_ppm(image: Image.Image, data: bytes) -> Image.Image:
    """Decode binary samples whose maximum is not 255 with NumPy. Pillow takes minutes on a large file."""
    assert isinstance(image, ImageFile.ImageFile)
    decoder, _, offset, arguments = image.tile[0]
    if decoder == "ppm_plain" and len(data) > MAX_ASCII_PPM_BYTES:
        raise TooLargeError(f"an ASCII PPM file is limited to {MAX_ASCII_PPM_BYTES:,} bytes: save it as binary")
    if decoder != "ppm" or image.mode not in ("L", "I", "RGB") or not isinstance(arguments, tuple):
        return image
    max_value = arguments[-1]
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    samples = np.frombuffer(data, ">u2" if max_value > 255 else "u1", math.prod(shape), offset).reshape(shape)
    lookup_table = np.round(np.arange(2**16).clip(max=max_value) * 255 / max_value).astype(np.uint8)
    decoded = Image.fromarray(lookup_table[samples])
    decoded.format = image.format
    return decoded


def encode_image(image: Image.Image) -> bytes:
    """Return a caller's Pillow image as an sRGB PNG, with no metadata but its orientation."""
    if not image.width * image.height:
        raise InputError(f"the image has no pixels: its size is {image.size}")
    try:
        encoded = _reread_file(image) if image.format in ("PNG", "TIFF", "AVIF") else b""
        image.load()
        converted = convert_to_srgb(image, encoded)
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot use the Pillow image of mode {image.mode}: {error}") from error
    exif = Image.Exif()
    with suppress(Exception):  # Pillow raises many exception types on malformed EXIF.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
            exif[ExifTags.Base.Orientation] = int(orientation)
    buffer = io.BytesIO()
    converted.save(buffer, "PNG", compress_level=1, exif=exif, icc_profile=None, transparency=None)
    return buffer.getvalue()


def _reread_file(image: Image.Image) -> bytes:
    """Return the file that `image` was opened from, if it is still available."""
    if not isinstance(image, ImageFile.ImageFile):
        return b""
    with suppress(OSError, ValueError):
        if image.fp is None:
            return Path(os.fsdecode(image.filename)).read_bytes()
        image.fp.seek(0)
        return image.fp.read()
    return b""


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def get_save_format(path: Path) -> str:
    """Return the Pillow format for the suffix of `path`, or PNG if it has no suffix."""
    format_name = Image.registered_extensions().get(path.suffix.lower() or ".png", "")
    if format_name not in Image.SAVE:
        raise InputError(f"cannot save an image as {path.suffix}: use .png")
    return format_name


def save_image(image: Image.Image, path: Path) -> None:
    with atomic_write_path(path) as temporary_path:
        image.save(temporary_path, get_save_format(path), quality=95)


def create_thumbnail(data: bytes) -> bytes:
    """Return a small JPEG of an image file, without its metadata."""
    image = decode_reduced_image(data, _THUMBNAIL_SIDE // 2).image
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image = image.copy()  # Pillow's WebP plugin needs the `info` of the original object.
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def find_images(directory: Path) -> dict[str, Path]:
    """Return the images under `directory` by relative path, and report every other file."""
    listing = DirectoryListing(directory)
    select_images(listing)
    listing.report_skipped()
    return listing.files


def select_images(listing: DirectoryListing) -> None:
    """Skip the files of `listing` that are not images. At least one must remain."""
    listing.skip_files(
        (name for name, path in listing.files.items() if not is_image_file(path)), "not in a supported image format"
    )
    if invalid_names := [name for name in listing.files if name.encode(errors="replace").decode() != name]:
        raise InputError(f"the file name {invalid_names[0]!a} is not UTF-8: rename it")
    if not listing.files:
        message = f"{listing.directory} contains no images: the formats are {', '.join(FORMATS)}"
        raise InputError("; ".join([message, *listing.describe_skipped()]), code="no_images")


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix, even if it is corrupt, or else whether `decode_image` decodes it."""
    if path.suffix.lower() in SUFFIXES:
        return True
    with suppress(OSError, InputError), path.open("rb") as file:
        return bool(_find_format(file.read(_SIGNATURE_BYTES)) and decode_reduced_image(read_file(path), side=1))
    return False


def _convert_to_rgb(image: Image.Image, data: bytes) -> Image.Image:
    converted = convert_to_srgb(image, data)
    converted = converted if converted.mode == "RGB" else converted.convert("RGB")
    # These tags no longer describe the pixels, and Pillow would write them again on saving.
    converted.info = {key: value for key, value in image.info.items() if key not in _APPLIED_METADATA}
    return converted


def _convert_to_class_indices(mask: Image.Image) -> Image.Image:
    indices = np.asarray(mask)
    is_opaque = True
    if mask.mode in ("LA", "RGBA"):
        is_opaque = bool((indices[..., -1] == 255).all())
        indices = indices[..., :-1]
    if indices.ndim == 3 and (indices == indices[..., :1]).all():
        indices = indices[..., 0]
    is_exact = mask.format not in ("JPEG", "PPM")  # PPM samples are rescaled from the file's maximum value.
    if indices.ndim == 3 or not is_opaque or not is_exact or (indices != indices.astype(np.uint8)).any():
        raise InputError("a mask must have exact class indices from 0 to 255: save it as an opaque gray or palette PNG")
    return Image.fromarray(indices.astype(np.uint8))
