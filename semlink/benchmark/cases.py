"""The benchmark's requests: every task on small and large inputs, generated anew in each run."""

import base64
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypedDict

import numpy as np
from PIL import Image

from semlink.io.images import find_images
from semlink.samples import GALLERY
from semlink.tasks.registry import get_task_class

_VOCABULARY = """
the of and to in that is we a for this on it be not are as have with will which but all our has more very from must
film story report people time year question market water policy europe work support problem world country music city
good poor funny dull important clear new long small warm difficult great serious beautiful slow wrong necessary
make take see believe think need say vote agree watch like know come find give change remain become
"""
_IMAGE_SIZES = {"32 px": (32, 32), "768 px": (768, 512), "12 MP": (4000, 3000)}
_WORD_COUNTS = {"5 words": 5, "500 words": 500}
_QUESTION_WORD_COUNT = 5
_TEXT_COUNT = 512


class RequestBody(TypedDict, total=False):
    text: str
    image: str  # A JPEG file in base64.


@dataclass(frozen=True)
class BenchmarkCase:
    task_name: str
    size: str
    bodies: list[RequestBody]

    @property
    def name(self) -> str:
        return f"{self.task_name}, {self.size}"

    @property
    def is_slow(self) -> bool:
        """Whether one request takes many seconds."""
        return self.task_name in ("image", "image-fast") and self.size == "12 MP"


def generate_cases(
    task_names: Iterable[str], is_selected: Callable[[str], bool], rng: np.random.Generator
) -> list[BenchmarkCase]:
    """Return the cases whose names satisfy `is_selected`. All tasks share the images of each size."""

    @cache
    def get_images(size: str) -> list[str]:
        image_count = 3 if size == "12 MP" else 32
        return [_generate_image(_IMAGE_SIZES[size], rng) for _ in range(image_count)]

    def generate_bodies(input_names: tuple[str, ...], size: str) -> list[RequestBody]:
        if "image" not in input_names:
            return [{"text": _generate_sentence(_WORD_COUNTS[size], rng)} for _ in range(_TEXT_COUNT)]
        if "text" not in input_names:
            return [{"image": image} for image in get_images(size)]
        return [{"image": image, "text": _generate_sentence(_QUESTION_WORD_COUNT, rng)} for image in get_images(size)]

    cases = []
    for task_name in task_names:
        input_names = get_task_class(task_name).inputs
        for size in _IMAGE_SIZES if "image" in input_names else _WORD_COUNTS:
            if is_selected(f"{task_name}, {size}"):
                cases.append(BenchmarkCase(task_name=task_name, size=size, bodies=generate_bodies(input_names, size)))
    return cases


def _generate_sentence(word_count: int, rng: np.random.Generator) -> str:
    return " ".join(rng.choice(_VOCABULARY.split(), word_count)).capitalize() + "."


def _generate_image(size: tuple[int, int], rng: np.random.Generator) -> str:
    """Return a random crop of a sample image, with added sensor noise, as a JPEG file in base64."""
    paths = list(find_images(GALLERY).values())
    image = Image.open(paths[rng.integers(len(paths))]).convert("RGB")
    left = rng.uniform(0, 0.3) * image.width
    top = rng.uniform(0, 0.3) * image.height
    pixels = np.asarray(image.resize(size, box=(left, top, left + 0.7 * image.width, top + 0.7 * image.height)))
    noise = rng.integers(-4, 5, (*pixels.shape[:2], 1), np.int16)
    buffer = io.BytesIO()
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return base64.b64encode(buffer.getvalue()).decode()
