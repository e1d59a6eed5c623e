"""The transmitter's requests, and the limits of all requests."""

import base64
import binascii
import re
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from semlink.radio.settings import LinkOptions, Modulation
from semlink.utils.validation import NAME_PATTERN, AnyCase

MAX_TEXT_CHARACTERS = 100_000
MAX_BODY_BYTES = 256 * 2**20
MAX_GALLERY_PHOTOS = 200_000
MAX_GALLERIES = 1000
SAMPLE_GALLERY = "samples"


def _decode_base64(value: object) -> object:
    """Decode a string as base64 or a data URL. Other values pass through."""
    if not isinstance(value, str):
        return value
    try:
        digits = re.sub(r"^\s*data:[^,]*,", "", value).encode().translate(None, b" \t\r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error, ValueError:
        raise ValueError("not valid base64") from None


def _parse_rate(value: object) -> object:
    if not isinstance(value, str):
        return float(value) if isinstance(value, Fraction) else value
    if value.strip().lower() == "auto":
        return "auto"
    numerator, _, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except ValueError, ZeroDivisionError:
        raise ValueError('not a number, a fraction such as "1/6", or "auto"') from None


File = Annotated[bytes, BeforeValidator(_decode_base64)]


class Request(LinkOptions):
    """The fields of `POST /v1/infer/{task}`."""

    text: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS)
    image: File | None = Field(None, description="An image file, in base64 if the request is JSON.")
    rate: Annotated[float | Literal["auto"] | None, BeforeValidator(_parse_rate)] = Field(
        None, description='A number, "1/6", or "auto" for the lowest that is expected to reach `quality`.'
    )
    quality: float | None = Field(None, description="In the task's main metric: PSNR in dB, or a fraction from 0 to 1.")
    gallery: str = Field(SAMPLE_GALLERY, pattern=NAME_PATTERN, description="The gallery that retrieval searches.")
    constellation: int = Field(0, ge=0, le=4096, description="Also return this many symbols, as sent and as received.")

    @model_validator(mode="after")
    def _check_auto_rate_has_quality(self) -> Self:
        if (self.rate == "auto") != (self.quality is not None):
            raise ValueError('rate "auto" and quality, its target, must be set together')
        return self


class DigitalRequest(Request):
    """The fields of `POST /v1/digital/{task}`."""

    modulation: Annotated[Modulation | None, AnyCase] = Field(None, description="By default, the best for the channel.")
    code_rate: float | None = Field(None, ge=0.01, le=0.92, description="By default, the best for the channel.")
