"""Image codecs, tuned for PSNR, with their constant headers stripped.

A header depends only on the image size and the quality level, so the receiver regenerates it by encoding a blank image.
"""

import io
import shutil
import struct
import subprocess
import tempfile
from abc import ABC, abstractmethod
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from semlink.utils.math import ceil_div

type Size = tuple[int, int]

_SMALL_PIXEL_COUNT = 128 * 128
# A rotation of RGB, divided by √3. Unlike in YCbCr, an error costs the same PSNR in every plane.
_RGB_TO_OPPONENT = (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[9], [6], [18]])).astype(np.float32)
_OPPONENT_OFFSET = np.array([0, 128, 128], np.float32)
_MIN_HEVC_SIDE = 16
_AV1_FRAME_OBU_WITH_SIZE = 0x32
_AV1_FRAME_OBU_WITHOUT_SIZE = b"\x30"
_JPEG_START_OF_FRAME = 0xFFC0
_JPEG_START_OF_SCAN = 0xFFDA
_JPEG_END_OF_IMAGE = b"\xff\xd9"


class EncodedImage(NamedTuple):
    header: bytes
    body: bytes


class ImageCodec(ABC):
    """Quality levels run from 0, the smallest file, to `level_count` − 1."""

    name: ClassVar[str]
    level_count: ClassVar[int]
    required_programs: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._headers: dict[tuple[Size, int], bytes] = {}

    def encode(self, image: Image.Image, level: int) -> bytes:
        """Return the encoded image without its header."""
        return self._compress_image(image, level).body

    def decode(self, body: bytes, size: Size, level: int) -> Image.Image:
        if (size, level) not in self._headers:
            self._headers[size, level] = self._compress_image(Image.new("RGB", size), level).header
        return self._decompress_image(self._headers[size, level], body).crop((0, 0, *size))

    @abstractmethod
    def _compress_image(self, image: Image.Image, level: int) -> EncodedImage: ...

    @abstractmethod
    def _decompress_image(self, header: bytes, body: bytes) -> Image.Image: ...


class HevcCodec(ImageCodec):
    """HEVC intra coding in 4:4:4 with x265, as in BPG."""

    name = "hevc"
    level_count = 52

    def __init__(self) -> None:
        super().__init__()
        self._encoders: dict[tuple[Size, int], Any] = {}

    def _compress_image(self, image: Image.Image, level: int) -> EncodedImage:
        planes = (np.asarray(image) @ _RGB_TO_OPPONENT.T + _OPPONENT_OFFSET).round().astype(np.uint8)
        padding = [(0, max(0, _MIN_HEVC_SIDE - side)) for side in planes.shape[:2]]
        planes = np.pad(planes, [*padding, (0, 0)], "edge")
        size = (planes.shape[1], planes.shape[0])
        qp = self.level_count - 1 - level
        # An encoder is removed from the cache while in use, so no two threads share it.
        encoder = self._encoders.pop((size, qp), None) or _create_x265_encoder(size, qp)
        frame = _import_av().VideoFrame.from_ndarray(planes.transpose(2, 0, 1).copy(), "yuv444p")
        (packet,) = encoder.encode(frame)
        if size[0] * size[1] <= _SMALL_PIXEL_COUNT:  # Creating an encoder takes longer than encoding a small image.
            self._encoders[size, qp] = encoder
            for stale_key in list(self._encoders)[: -2 * self.level_count]:
                self._encoders.pop(stale_key, None)
        stream = bytes(packet)
        # The last NAL unit is the slice: a start code, 2 bytes, then 10 bits and the Exp-Golomb code of QP − 26.
        slice_header_bit_count = 10 + 2 * abs(qp - 26).bit_length() + 1
        header_end = stream.rindex(b"\0\0\1") + 5 + ceil_div(slice_header_bit_count, 8)
        return EncodedImage(header=stream[:header_end], body=stream[header_end:])

    def _decompress_image(self, header: bytes, body: bytes) -> Image.Image:
        planes = _decode_video_frame("hevc", header + body) - _OPPONENT_OFFSET
        return Image.fromarray((planes @ (3 * _RGB_TO_OPPONENT)).round().clip(0, 255).astype(np.uint8))


class AvifCodec(ImageCodec):
    """AV1 intra coding in 4:4:4. The body is the frame's OBU, without its header and size field."""

    name = "avif"
    level_count = 64

    def _compress_image(self, image: Image.Image, level: int) -> EncodedImage:
        data = _encode_with_pillow(
            image,
            "AVIF",
            quality=level * 100 // 63,
            subsampling="4:4:4",
            speed=2 if image.width * image.height <= _SMALL_PIXEL_COUNT else 5,
            max_threads=1,
            autotiling=False,
            advanced={"tune": "psnr"},
        )
        obus = data[data.index(b"mdat") + 4 :]
        offset = 0
        while obus[offset] != _AV1_FRAME_OBU_WITH_SIZE:  # The preceding OBUs are short, so each size is one byte.
            offset += 2 + obus[offset + 1]
        body_start = next(index for index in range(offset + 1, len(obus)) if obus[index] < 128) + 1
        return EncodedImage(header=obus[:offset] + _AV1_FRAME_OBU_WITHOUT_SIZE, body=obus[body_start:])

    def _decompress_image(self, header: bytes, body: bytes) -> Image.Image:
        planes = _decode_video_frame("libdav1d", header + body)
        return Image.merge("YCbCr", [Image.fromarray(planes[..., index]) for index in range(3)]).convert("RGB")


