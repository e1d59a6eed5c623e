"""The model, task and data set that schemes are evaluated with."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from semlink.data.dataset import TaskDataset
from semlink.inference.gallery_embedding import embed_symbols
from semlink.inference.receiver import Receiver
from semlink.layers.backbones import Backbones
from semlink.models.unified import UnifiedModel
from semlink.radio.signal import Received
from semlink.tasks.base import Example, Result, Sample, Shape, Task, collate, count_values, group_by_shape
from semlink.tasks.decoder import tune_decoder
from semlink.tasks.gallery import Gallery

_MAX_BATCH_VALUE_COUNT = 2**21


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive samples of a data set. Chunks hash by identity, so that they can key caches."""

    samples: list[Sample]


class IndexedBatch(NamedTuple):
    """Preprocessed samples of one shape, with their indices in the list that they came from."""

    indices: list[int]
    inputs: Example


class EvaluationContext:
    """One task of one receiver, on one data set. The gallery, if the task needs one, holds all of `dataset`."""

    def __init__(self, receiver: Receiver, task_name: str, dataset: TaskDataset, backbones: Backbones) -> None:
        self.model = receiver.model
        self.task_name = task_name
        self.dataset = dataset
        self.backbones = backbones
        self.decoder = receiver.get_decoder(task_name)
        self.task = self.decoder.base_task
        self.result_class = self.decoder.result_class
        self.metric = self.result_class.metric
        self._batches_by_chunk = WeakKeyDictionary[Chunk, list[IndexedBatch]]()

    @cached_property
    def gallery(self) -> Gallery | None:
        if not self.task.searches_gallery:
            return None
        ids: list[str] = []
        embeddings = []
        for samples, symbols in encode_dataset(self.model, self.task.name, self.dataset, self.backbones):
            ids += [sample.id for sample in samples]
            embeddings.append(embed_symbols(self.task, self.model.core, symbols))
        return Gallery(ids, np.concatenate(embeddings))

    def iterate_chunks(self) -> Iterator[Chunk]:
        return map(Chunk, self.dataset.iter_chunks())

    def get_batches(self, chunk: Chunk) -> list[IndexedBatch]:
        """Return the preprocessed chunk. It is cached for the chunk's lifetime, so all schemes and rates share it."""
        if chunk not in self._batches_by_chunk:
            self._batches_by_chunk[chunk] = preprocess_samples(self.task, chunk.samples, self.backbones)
        return self._batches_by_chunk[chunk]

    def count_symbols(self, chunk: Chunk, rate: float) -> list[int]:
        """Return the semantic link's symbol count for each sample, without pilots. It is every scheme's budget."""
        if self.task.rates.unit == "message":
            return [int(rate)] * len(chunk.samples)
        batches = self.get_batches(chunk)
        symbol_counts = (
            [sum(self.task.count_symbols(rate, self.task.get_shape(batch.inputs)))] * len(batch.indices)
            for batch in batches
        )
        return restore_order(batches, symbol_counts)

    def encode(self, inputs: Example, rate: float, tuned_snr_db: int | None = None) -> Tensor:
        return self.task.with_tuned_snr(tuned_snr_db).encode(self.model.core, inputs, rate)[0]

    def decode(self, received: Received, rate: float, shape: Shape, tuned_snr_db: int | None = None) -> list[Result]:
        outputs = tune_decoder(self.decoder, tuned_snr_db).decode(self.model.core, received, rate, shape)
        return [self.decoder.postprocess(output, self.gallery) for output in outputs]

    def predict_noiseless(self, batches: Sequence[IndexedBatch]) -> list[Result]:
        """Return each sample's result from the encoder and decoder at the highest rate, with no channel."""
        rate = self.decoder.rates.highest

        def predict_batch(batch: IndexedBatch) -> list[Result]:
            received = Received.from_noiseless(self.encode(batch.inputs, rate))
            return self.decode(received, rate, self.task.get_shape(batch.inputs))

        return restore_order(batches, map(predict_batch, batches))


def preprocess_samples(task: Task, samples: list[Sample], backbones: Backbones) -> list[IndexedBatch]:
    """Preprocess samples, and collate them into batches of one shape and bounded size."""
    examples = task.preprocess(samples, backbones)
    batches = []
    for group in group_by_shape(examples):
        batch_size = max(1, _MAX_BATCH_VALUE_COUNT // count_values(examples[group[0]]))
        for indices in batched(group, batch_size, strict=False):
            batches.append(IndexedBatch(list(indices), collate([examples[index] for index in indices])))
    return batches


def restore_order[Output](batches: Sequence[IndexedBatch], batch_outputs: Iterable[Iterable[Output]]) -> list[Output]:
    """Flatten each batch's outputs into the order of the samples."""
    outputs: dict[int, Output] = {}
    for batch, batch_output in zip(batches, batch_outputs, strict=True):
        outputs.update(zip(batch.indices, batch_output, strict=True))
    return [outputs[index] for index in range(len(outputs))]


@torch.no_grad()
def encode_dataset(
    model: UnifiedModel, task_name: str, dataset: TaskDataset, backbones: Backbones
) -> Iterator[tuple[list[Sample], Tensor]]:
    """Yield batches of samples, with their symbols at the task's highest rate."""
    task = model.get_task(task_name)
    with tqdm(total=len(dataset), desc=task_name, unit="row", leave=False, disable=None) as progress_bar:
        for samples in dataset.iter_chunks():
            for batch in preprocess_samples(task, samples, backbones):
                symbols = task.encode(model.core, batch.inputs, task.rates.highest)[0]
                yield [samples[index] for index in batch.indices], symbols
                progress_bar.update(len(batch.indices))
