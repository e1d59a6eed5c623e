"""Initialization and augmentation for the `image` task's codecs for photos."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from semlink.tasks.base import Example, Task
from semlink.tasks.image.adaptive.fitting import fit_closed_form_path
from semlink.tasks.image.fast_task import FastImageTask
from semlink.tasks.image.graphics import draw_graphics
from semlink.tasks.image.training import FastImageTraining

if TYPE_CHECKING:
    from semlink.tasks.image.task import ImageTask

_MAX_CROP_COUNT = 3500
_CROP_SIDE = 256
_GRAPHICS_PROBABILITY = 0.15


class ImageTraining(FastImageTraining):
    """The photo codecs' networks start from those of `image-fast`, if the model has that task."""

    task: ImageTask

    def initialize_from_model(
        self, tasks: Mapping[str, Task], examples: list[Example], rng: np.random.Generator
    ) -> None:
        task = self.task
        if task.has_photo_codecs and FastImageTask.name in tasks:
            task.codec.load_state_dict(tasks[FastImageTask.name].get_submodule("codec").state_dict())
        else:
            self.initialize_from_data(examples, rng)
        if not task.has_photo_codecs:
            return
        task.layered_codec.detail_codec.load_state_dict(task.codec.state_dict())
        task.adaptive_codec.networks.post_filter.load_state_dict(task.codec.post_filter.state_dict())
        for parameter in task.adaptive_codec.networks.post_filter.output_convolution.parameters():
            parameter.zero_()
        # Large images are preferred, because a block at an image's border is not lapped.
        areas = np.array([example["pixels"].numel() for example in examples])
        indices = rng.choice(len(examples), min(len(examples), _MAX_CROP_COUNT), replace=False, p=areas / areas.sum())
        crop_example = super().augment_example
        crops = [crop_example(examples[index], _CROP_SIDE, rng)["pixels"] for index in indices]
        fit_closed_form_path(task.adaptive_codec, crops)

    def augment_example(self, example: Example, crop_side: int | None, rng: np.random.Generator) -> Example:
        """With the photo codecs, some crops are replaced with generated graphics."""
        augmented = super().augment_example(example, crop_side, rng)
        if self.task.has_photo_codecs and crop_side and rng.random() < _GRAPHICS_PROBABILITY:
            height, width, _ = augmented["pixels"].shape
            return {"pixels": torch.from_numpy(draw_graphics(height, width, rng))}
        return augmented
