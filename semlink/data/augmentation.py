"""Random crops, flips and color jitter of an image, with the same geometry applied to its mask and boxes."""

import zlib
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

from semlink.tasks.base import VOID, Sample

VIEW_SIDE = 336
_MIN_VISIBLE_FRACTION = 0.4


@dataclass(frozen=True)
class _Crop:
    """`region` is (x0, y0, x1, y1) in pixels, and may extend beyond the image."""

    region: np.ndarray
    is_flipped: bool

    def transform_image(self, image: Image.Image, fill: int | str, resample: Image.Resampling) -> Image.Image:
        left, top, right, bottom = self.region.tolist()
        cropped = Image.new(image.mode, (right - left, bottom - top), fill)
        cropped.paste(image, (-left, -top))
        resized = cropped.resize((VIEW_SIDE, VIEW_SIDE), resample)
        return resized.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.is_flipped else resized

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Transform `boxes` ([box_count, 4]), and drop those that are mostly outside the region."""
        corners = (boxes.reshape(-1, 2, 2) - self.region[:2]) * VIEW_SIDE / (self.region[2:] - self.region[:2])
        clipped_corners = corners.clip(0, VIEW_SIDE)
        areas = np.diff(corners, axis=1).prod((1, 2))
        visible_areas = np.diff(clipped_corners, axis=1).prod((1, 2))
        visible_boxes = clipped_corners[visible_areas > _MIN_VISIBLE_FRACTION * areas].reshape(-1, 4)
        if self.is_flipped:
            visible_boxes[:, [0, 2]] = VIEW_SIDE - visible_boxes[:, [2, 0]]
        return visible_boxes


def create_views(sample: Sample, view_count: int) -> list[Sample]:
    """Return `view_count` square views of `sample`. The first is the whole image.

    The image's pixels seed them, so all tasks share their cached backbone features.
    """
    seed = zlib.crc32(sample.get_image().tobytes())
    generators = (np.random.default_rng([seed, index]) if index else None for index in range(view_count))
    return [_create_view(sample, rng) for rng in generators]


def _create_view(sample: Sample, rng: np.random.Generator | None) -> Sample:
    image = sample.get_image()
    crop = _sample_crop(image.size, rng) if rng else _Crop(region=np.array([0, 0, *image.size]), is_flipped=False)
    image = crop.transform_image(image, "gray", Image.Resampling.BICUBIC)
    if rng is not None:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Color):
            image = enhancer(image).enhance(rng.uniform(0.7, 1.3))
    mask = None if sample.mask is None else crop.transform_image(sample.mask, VOID, Image.Resampling.NEAREST)
    boxes = None if sample.boxes is None else crop.transform_boxes(sample.boxes)
    return sample._replace(image=image, mask=mask, boxes=boxes)


def _sample_crop(image_size: tuple[int, int], rng: np.random.Generator) -> _Crop:
    log_scale = rng.uniform(-0.4, 0.2) + rng.uniform(-0.15, 0.15, 2)
    crop_size = np.array(image_size) * np.exp(log_scale)
    corner = (np.array(image_size) - crop_size) * rng.random(2)
    region = np.round([*corner, *(corner + np.maximum(crop_size, 1))]).astype(int)
    return _Crop(region=region, is_flipped=rng.random() < 0.5)
