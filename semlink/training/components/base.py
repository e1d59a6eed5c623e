"""The base class that fine-tunes a component. The transmitter is frozen, so the data is encoded only once."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semlink.components.adapter import AdapterWeights
from semlink.components.analog_delivery import simulate_awgn_delivery
from semlink.components.component import Component, create_adapter, get_component_rates, get_extensible_task
from semlink.components.file_format import pack_component
from semlink.components.lesson import Lesson, Network
from semlink.components.metadata import ComponentMetadata
from semlink.components.seeding import fork_seeded_rng
from semlink.data.dataset import TaskDataset
from semlink.layers.backbones import Backbones
from semlink.models.unified import UnifiedModel
from semlink.radio.channel import Channel
from semlink.radio.settings import TRAINING_SNR_RANGE_DB
from semlink.radio.signal import normalize_power
from semlink.tasks.registry import get_extensible_class
from semlink.utils.validation import validate_model

_MIN_SNR_CANDIDATES_DB = (-2.0, 2.0, 6.0, 12.0, 18.0, 24.0)
_FALLBACK_MIN_SNR_DB = 40.0
_MIN_METRIC_RATIO = 0.9
_RAYLEIGH_PROBABILITY = 0.1


@dataclass(frozen=True, kw_only=True)
class FineTunerConfig:
    """The first five fields are those of `ComponentMetadata`. The last `adapted_stage_count` stages are adapted."""

    name: str
    reads: str
    provides: str
    kind: str
    labels: list[str]
    adapted_stage_count: int = 1
    rank: int = Lesson.rank
    learning_rate: float = Lesson.learning_rate
    seed: int = 0


class TaskFineTuner(Lesson):
    """Fine-tunes a component for a task of `model`. The constructor validates `config`; call `prepare_data` next."""

    example_counts: dict[str, int]

    def __init__(self, model: UnifiedModel, config: FineTunerConfig) -> None:
        self.model = model
        self.task = get_extensible_task(model, config.reads)
        self.rank = config.rank
        self.learning_rate = config.learning_rate
        stages = self.task.build_stages(model.core)
        metadata_fields = {
            "name": config.name,
            "base": model.get_task_digest(config.reads),
            "reads": config.reads,
            "provides": config.provides,
            "kind": config.kind,
            "rate": self.task.rates.default if config.provides == config.reads else self.task.rates.highest,
            "split": len(stages) - config.adapted_stage_count,
            "rank": config.rank,
            "labels": config.labels,
        }
        self.metadata = validate_model(ComponentMetadata, metadata_fields)
        self.head_spec = get_extensible_class(config.kind).head_spec
        self.rates = get_component_rates(model, self.metadata)
        output_size = create_adapter(model, self.metadata).head.out_features  # Also rejects inconsistent metadata.
        keeps_head = self.metadata.extends_base_head(self.task.labels)
        super().__init__(stages, self.task.head, output_size, keeps_head=keeps_head, seed=config.seed)
        self._awgn_channel = Channel()
        self._rayleigh_channel = Channel(channel="rayleigh")

    @abstractmethod
    def prepare_data(self, dataset: TaskDataset, backbones: Backbones) -> None:
        """Encode `dataset` to symbols, split off the held-out rows, and set `example_counts`."""

    def task_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.head_spec.compute_loss(outputs, targets)

    def build_component(
        self, steps: int, noise_weight: float, split: int | None = None, rank: int | None = None
    ) -> Component:
        """Train a component that adapts the stages from `split` on. `split` and `rank` override the config."""
        self.rank = rank or self.rank
        split = self.metadata.split if split is None else split
        metadata = self.metadata.model_copy(update={"rank": self.rank, "split": split})
        metadata.check_split(len(self.stages))
        with fork_seeded_rng(self.seed):
            weights = self._train_adapter(split, steps, noise_weight)
            metadata.min_snr_db = self._measure_min_snr_db(split, weights)
            metadata.calibration = self.fit_calibration(self.extension(split, weights))
        return Component(pack_component(metadata, weights), self.model)

    def fit_calibration(self, network: Network) -> list[float] | None:
        """Return the weights that calibrate the scores of `network`, or None if they are not class probabilities."""
        return None

    def _measure_min_snr_db(self, split: int, weights: AdapterWeights) -> float:
        """Return the lowest candidate SNR at which two analog deliveries keep `_MIN_METRIC_RATIO` of the metric."""
        min_metric = _MIN_METRIC_RATIO * self.compute_main_metric(split, weights)
        for snr_db in _MIN_SNR_CANDIDATES_DB:
            deliveries = (simulate_awgn_delivery(weights, snr_db, seed) for seed in range(2))
            if all(self.compute_main_metric(split, noisy_weights) >= min_metric for noisy_weights in deliveries):
                return snr_db
        return _FALLBACK_MIN_SNR_DB

    def _simulate_training_channel(self, symbols: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the decoder input for highest-rate `symbols`, at a random rate, channel and SNR."""
        signal = normalize_power(symbols[:, : int(self.rates.sample_training_rate(rng))])
        channel = self._rayleigh_channel if rng.random() < _RAYLEIGH_PROBABILITY else self._awgn_channel
        snr_db = torch.empty(len(signal)).uniform_(*TRAINING_SNR_RANGE_DB)
        return self.task.build_decoder_input(channel(signal, snr_db))

    def _simulate_default_channel(self, symbols: Tensor, trial_count: int) -> Iterator[Tensor]:
        """Yield the decoder input at the default rate and channel, for `trial_count` fixed noise realizations."""
        signal = normalize_power(symbols[:, : int(self.rates.default)])
        for seed in range(trial_count):
            yield self.task.build_decoder_input(self._awgn_channel(signal, seed=seed))
