"""The optimizers and learning-rate schedules of one training stage."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from semlink.models.unified import UnifiedModel
from semlink.training.recipe import Recipe, Stage


class StageOptimizer:
    """Muon for the shared and the tasks' declared matrices if the recipe selects it, and AdamW for the rest.

    The schedules start at `first_step`, which is nonzero for a resumed stage.
    """

    def __init__(self, model: UnifiedModel, recipe: Recipe, stage: Stage, first_step: int = 0) -> None:
        self._model = model
        matrix_groups, other_groups = _group_parameters(model, recipe, stage)
        self._optimizers: list[Optimizer] = [
            AdamW(other_groups, betas=(0.9, 0.98), weight_decay=recipe.weight_decay, fused=True)
        ]
        if recipe.optimiser == "muon":
            self._optimizers.append(
                Muon(matrix_groups, weight_decay=recipe.weight_decay, momentum=0.9, adjust_lr_fn="match_rms_adamw")
            )
        else:
            self._optimizers.append(AdamW(matrix_groups, weight_decay=recipe.weight_decay))
        self._schedulers = [_create_scheduler(optimizer, stage, first_step) for optimizer in self._optimizers]

    def update_parameters(self) -> None:
        """Apply and clear the gradients, and advance the schedules."""
        for optimizer, scheduler in zip(self._optimizers, self._schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    def export_state(self) -> dict[str, Tensor]:
        """Return the moments and step counts, keyed by `PARAMETER_NAME/STATE_KEY`."""
        return {
            f"{parameter_name}/{state_key}": tensor
            for parameter_name, parameter in self._model.named_parameters()
            for optimizer in self._optimizers
            for state_key, tensor in optimizer.state.get(parameter, {}).items()
        }

    def restore_state(self, state: dict[str, Tensor]) -> None:
        """Invert `export_state`."""
        optimizers_by_parameter = {
            parameter: optimizer
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for key, tensor in state.items():
            parameter_name, state_key = key.split("/")
            parameter = self._model.get_parameter(parameter_name)
            if parameter in optimizers_by_parameter:
                optimizers_by_parameter[parameter].state[parameter][state_key] = tensor.to(parameter.device, copy=True)


def _group_parameters(
    model: UnifiedModel, recipe: Recipe, stage: Stage
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the parameter groups of the matrices and of the rest. `floor` is a group's final learning-rate factor."""
    shared_matrices = [module.weight for module in model.core.modules() if isinstance(module, nn.Linear)]
    task_matrices = [
        matrix for name in stage.tasks for matrix in model.get_task(name).create_training().get_hidden_matrices()
    ]
    matrix_ids = {id(matrix) for matrix in [*shared_matrices, *task_matrices]}
    matrix_learning_rate = stage.shared_learning_rate or stage.learning_rate
    shared_floor, task_floor = stage.floors

    def list_other_parameters(module: nn.Module) -> list[Tensor]:
        return [parameter for parameter in module.parameters() if id(parameter) not in matrix_ids]

    matrix_groups = [
        {"params": shared_matrices, "lr": matrix_learning_rate, "floor": shared_floor},
        {"params": task_matrices, "lr": matrix_learning_rate, "floor": task_floor},
    ]
    other_groups = [{"params": list_other_parameters(model.core), "lr": stage.learning_rate, "floor": shared_floor}]
    for name in stage.tasks:
        learning_rate = stage.learning_rate * recipe.tasks[name].learning_rate_factor
        other_groups.append(
            {"params": list_other_parameters(model.get_task(name)), "lr": learning_rate, "floor": task_floor}
        )
    return matrix_groups, other_groups


def _create_scheduler(optimizer: Optimizer, stage: Stage, first_step: int) -> LambdaLR:
    """Return a linear warm-up, then a constant rate, then a linear decay to each group's `floor`."""

    def compute_factor(floor: float, step_offset: int) -> float:
        step = first_step + step_offset
        warmup_factor = min(1, (step + 1) / max(1, stage.warmup_steps))
        decay_factor = min(1, (stage.steps - step) / max(1, stage.decay * stage.steps))
        return min(warmup_factor, floor + (1 - floor) * decay_factor)

    return LambdaLR(optimizer, [partial(compute_factor, group["floor"]) for group in optimizer.param_groups])
