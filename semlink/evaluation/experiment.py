"""An experiment: named schemes swept over a data set, with its checkpoint and report files."""

import platform
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import cast

import numpy as np

from semlink import __version__
from semlink.client.http import Client
from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.errors import InputError
from semlink.evaluation.aggregation import StatisticsAccumulator
from semlink.evaluation.checkpoint import SweepCheckpoint, hash_samples
from semlink.evaluation.context import Chunk, EvaluationContext
from semlink.evaluation.fallback import MAX_FALLBACK_SAMPLE_COUNT, FallbackPredictor
from semlink.evaluation.labels import open_dataset
from semlink.evaluation.report import write_report
from semlink.evaluation.sample_outputs import write_sample_outputs
from semlink.evaluation.schemes.base import Scheme
from semlink.evaluation.schemes.custom import CustomScheme
from semlink.evaluation.schemes.decide_then_send import DecideThenSendScheme
from semlink.evaluation.schemes.digital import DigitalConfig, PaperDigitalScheme, SeparateCodingScheme
from semlink.evaluation.schemes.remote import RemoteScheme, create_temporary_gallery
from semlink.evaluation.schemes.semantic import NoiselessScheme, SemanticScheme, SingleTaskScheme
from semlink.evaluation.sweep import PREVIEW_ROW_COUNT, Sweep, SweepPoint
from semlink.inference.receiver import Receiver
from semlink.inference.task_info import find_task_info, get_task_rates
from semlink.layers.backbones import Backbones
from semlink.models.loading import load_compiled_model
from semlink.radio.settings import ChannelSettings
from semlink.schemas.evaluation import EvalRow, Provenance
from semlink.settings import Settings
from semlink.tasks.base import Task
from semlink.tasks.registry import get_task_class
from semlink.utils.math import ceil_div

_REPORTED_LIBRARIES = ("torch", "sionna-no-rt", "av", "pillow", "sacrebleu", "transformers")
_MAX_CHUNK_ROW_COUNT = 256
_MAX_CHUNK_PIXEL_COUNT = 2**21
# By default, the rows of a small data set are sent repeatedly to reach this message count.
_TARGET_MESSAGE_COUNT = 100
_MAX_DEFAULT_DRAW_COUNT = 5