class WebpCodec(ImageCodec):
    """Lossy WebP without its RIFF container. The header is the VP8 frame's start code and size."""

    name = "webp"
    level_count = 100

    def _compress_image(self, image: Image.Image, level: int) -> EncodedImage:
        frame = _encode_with_pillow(image, "WEBP", quality=level, method=6)[20:]
        return EncodedImage(header=frame[3:10], body=frame[:3] + frame[10:])

    def _decompress_image(self, header: bytes, body: bytes) -> Image.Image:
        frame = body[:3] + header + body[3:]
        container_header = struct.pack("<4sI8sI", b"RIFF", len(frame) + 12, b"WEBPVP8 ", len(frame))
        return _decode_with_pillow(container_header + frame)


class JpegCodec(ImageCodec):
    """Baseline JPEG. A large image uses optimized Huffman tables, which are then part of its body."""

    name = "jpeg"
    level_count = 100

    def _compress_image(self, image: Image.Image, level: int) -> EncodedImage:
        optimize_tables = image.width * image.height > _SMALL_PIXEL_COUNT
        last_header_marker = _JPEG_START_OF_FRAME if optimize_tables else _JPEG_START_OF_SCAN
        data = _encode_with_pillow(image, "JPEG", quality=level + 1, optimize=optimize_tables)
        offset = 2
        while True:
            marker, segment_length = struct.unpack_from(">HH", data, offset)
            offset += 2 + segment_length
            if marker == last_header_marker:
                return EncodedImage(header=data[:offset], body=data[offset : -len(_JPEG_END_OF_IMAGE)])

    def _decompress_image(self, header: bytes, body: bytes) -> Image.Image:
        return _decode_with_pillow(header + body + _JPEG_END_OF_IMAGE)


class BpgCodec(ImageCodec):
    """BPG through `bpgenc` and `bpgdec`. The header is the magic number, the format and the size."""

    name = "bpg"
    level_count = 52
    required_programs = ("bpgenc", "bpgdec")

    def _compress_image(self, image: Image.Image, level: int) -> EncodedImage:
        command = ["bpgenc", "-q", str(self.level_count - 1 - level), "-f", "444", "-m", "9"]
        data = _run_converter(command, _encode_with_pillow(image, "PNG"), "in.png", "out.bpg")
        header_end = 6 + sum(ceil_div(side.bit_length(), 7) for side in image.size)
        return EncodedImage(header=data[:header_end], body=data[header_end:])

    def _decompress_image(self, header: bytes, body: bytes) -> Image.Image:
        return _decode_with_pillow(_run_converter(["bpgdec"], header + body, "in.bpg", "out.png"))


def find_installed_codecs() -> dict[str, type[ImageCodec]]:
    """Return the codecs whose programs are on PATH, by name, in order of preference."""
    codec_classes: list[type[ImageCodec]] = [HevcCodec, AvifCodec, WebpCodec, JpegCodec, BpgCodec]
    return {
        codec_class.name: codec_class
        for codec_class in codec_classes
        if all(map(shutil.which, codec_class.required_programs))
    }


def _encode_with_pillow(image: Image.Image, image_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(buffer, image_format, **options)  # The copy has no ICC profile or EXIF.
    return buffer.getvalue()


def _decode_with_pillow(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def _import_av() -> Any:
    """PyAV is an optional dependency, because its wheels are under the GPL."""
    import av

    return av


def _create_x265_encoder(size: Size, qp: int) -> Any:
    encoder = _import_av().CodecContext.create("libx265", "w")
    encoder.width, encoder.height = size
    encoder.pix_fmt = "yuv444p"
    encoder.time_base = Fraction(1)
    ctu_size = min(64, 2 ** (min(size).bit_length() - 1))
    coding = f"qp={qp}:ipratio=1:ctu={ctu_size}:max-tu-size={min(32, ctu_size)}:keyint=1:tu-intra-depth=3:tskip=0"
    runtime = "info=0:log-level=none:wpp=0:pools=none:frame-threads=1:rc-lookahead=0:bframes=0:repeat-headers=1"
    encoder.options = {"preset": "slower", "tune": "psnr", "x265-params": f"{coding}:{runtime}"}
    return encoder


def _decode_video_frame(decoder_name: str, stream: bytes) -> np.ndarray:
    """Return the three planes of a single-frame stream, as [height, width, 3]."""
    av = _import_av()
    decoder = av.CodecContext.create(decoder_name, "r")
    decoder.thread_count = 1
    (frame,) = decoder.decode(av.Packet(stream)) + decoder.decode(None)
    planes = [np.frombuffer(plane, np.uint8).reshape(frame.height, -1)[:, : frame.width] for plane in frame.planes]
    return np.stack(planes, -1)


def _run_converter(command: list[str], data: bytes, input_name: str, output_name: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, input_name).write_bytes(data)
        subprocess.run([*command, "-o", output_name, input_name], cwd=directory, check=True, capture_output=True)
        return Path(directory, output_name).read_bytes()
