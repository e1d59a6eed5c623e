"""Algorithm 1 of the U-DeepSC paper: two tasks per step, with the domain-adaptation loss."""

import json
import math
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from semlink.components.seeding import fork_seeded_rng
from semlink.errors import ConflictError, InputError, SemlinkError
from semlink.layers.backbones import Backbones
from semlink.layers.shared import Encoded
from semlink.models.checkpoint import load_model, save_model
from semlink.models.unified import ModelMetadata, UnifiedModel
from semlink.radio.channel import Channel
from semlink.radio.effective_snr import estimate_nominal_snr_db
from semlink.training.checkpoint import RunDirectory, TrainerState, TrainingCheckpoint
from semlink.training.data_loader import TaskDataLoader
from semlink.training.distributed import DistributedContext
from semlink.training.losses import compute_adaptation_loss
from semlink.training.optimizers import StageOptimizer
from semlink.training.recipe import Recipe, Stage
from semlink.training.sampler import BatchSampler, sample_index

# The fraction of batches whose SNRs are independent of the SNR that an SNR-adaptive code is tuned for.
_SNR_MISMATCH_PROBABILITY = 0.08


class Trainer:
    """One training run in `output_directory`, which it resumes if that has a checkpoint.

    Every step is seeded from (seed, stage, step), so a resumed run equals an uninterrupted one. The caller's global
    RNG state is restored. Runs with the same initial tasks and data may share `samplers`, which is filled on demand.
    """

    def __init__(
        self,
        recipe: Recipe,
        output_directory: Path,
        data_directory: Path | None,
        backbones: Backbones,
        init_path: Path | None = None,
        samplers: dict[str, BatchSampler] | None = None,
    ) -> None:
        self._recipe = recipe
        self._directory = RunDirectory(output_directory)
        self._distributed = DistributedContext()
        self._stage_index = 0
        self._completed_step_count = 0
        self._losses_since_report: defaultdict[str, list[float]] = defaultdict(list)
        self._pending_log_line = ""
        self._restored_optimizer_state: dict[str, Tensor] = {}

        initial_model = load_model(init_path).requires_grad_() if init_path else None
        self._init_digest = initial_model.digest if initial_model else ""
        checkpoint = self._directory.load_checkpoint(recipe, init_path, self._init_digest)
        if checkpoint:
            self.model = checkpoint.model
            self._restore_progress(checkpoint)
        elif initial_model:
            self.model = initial_model
        else:
            with fork_seeded_rng(recipe.seed):
                self.model = UnifiedModel(ModelMetadata(architecture=recipe.architecture, tasks={}))
        self._check_consistency()
        self._data_loader = TaskDataLoader(self.model, recipe, data_directory, backbones, samplers)

    def train(self) -> Path:
        """Run the remaining steps of every stage, and return the path of the model file."""
        is_main_process = self._distributed.is_main_process
        if is_main_process and self._pending_log_line:
            self._directory.publish_report(self.model, self._pending_log_line)
        with fork_seeded_rng(self._recipe.seed):
            for stage_index, stage in enumerate(self._recipe.stages):
                if stage_index > self._stage_index:
                    self._stage_index = stage_index
                    self._completed_step_count = 0
                    self._restored_optimizer_state = {}
                if stage_index == self._stage_index and self._completed_step_count < stage.steps:
                    self._train_stage(stage)
                    self._get_frozen_task_modules(stage).requires_grad_(True)
            if is_main_process:
                self._finalize_model()
        return self._directory.model_path

    def _train_stage(self, stage: Stage) -> None:
        optimizer = self._prepare_stage(stage)
        is_main_process = self._distributed.is_main_process
        first_step = self._completed_step_count
        steps = range(first_step, stage.steps)
        saved_at_s = -math.inf
        for step in tqdm(steps, stage.name, stage.steps, initial=first_step, unit="step", disable=not is_main_process):
            loss = self._compute_step_loss(stage, step)
            if loss.requires_grad:  # A batch may run frozen modules only.
                loss.backward()
            self._distributed.average_gradients(self.model)
            optimizer.update_parameters()
            self._completed_step_count = step + 1
            if not is_main_process:
                continue

            is_report_due = (step + 1) % self._recipe.validate_every == 0 or step + 1 == stage.steps
            log_line = self._create_report(stage) if is_report_due else ""
            if is_report_due or time.monotonic() - saved_at_s > self._recipe.save_every_s:
                self._save_checkpoint(optimizer, log_line)
                saved_at_s = time.monotonic()
            if is_report_due:
                self._directory.publish_report(self.model, log_line)
                self.model.to(self._distributed.device)

    def _prepare_stage(self, stage: Stage) -> StageOptimizer:
        """Load the stage's tasks, freeze its `frozen` networks, and return its optimizer."""
        for task_name in stage.tasks:
            self._data_loader.load_sampler(task_name)
        for network_name, network in self.model.core.named_children():
            is_trained = network_name not in stage.frozen
            network.requires_grad_(is_trained)
            if is_trained:  # A change to the shared layers invalidates every task's curves.
                self.model.curves = {}
        self._get_frozen_task_modules(stage).requires_grad_(False)
        self._distributed.broadcast_parameters(self.model.to(self._distributed.device))
        optimizer = StageOptimizer(self.model, self._recipe, stage, first_step=self._completed_step_count)
        optimizer.restore_state(self._restored_optimizer_state)
        return optimizer

    def _get_frozen_task_modules(self, stage: Stage) -> nn.ModuleList:
        try:
            return nn.ModuleList(self.model.tasks.get_submodule(name) for name in stage.frozen if "." in name)
        except AttributeError as error:
            raise InputError(f"the stage {stage.name!r} freezes a module that the model lacks: {error}") from error

    def _compute_step_loss(self, stage: Stage, step: int) -> Tensor:
        """Sample two tasks, and return their weighted losses plus the adaptation loss."""
        self.model.train()
        rng = np.random.default_rng([self._recipe.seed, self._stage_index, step])
        torch.manual_seed(rng.integers(2**32) + self._distributed.rank)
        task_names = stage.sample_tasks(rng)
        if not self._distributed.is_main_process:  # All ranks train the same tasks, on different batches.
            rng = rng.spawn(self._distributed.world_size)[self._distributed.rank]

        losses, features = zip(*(self.compute_task_loss(name, rng) for name in task_names), strict=True)
        loss_weights = losses[0].new_tensor([self._recipe.tasks[name].loss_weight for name in task_names])
        total_loss = torch.stack(losses) @ loss_weights
        for name, loss in zip(task_names, losses, strict=True):
            self._losses_since_report[name].append(loss.item())
        if len(task_names) == 2:
            adaptation_loss = compute_adaptation_loss(*features)
            total_loss = total_loss + self._recipe.adaptation_weight * adaptation_loss
            self._losses_since_report["adaptation"].append(adaptation_loss.item())
        if not total_loss.isfinite():
            raise SemlinkError(
                f"the loss of {' or '.join(task_names)} is not finite at step {step}: lower learning_rate"
            )
        return total_loss

    def compute_task_loss(self, task_name: str, rng: np.random.Generator) -> tuple[Tensor, Encoded]:
        """Send one batch over a sampled channel. Return the task's loss, and the encoder's features."""
        stage = self._recipe.stages[self._stage_index]
        task = self.model.get_task(task_name)
        batch, rate = self._data_loader.load_sampler(task_name).sample_batch(rng, stage.usual_rate_share)
        batch = {key: tensor.to(self._distributed.device) for key, tensor in batch.items()}
        batch_size = len(next(iter(batch.values())))

        channels = stage.channels or self._recipe.channels
        channel = channels[sample_index([channel.share for channel in channels], rng)]
        snr_db = rng.uniform(*channel.snr_db, batch_size)
        if task.tuned_snr_db is not None:
            task = task.with_tuned_snr(snr_db[0] + estimate_nominal_snr_db(channel.settings) - channel.settings.snr_db)
            if rng.random() > _SNR_MISMATCH_PROBABILITY:
                snr_db = rng.normal(snr_db[0], 1, batch_size)

        symbols, encoded = task.encode(self.model.core, batch, rate)
        assert encoded is not None
        received = Channel(channel.settings)(symbols, torch.from_numpy(snr_db).float(), seed=int(rng.integers(2**32)))
        return task.create_training().compute_loss(self.model.core, batch, encoded, received, rate), encoded

    def validate(self, task_names: list[str]) -> dict[str, float]:
        """Return the main metric of each task on each of its validation sets. This moves the model to the CPU."""
        self.model.cpu().eval()
        metrics = {}
        for task_name in task_names:
            for index, validator in enumerate(self._data_loader.create_validators(task_name)):
                suffix = f" on set {index + 1}" if index else ""
                for label, value in validator.measure_default_rate(self._recipe.validation_snr_db).items():
                    metrics[f"{task_name} {label}{suffix}"] = value
        return metrics

    def _create_report(self, stage: Stage) -> str:
        """Return a log line with the mean losses since the last report, and the validation metrics."""
        mean_losses = {name: float(np.mean(losses)) for name, losses in self._losses_since_report.items()}
        self._losses_since_report.clear()
        metrics = self.validate(list(stage.tasks))
        report = {"stage": stage.name, "step": self._completed_step_count, "loss": mean_losses, "validation": metrics}
        return json.dumps(report)

    def _finalize_model(self) -> None:
        """Fit each task's class statistics and calibration, measure its curves, and save the model."""
        self.model.cpu().eval()
        snrs_db = sorted(self._recipe.curve_snr_db)
        for task_name in sorted(self._recipe.tasks.keys() & self.model.tasks.keys()):
            examples = self._data_loader.load_sampler(task_name).list_examples()
            validators = self._data_loader.create_validators(task_name)
            with torch.no_grad():
                self.model.get_task(task_name).create_training().fit_class_statistics(self.model.core, examples)
            if validators:
                validators[0].calibrate_scores()
            self.model.curves[task_name] = [validator.measure_curves(snrs_db) for validator in validators if snrs_db]
        save_model(self.model, self._directory.model_path)

    def _save_checkpoint(self, optimizer: StageOptimizer, log_line: str) -> None:
        state = TrainerState(
            model=self.model.get_metadata(),
            recipe=self._recipe.compute_fingerprint(self._stage_index),
            init=self._init_digest,
            stage=self._stage_index,
            step=self._completed_step_count,
            losses=self._losses_since_report,
            log_line=log_line,
        )
        checkpoint = TrainingCheckpoint(model=self.model, optimizer_state=optimizer.export_state(), state=state)
        self._directory.save_checkpoint(checkpoint)

    def _restore_progress(self, checkpoint: TrainingCheckpoint) -> None:
        state = checkpoint.state
        self._stage_index = state.stage
        self._completed_step_count = state.step
        self._losses_since_report.update(state.losses)
        self._pending_log_line = state.log_line
        self._restored_optimizer_state = checkpoint.optimizer_state
        tqdm.write(f"resuming {self._directory.path} at step {state.step} of stage {state.stage + 1}")

    def _check_consistency(self) -> None:
        if not self._distributed.are_equal_across_ranks(self._stage_index, self._completed_step_count):
            raise ConflictError(
                f"the processes would resume at different steps: every machine must share {self._directory.path}"
            )
        if self.model.architecture != self._recipe.architecture:
            raise ConflictError(
                f"the recipe has the architecture {self._recipe.architecture}, "
                f"but the model to continue has {self.model.architecture}"
            )
