"""Rate-distortion search over an image codec's quality level and the image's downscale factor."""

import math

import numpy as np
from PIL import Image

from semlink.baselines.image_codecs import ImageCodec, Size
from semlink.utils.math import ceil_div

_DOWNSCALE_FACTORS = (1, 1.5, 2, 3, 4, 6, 8, 16)
_THUMBNAIL_SIDE = 40
_MAX_SIDE = 8192  # Every codec supports this size.
_MAX_PIXELS_PER_BIT = 400  # Only a nearly flat image fits in fewer bits, and downscaling does not distort it.
_COARSE_LEVEL_FRACTION = 0.3  # Below this fraction of the levels, a smaller image at a higher level may be better.


class RateDistortionSearch:
    """Finds one image's best encoding for any bit budget, and caches every encoding that it tries.

    A bitstream is an integer that holds the codec's body, the quality level and the index of the downscale factor.
    """

    def __init__(self, image: Image.Image, codec: ImageCodec) -> None:
        self._image = image
        self._codec = codec
        self._bitstreams_by_scale: list[dict[int, int]] = [{} for _ in _DOWNSCALE_FACTORS]
        self._mse_by_bitstream: dict[int, float] = {}

    def find_best_bitstream(self, max_bit_count: int) -> int | None:
        """Return the bitstream of at most `max_bit_count` bits with the lowest MSE, or None if none fits."""
        best_bitstream = None
        for scale_index in range(len(_DOWNSCALE_FACTORS)):
            size = _compute_scaled_size(self._image.size, scale_index)
            if max(size) > _MAX_SIDE or math.prod(size) > _MAX_PIXELS_PER_BIT * max_bit_count:
                continue
            level = self._find_highest_level(scale_index, max_bit_count)
            if level < 0:
                continue
            bitstream = self._encode_image(scale_index, level)
            if best_bitstream is not None and self.compute_mse(bitstream) > self.compute_mse(best_bitstream):
                break
            best_bitstream = bitstream
            if level >= _COARSE_LEVEL_FRACTION * self._codec.level_count:
                break
        return best_bitstream

    def encode_lowest_quality(self) -> int:
        """Return the bitstream of the lowest quality level at full size."""
        return self._encode_image(scale_index=0, level=0)

    def compute_mse(self, bitstream: int) -> float:
        """Return the mean squared error of the decoded image, for pixel values from 0 to 255."""
        if bitstream not in self._mse_by_bitstream:
            pixels = np.asarray(decode_image_bitstream(bitstream, self._image.size, self._codec), np.float32)
            self._mse_by_bitstream[bitstream] = float(np.square(pixels - np.asarray(self._image)).mean())
        return self._mse_by_bitstream[bitstream]

    def _find_highest_level(self, scale_index: int, max_bit_count: int) -> int:
        """Return the highest level that fits, or −1. Interpolates, since log(bit count) is nearly linear in it."""
        bitstreams = self._bitstreams_by_scale[scale_index]
        level_count = self._codec.level_count
        while True:
            bit_counts = {level: bitstream.bit_length() for level, bitstream in bitstreams.items()}
            low = max((level for level, bit_count in bit_counts.items() if bit_count <= max_bit_count), default=-1)
            high = min((level for level in bit_counts if level > low), default=level_count)
            if high == low + 1:
                return low
            if low in bit_counts and high in bit_counts:
                log_headroom = math.log(max_bit_count / bit_counts[low])
                estimate = low + (high - low) * log_headroom / math.log(bit_counts[high] / bit_counts[low])
            elif bit_counts:
                nearest = low if low in bit_counts else high
                estimate = nearest + level_count / 5 * math.log(max(max_bit_count, 1) / bit_counts[nearest])
            else:
                estimate = level_count / 3
            self._encode_image(scale_index, min(max(round(estimate), low + 1), high - 1))

    def _encode_image(self, scale_index: int, level: int) -> int:
        bitstreams = self._bitstreams_by_scale[scale_index]
        if level not in bitstreams:
            size = _compute_scaled_size(self._image.size, scale_index)
            scaled_image = self._image.resize(size, Image.Resampling.LANCZOS)
            # The leading 1 preserves the body's leading zero bytes.
            body = int.from_bytes(b"\1" + self._codec.encode(scaled_image, level))
            bitstreams[level] = (body * self._codec.level_count + level) * len(_DOWNSCALE_FACTORS) + scale_index
        return bitstreams[level]


def decode_image_bitstream(bitstream: int, size: Size, codec: ImageCodec) -> Image.Image:
    """Decode a bitstream of `RateDistortionSearch`, and upscale the image to its original `size`."""
    body_and_level, scale_index = divmod(bitstream, len(_DOWNSCALE_FACTORS))
    body, level = divmod(body_and_level, codec.level_count)
    body_bytes = body.to_bytes(ceil_div(body.bit_length(), 8))[1:]
    scaled_image = codec.decode(body_bytes, _compute_scaled_size(size, scale_index), level)
    return scaled_image.resize(size, Image.Resampling.LANCZOS)


def _compute_scaled_size(size: Size, scale_index: int) -> Size:
    """The last scale reduces an image of any size to a thumbnail."""
    factor = _DOWNSCALE_FACTORS[scale_index]
    if scale_index == len(_DOWNSCALE_FACTORS) - 1:
        factor = max(factor, max(size) / _THUMBNAIL_SIDE)
    return math.ceil(size[0] / factor), math.ceil(size[1] / factor)
