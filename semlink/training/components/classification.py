"""Fine-tuning on labeled images or sentences, which adds classes or a new task."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from semlink.components.lesson import Network, Score
from semlink.data.dataset import TaskDataset
from semlink.errors import InputError
from semlink.evaluation.context import encode_dataset
from semlink.layers.backbones import Backbones
from semlink.layers.calibration import fit_calibration_weights
from semlink.radio.signal import Received, to_values
from semlink.tasks.label_training import sample_channel_outputs
from semlink.tasks.labels import ExtensibleLabelTask
from semlink.training.components.base import TaskFineTuner

BATCH_SIZE = 128
_MIN_ROWS_PER_CLASS = 3
_MAX_HELD_OUT_PER_CLASS = 50
_MAX_CALIBRATION_ROW_COUNT = 2000
_REPLAY_PSEUDO_COUNT = 20  # A class's Gaussian has the sampling weight of this many of its rows.


class ClassificationFineTuner(TaskFineTuner):
    """Holds out a fifth of each class, and at most 50 rows.

    When it adds classes, it also samples each class from a Gaussian with the base task's covariance (generative
    replay). The model stores the base classes' means, so the data may lack those classes. For a new class with few
    examples, replay acts as augmentation.
    """

    task: ExtensibleLabelTask
    held_out: tuple[Tensor, Tensor]  # Symbols and targets.
    trial_count = 8  # Noise realizations in `score`.

    @property
    def base_class_count(self) -> int:
        """The number of leading labels that are the base task's."""
        return len(self.task.labels) if self.metadata.provides == self.metadata.reads else 0

    def prepare_data(self, dataset: TaskDataset, backbones: Backbones) -> None:
        labels = self.metadata.labels
        symbols, targets = self.encode_labeled_dataset(dataset, backbones)
        self.example_counts = {labels[target]: count for target, count in sorted(Counter(targets.tolist()).items())}
        is_held_out = _sample_held_out_mask(targets, np.random.default_rng(self.seed))
        self.held_out = (symbols[is_held_out], targets[is_held_out])

        train_targets = targets[~is_held_out]
        self._symbols = symbols[~is_held_out][train_targets.argsort(stable=True)]  # Grouped by class.
        self._class_row_counts = train_targets.bincount(minlength=len(labels))
        symbols_by_class = self._symbols.split(self._class_row_counts.tolist())
        new_means = [to_values(class_symbols).mean(0) for class_symbols in symbols_by_class[self.base_class_count :]]
        self._class_means = torch.cat([self.task.class_means[: self.base_class_count], torch.stack(new_means)])

    def encode_labeled_dataset(self, dataset: TaskDataset, backbones: Backbones) -> tuple[Tensor, Tensor]:
        """Return the symbols at the highest rate, and the targets. Only one chunk of images is in memory at a time."""
        label_indices = {label.casefold(): index for index, label in enumerate(self.metadata.labels)}
        symbol_batches = []
        targets = []
        for samples, symbols in encode_dataset(self.model, self.task.name, dataset, backbones):
            symbol_batches.append(symbols)
            targets += [label_indices[sample.label.casefold()] for sample in samples]
        return torch.cat(symbol_batches), torch.tensor(targets)

    def draw(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return a class-balanced batch of decoder inputs, and its targets."""
        targets = torch.randint(len(self._class_row_counts), (BATCH_SIZE,))
        row_counts = self._class_row_counts[targets]
        first_rows = (self._class_row_counts.cumsum(0) - self._class_row_counts)[targets]
        row_offsets = (torch.rand(BATCH_SIZE) * row_counts).long()
        symbols = self._symbols[(first_rows + row_offsets) % len(self._symbols)]
        if self.base_class_count:
            is_replayed = torch.rand(BATCH_SIZE) * (row_counts + _REPLAY_PSEUDO_COUNT) >= row_counts
            symbols[is_replayed] = self.task.sample_class_symbols(self._class_means[targets[is_replayed]])
        return self._simulate_training_channel(symbols, rng), targets

    def fit_calibration(self, network: Network) -> list[float] | None:
        def compute_logits(received: Received) -> Tensor:
            return network(self.task.build_decoder_input(received))

        symbols, targets = self.held_out
        stride = 1 + len(targets) // _MAX_CALIBRATION_ROW_COUNT
        channel_outputs = sample_channel_outputs(symbols[::stride], self.rates, np.random.default_rng(self.seed))
        batches = ((received, targets[::stride]) for received in channel_outputs)
        return [round(weight, 3) for weight in fit_calibration_weights(compute_logits, batches).tolist()]

    @torch.no_grad()
    def score(self, network: Network) -> Score:
        """Return the held-out accuracy on the default channel: on all classes, the base classes and the new ones."""
        symbols, targets = self.held_out
        decoder_inputs = self._simulate_default_channel(symbols, self.trial_count)
        is_correct = torch.stack([network(inputs).argmax(1) == targets for inputs in decoder_inputs]).float()
        row_masks = {
            "accuracy": targets >= 0,
            "old_classes": targets < self.base_class_count,
            "new_classes": targets >= self.base_class_count,
        }
        accuracies = {
            name: is_correct[:, mask].mean().item() if mask.any() else None for name, mask in row_masks.items()
        }
        return accuracies | {"n": len(targets)}


def merge_labels(base_labels: list[str], row_labels: list[str]) -> list[str]:
    """Return `base_labels`, then the new labels in `row_labels`, which are compared case-insensitively."""
    row_counts = Counter(label.casefold() for label in row_labels)
    first_spellings = {label.casefold(): label for label in reversed(row_labels)}
    if "" in row_counts:
        raise InputError(f"row {row_labels.index('') + 1} of the data has no label")
    new_keys = sorted(row_counts.keys() - {label.casefold() for label in base_labels})
    if not new_keys:
        raise InputError("the data has no class that the task does not already have")
    if len(base_labels) + len(new_keys) < 2:
        raise InputError(f"a new task needs at least two classes, and the data has only {row_labels[0]!r}")
    for key in new_keys:
        if row_counts[key] < _MIN_ROWS_PER_CLASS:
            raise InputError(
                f"the class {first_spellings[key]!r} has {row_counts[key]} examples, "
                f"and needs at least {_MIN_ROWS_PER_CLASS}"
            )
    return [*base_labels, *(first_spellings[key] for key in new_keys)]


def _sample_held_out_mask(targets: Tensor, rng: np.random.Generator) -> Tensor:
    is_held_out = torch.zeros(len(targets), dtype=torch.bool)
    for target in targets.unique():
        row_indices = (targets == target).nonzero()[:, 0].numpy()
        held_out_count = min(_MAX_HELD_OUT_PER_CLASS, round(len(row_indices) / 5))
        is_held_out[rng.choice(row_indices, held_out_count, replace=False)] = True
    return is_held_out