@dataclass(frozen=True)
class Experiment:
    """A rate of None is the task's default. `limit` selects a stratified sample, but a gallery holds every row."""

    task_name: str
    dataset_spec: DatasetSpec
    channels: list[ChannelSettings]
    _: KW_ONLY
    scheme_names: list[str] = field(default_factory=lambda: ["semantic"])
    rates: list[float | None] = field(default_factory=lambda: [None])
    limit: int | None = None
    seed: int = 0
    draw_count: int | None = None
    digital_config: DigitalConfig = field(default_factory=DigitalConfig)
    single_task_path: Path | None = None

    def run(
        self,
        receiver: Receiver,
        backbones: Backbones,
        settings: Settings,
        *,
        output_directory: Path | None = None,
        client: Client | None = None,
        receiver_name: str | None = None,
    ) -> list[EvalRow]:
        """Evaluate `receiver`'s model. `settings` configures the engine of the scheme `single-task`.

        With a `client`, the scheme `semantic` runs on that client's link, and is decoded by `receiver_name`.
        """
        task_info = find_task_info(self.task_name, client.tasks(receiver_name) if client else receiver.describe_tasks())
        result_class = get_task_class(task_info["kind"])
        supported_rates = get_task_rates(task_info)
        rates = list(dict.fromkeys(supported_rates.resolve_rate(rate) for rate in self.rates))
        full_dataset = open_dataset(self.dataset_spec, self.task_name, task_info)
        dataset = full_dataset.sample_rows(self.limit)
        provenance = self._build_provenance(receiver, result_class, dataset)
        with ExitStack() as stack:
            remote_client = client if "semantic" in self.scheme_names else None
            local_names = [name for name in self.scheme_names if not (remote_client and name == "semantic")]
            schemes: dict[str, Scheme] = {}
            if local_names:
                context = EvaluationContext(receiver, self.task_name, full_dataset, backbones)
                schemes = {name: self._build_scheme(name, context, settings) for name in local_names}
            if remote_client:
                gallery_name = None
                if result_class.searches_gallery:
                    gallery_name = stack.enter_context(create_temporary_gallery(remote_client, full_dataset))
                remote_scheme = RemoteScheme(remote_client, self.task_name, receiver_name, gallery_name)
                schemes = {"semantic": remote_scheme, **schemes}
            sweep = Sweep(
                metric=result_class.metric,
                fallback_predictor=FallbackPredictor(result_class, full_dataset),
                schemes=schemes,
                rates=rates,
                channels=self.channels,
                row_count=len(dataset),
                seed=self.seed,
                draw_count=self.draw_count or _get_default_draw_count(len(dataset)),
            )
            if output_directory:
                dataset_hash = _hash_dataset(full_dataset, result_class) if len(dataset) > PREVIEW_ROW_COUNT else ""
                component_digests = [component.digest for component in receiver.components.values()]
                scheme_metadata = [scheme.get_metadata() for scheme in schemes.values() if scheme.is_resumable]
                identity = (self, provenance, component_digests, scheme_metadata, len(full_dataset), dataset_hash)
                sweep.checkpoint = SweepCheckpoint(output_directory, repr(identity))
            chunks = map(Chunk, dataset.iter_chunks(_MAX_CHUNK_ROW_COUNT, _MAX_CHUNK_PIXEL_COUNT))
            accumulators = sweep.run(chunks, progress_label=self.task_name)
        rows = [self._build_row(sweep, point, accumulator, provenance) for point, accumulator in accumulators.items()]
        if output_directory:
            write_report(output_directory, rows)
            preview_samples = list(dataset.slice_rows(slice(PREVIEW_ROW_COUNT)))
            write_sample_outputs(output_directory, self.task_name, result_class, sweep, preview_samples)
        if sweep.checkpoint:
            sweep.checkpoint.delete_files()
        return rows

    def _build_provenance(self, receiver: Receiver, result_class: type[Task], dataset: TaskDataset) -> Provenance:
        versions = {"semlink": __version__, "python": platform.python_version()}
        for name in _REPORTED_LIBRARIES:
            for distribution in distributions(name=name):
                versions[name] = distribution.version
        return {
            "data": {
                **self.dataset_spec.model_dump(exclude_defaults=True),
                "split": self.dataset_spec.split or dataset.split,
                "limit": self.limit,
            },
            "model": receiver.model.digest,
            "components": [component.metadata.name for component in receiver.components.values()],
            "backbones": [pin.repo for pin in result_class.backbones],
            "versions": versions,
        }

    def _build_row(
        self, sweep: Sweep, point: SweepPoint, accumulator: StatisticsAccumulator, provenance: Provenance
    ) -> EvalRow:
        channel_fields = self.channels[point.channel_index].dump_effective()
        row = {
            "task": self.task_name,
            "scheme": point.scheme_name,
            "channel": channel_fields["channel"],
            "snr_db": channel_fields.get("snr_db"),
            "rate": point.rate,
            **accumulator.compute_point_metrics(np.random.default_rng(self.seed)),
            "link": channel_fields,
            "seed": self.seed,
            "draws": sweep.draw_count,
            **provenance,
        }
        return cast(EvalRow, row | sweep.schemes[point.scheme_name].get_metadata())

    def _build_scheme(self, name: str, context: EvaluationContext, settings: Settings) -> Scheme:
        builders: dict[str, Callable[[], Scheme]] = {
            "semantic": lambda: SemanticScheme(context),
            "noiseless": lambda: NoiselessScheme(context),
            "single-task": lambda: SingleTaskScheme(self._load_single_task_context(context, settings)),
            "digital": lambda: SeparateCodingScheme(context, self.digital_config),
            "capacity": lambda: SeparateCodingScheme(context, self.digital_config, use_ideal_code=True),
            "paper-digital": lambda: PaperDigitalScheme(context, self.digital_config),
            "decide-then-send": lambda: DecideThenSendScheme(context),
        }
        if ":" in name:
            return CustomScheme(name, context)
        if name not in builders:
            raise InputError(f"unknown scheme {name!r}: use {', '.join(builders)}, or a custom one as module:Class")
        return builders[name]()

    def _load_single_task_context(self, context: EvaluationContext, settings: Settings) -> EvaluationContext:
        path = self.single_task_path or Path("runs", f"shipped-{self.task_name}", "model.safetensors")
        if not path.exists():
            raise InputError(
                f"the single-task model {path} does not exist: train it with "
                f"`semlink train shipped --only {self.task_name}`, or give the path of another",
                parameter="single_task",
            )
        receiver = Receiver(load_compiled_model(settings, path))
        return EvaluationContext(receiver, self.task_name, context.dataset, context.backbones)


def _get_default_draw_count(row_count: int) -> int:
    return min(_MAX_DEFAULT_DRAW_COUNT, ceil_div(_TARGET_MESSAGE_COUNT, row_count))


def _hash_dataset(dataset: TaskDataset, result_class: type[Task]) -> str:
    """Hash the rows that affect every chunk, through the gallery, the fallback predictor or a baseline's codec."""
    return hash_samples(dataset.sample_rows(None if result_class.searches_gallery else MAX_FALLBACK_SAMPLE_COUNT))
