"""Fine-tuning on images with masks or boxes, for dense prediction."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from semlink.components.lesson import Network, Score
from semlink.data.augmentation import create_views
from semlink.data.dataset import TaskDataset
from semlink.errors import InputError
from semlink.evaluation.aggregation import aggregate_metrics
from semlink.layers.backbones import Backbones
from semlink.tasks.base import Sample, collate
from semlink.tasks.dense.head import DenseHead
from semlink.training.components.base import TaskFineTuner
from semlink.utils.math import ceil_div

BATCH_SIZE = 16
MAX_VIEW_COUNT = 24  # Per image.
_TARGET_TOTAL_VIEW_COUNT = 2400
_MIN_IMAGE_COUNT = 5
_MAX_HELD_OUT_COUNT = 50


class DenseFineTuner(TaskFineTuner):
    """Holds out the last fifth of the rows, and at most 50: random video frames would be near-duplicates."""

    head_spec: DenseHead

    def prepare_data(self, dataset: TaskDataset, backbones: Backbones) -> None:
        if len(dataset) < _MIN_IMAGE_COUNT:
            raise InputError(f"the data has {len(dataset)} images, and a component needs at least {_MIN_IMAGE_COUNT}")
        # A list, so that every row is validated before the slow encoding starts.
        has_targets = [sample.boxes is None or len(sample.boxes) > 0 for sample in dataset]
        if not any(has_targets):
            raise InputError("the data has no box")
        self.example_counts = {"photos": len(dataset)}
        held_out_count = min(_MAX_HELD_OUT_COUNT, len(dataset) // 5)
        train_dataset = dataset.slice_rows(slice(-held_out_count))
        self._held_out_dataset = dataset.slice_rows(slice(-held_out_count, None))

        view_count = min(MAX_VIEW_COUNT, ceil_div(_TARGET_TOTAL_VIEW_COUNT, len(train_dataset)))
        symbol_batches = []
        targets = []
        for sample in tqdm(train_dataset, "images", unit="image", leave=False, disable=None):
            views = create_views(sample, view_count)
            symbol_batches.append(self._encode_images(views, backbones))
            targets += [self.head_spec.build_target(view) for view in views]
        self._symbols = torch.cat(symbol_batches)
        self._targets = torch.stack(targets)
        self._held_out_symbols = [self._encode_images([sample], backbones) for sample in self._held_out_dataset]

    def draw(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        indices = torch.randint(len(self._symbols), (BATCH_SIZE,))
        return self._simulate_training_channel(self._symbols[indices], rng), self._targets[indices]

    @torch.no_grad()
    def score(self, network: Network) -> Score:
        statistics = [
            compute_dense_statistics(self.head_spec, network(decoder_input)[0], sample)
            for sample, symbols in zip(self._held_out_dataset, self._held_out_symbols, strict=True)
            for decoder_input in self._simulate_default_channel(symbols, trial_count=2)
        ]
        return aggregate_metrics(self.head_spec.metric, statistics) | {"n": len(self._held_out_dataset)}

    def samples(self, activations: Any) -> Tensor:
        return activations[:2].flatten(0, -2)

    @torch.no_grad()
    def _encode_images(self, samples: list[Sample], backbones: Backbones) -> Tensor:
        batch = collate(self.task.preprocess([Sample(image=sample.image) for sample in samples], backbones))
        return self.task.encode(self.model.core, batch, self.task.rates.highest)[0]


def compute_dense_statistics(head_spec: DenseHead, head_output: Tensor, sample: Sample) -> list[float]:
    """Return the metric statistics of one image's `head_output`, against the ground truth of `sample`."""
    width, height = sample.get_image().size
    output = head_spec.render_outputs(head_output[None], (height, width))[0]
    return head_spec.metric.compute_sample_statistics(head_spec.build_result(output, head_spec.classes), sample)
