"""Finds an image's color space as an ICC profile, so that LittleCMS converts every color space the same way.

Some formats declare primaries and a transfer function instead: code points of ITU-T H.273 (CICP) in HEIF, AVIF and
PNG, the PNG chunks gAMA and cHRM, and EXIF's Adobe RGB flag. For those, a matrix profile is built.
"""

import io
import struct
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms

from semlink.errors import InputError

type Chromaticities = tuple[float, ...]  # The x and y of white, red, green and blue.
type Curve = tuple[float, float, float, float, float]  # (g, a, b, c, d): (a·x + b)^g from x = d, and c·x below.

_D65 = (0.3127, 0.3290)
_ILLUMINANT_C = (0.310, 0.316)
_SRGB_PRIMARIES = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_ADOBE_RGB_PRIMARIES = (*_D65, 0.640, 0.330, 0.210, 0.710, 0.150, 0.060)
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_ADOBE_RGB_CURVE = (563 / 256, 1, 0, 0, 0)
_CICP_PRIMARIES: dict[int, Chromaticities] = {
    **dict.fromkeys((0, 1, 2), _SRGB_PRIMARIES),  # 0 and 2 mean unspecified.
    4: (*_ILLUMINANT_C, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    **dict.fromkeys((6, 7), (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)),
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    12: (*_D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
_CICP_CURVES: dict[int, Curve] = {
    # 1, 6, 14 and 15 are BT.709's camera curve. It defines no display response, so sRGB's is used.
    **dict.fromkeys((0, 1, 2, 6, 13, 14, 15), _SRGB_CURVE),
    4: (2.2, 1, 0, 0, 0),
    5: (2.8, 1, 0, 0, 0),
    8: (1, 1, 0, 0, 0),
}
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
_D50_XYZ = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_PNG_SIGNATURE_BYTES = 8
_ICC_HEADER_BYTES = 128


def find_profile(image: Image.Image, encoded: bytes) -> bytes | None:
    """Return the ICC profile of `image`, or None for sRGB. `encoded` is its file, for the tags that Pillow drops."""
    if image.format == "PNG" and (cicp := _find_png_cicp(encoded)):  # The PNG specification ranks cICP above iCCP.
        if cicp[2:] != b"\0\1":
            raise InputError("its cICP chunk declares narrow-range or non-RGB samples: convert it to sRGB")
        return _build_cicp_profile(cicp[0], cicp[1])
    if isinstance(profile := image.info.get("icc_profile"), bytes) and profile:
        return profile
    info = pi_heif.open_heif(encoded).info if image.format == "AVIF" and encoded else image.info
    if isinstance(nclx := info.get("nclx_profile"), dict):
        return _build_cicp_profile(nclx["color_primaries"], nclx["transfer_characteristics"])
    if _has_adobe_rgb_flag(image):
        return build_profile(_ADOBE_RGB_PRIMARIES, _ADOBE_RGB_CURVE)
    return None if "srgb" in info else _build_png_profile(info.get("chromaticity"), info.get("gamma"))


def build_profile(chromaticities: Chromaticities, curve: Curve) -> bytes:
    """Return an ICC v4 RGB profile. `curve` maps samples to linear light."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.array([x, y, 1 - x - y])
    white = xyz[:, 0] / y[0]
    rgb_to_xyz = xyz[:, 1:] * np.linalg.solve(xyz[:, 1:], white)
    adaptation = np.linalg.inv(_BRADFORD) @ np.diag(_BRADFORD @ _D50_XYZ / (_BRADFORD @ white)) @ _BRADFORD
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(_D50_XYZ)}
    for band, colorant in zip((b"r", b"g", b"b"), (adaptation @ rgb_to_xyz).T, strict=True):
        tags[band + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(colorant)
        tags[band + b"TRC"] = b"para\0\0\0\0\0\3\0\0" + _pack_fixed_point(curve)
    tag_table = struct.pack(">I", len(tags))
    offset = _ICC_HEADER_BYTES + 4 + 12 * len(tags)
    for signature, content in tags.items():
        tag_table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x04300000, b"mntrRGB XYZ ", b"acsp") + _pack_fixed_point(_D50_XYZ)
    return header.ljust(_ICC_HEADER_BYTES, b"\0") + tag_table + b"".join(tags.values())


def replace_curve_with_srgb(profile: bytes) -> bytes | None:
    """Return a profile with the primaries of `profile` and sRGB's transfer function, or None if it has no matrix."""
    parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile
    colorants = [parsed.red_colorant, parsed.green_colorant, parsed.blue_colorant]
    primaries = [value for colorant in colorants if colorant for value in colorant[1][:2]]
    return build_profile((*_D50_XYZ[:2] / _D50_XYZ.sum(), *primaries), _SRGB_CURVE) if all(colorants) else None


def _pack_fixed_point(values: Sequence[float] | np.ndarray) -> bytes:
    return struct.pack(f">{len(values)}i", *(round(value * 2**16) for value in values))


def _build_cicp_profile(primaries: int, transfer: int) -> bytes | None:
    if transfer in _HDR_TRANSFERS:
        raise InputError(f"it is HDR ({_HDR_TRANSFERS[transfer]} transfer function): tone-map it to sRGB")
    if primaries not in _CICP_PRIMARIES or transfer not in _CICP_CURVES:
        raise InputError(
            f"its color space (CICP primaries {primaries}, transfer function {transfer}) is not supported: "
            "convert it to sRGB"
        )
    color_space = (_CICP_PRIMARIES[primaries], _CICP_CURVES[transfer])
    return None if color_space == (_SRGB_PRIMARIES, _SRGB_CURVE) else build_profile(*color_space)


def _build_png_profile(chromaticities: object, gamma: object) -> bytes | None:
    """The types are checked because a text chunk can set any key of Pillow's `info`."""
    primaries = chromaticities if isinstance(chromaticities, tuple) and any(chromaticities) else _SRGB_PRIMARIES
    curve = _SRGB_CURVE
    # A gamma of 1/2.2 is how encoders write sRGB in a gAMA chunk.
    if isinstance(gamma, float) and gamma and abs(gamma - 1 / 2.2) > 0.005:
        curve = (1 / gamma, 1, 0, 0, 0)
    if (primaries, curve) == (_SRGB_PRIMARIES, _SRGB_CURVE):
        return None
    try:
        with np.errstate(all="raise"):
            return build_profile(primaries, curve)
    except (ArithmeticError, ValueError, struct.error) as error:
        raise InputError(f"its cHRM and gAMA chunks define no color space: {primaries}, gamma {gamma}") from error


def _find_png_cicp(encoded: bytes) -> bytes | None:
    offset = _PNG_SIGNATURE_BYTES
    while offset + 12 <= len(encoded):
        length, chunk_type, content = struct.unpack_from(">I4s4s", encoded, offset)
        if chunk_type in (b"cICP", b"IDAT"):
            return content if chunk_type == b"cICP" else None
        offset += length + 12
    return None


def _has_adobe_rgb_flag(image: Image.Image) -> bool:
    """Cameras mark Adobe RGB with an uncalibrated ColorSpace and the interoperability index R03, and no profile."""
    with suppress(Exception):  # Pillow raises many exception types on malformed EXIF.
        exif = image.getexif()
        return bool(
            exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 0xFFFF
            and exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
        )
    return False
