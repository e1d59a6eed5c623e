"""Packs a sample's text and image into one bitstream for a digital link."""

import math

from PIL import Image

from semlink.baselines.image_codecs import ImageCodec
from semlink.baselines.rate_search import RateDistortionSearch, decode_image_bitstream
from semlink.baselines.text_codecs import TextCodec
from semlink.tasks.base import Sample

# An image's PSNR gain over the fallback prediction grows approximately as this power of its bit count.
IMAGE_UTILITY_EXPONENT = 0.4
_LENGTH_FIELD_BITS = 16
_PAYLOAD_SIZE_RATIO = 1.07


class Payload:
    """One sample, packed for any bit budget.

    With both text and an image, the fields from the least significant bit are the text's length, the text and the
    image. The image is omitted if it does not fit.

    For text alone, `payload_size_bits` is the smallest size on a geometric grid that holds it. The receiver is assumed
    to detect that size by the CRC. It is 0 for a sample with an image, which fills any budget.
    """

    def __init__(self, sample: Sample, text_codec: TextCodec) -> None:
        self.sample = sample
        self._text_codec = text_codec
        self._searches: dict[ImageCodec, RateDistortionSearch] = {}
        self._last_unpacked: tuple[tuple[int, ImageCodec], Sample] | None = None
        self._text_bitstream = text_codec.encode(sample.text) if sample.text else 0
        self._has_both_inputs = bool(sample.text) and sample.image is not None
        self.text_bit_count = self._text_bitstream.bit_length()
        if self._has_both_inputs:
            self.text_bit_count += _LENGTH_FIELD_BITS
        self.payload_size_bits = _round_up_payload_size(self.text_bit_count) if sample.image is None else 0

    def get_search(self, codec: ImageCodec) -> RateDistortionSearch:
        return self._searches.setdefault(codec, RateDistortionSearch(self.sample.get_image(), codec))

    def pack_bitstream(self, max_bit_count: int, codec: ImageCodec) -> int | None:
        """Return a bitstream of at most `max_bit_count` bits, or None if the sample does not fit."""
        if self.text_bit_count > max_bit_count or not max_bit_count:
            return None
        if self.sample.image is None:
            return self._text_bitstream
        image_bitstream = self.get_search(codec).find_best_bitstream(max_bit_count - self.text_bit_count)
        if not self.sample.text:
            return image_bitstream
        text_length = self._text_bitstream.bit_length()
        if text_length >= 2**_LENGTH_FIELD_BITS:
            return None
        content = (image_bitstream or 0) << text_length | self._text_bitstream
        return content << _LENGTH_FIELD_BITS | text_length

    def unpack_bitstream(self, bitstream: int, codec: ImageCodec) -> Sample:
        """Return the receiver's sample. A call with the previous call's arguments returns the same object."""
        key = (bitstream, codec)
        if self._last_unpacked is None or self._last_unpacked[0] != key:
            self._last_unpacked = (key, self._decode_sample(bitstream, codec))
        return self._last_unpacked[1]

    def is_image_omitted(self, bitstream: int) -> bool:
        return self._has_both_inputs and not _split_bitstream(bitstream)[1]

    def _decode_sample(self, bitstream: int, codec: ImageCodec) -> Sample:
        """Of the original sample, this uses only which inputs it has and its image size."""
        if self.sample.image is None:
            return Sample(text=self._text_codec.decode(bitstream))
        text = ""
        image_bitstream = bitstream
        if self.sample.text:
            text_bitstream, image_bitstream = _split_bitstream(bitstream)
            text = self._text_codec.decode(text_bitstream)
        size = self.sample.image.size
        if not image_bitstream:
            return Sample(text=text, image=Image.new("RGB", size, "gray"))
        return Sample(text=text, image=decode_image_bitstream(image_bitstream, size, codec))


def _round_up_payload_size(bit_count: int) -> int:
    exponent = math.ceil(math.log(bit_count, _PAYLOAD_SIZE_RATIO) + 1e-9)
    return math.ceil(_PAYLOAD_SIZE_RATIO**exponent)


def _split_bitstream(bitstream: int) -> tuple[int, int]:
    """Return the text's bitstream and the image's, for a sample with both."""
    content, text_length = divmod(bitstream, 2**_LENGTH_FIELD_BITS)
    image_bitstream, text_bitstream = divmod(content, 2**text_length)
    return text_bitstream, image_bitstream
