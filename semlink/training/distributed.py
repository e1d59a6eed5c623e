"""Data-parallel training under `torchrun`."""

import os

import torch
from torch import distributed, nn


class DistributedContext:
    """Data-parallel process group. `world_size` is 1 unless launched by torchrun.

    Each process samples its own batches, so the effective batch size is multiplied by `world_size`.
    """

    def __init__(self) -> None:
        has_cuda = torch.cuda.is_available()
        self.device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_cuda else "cpu")
        self.rank = 0
        self.world_size = 1
        if distributed.is_torchelastic_launched():
            if not distributed.is_initialized():
                backend = "nccl" if has_cuda else "gloo"
                distributed.init_process_group(backend, device_id=self.device if has_cuda else None)
            self.rank = distributed.get_rank()
            self.world_size = distributed.get_world_size()

    @property
    def is_main_process(self) -> bool:
        """Whether this process validates, logs and saves."""
        return self.rank == 0

    def broadcast_parameters(self, model: nn.Module) -> None:
        """Copy rank 0's state to all ranks. Closed-form initializations can differ by rounding between machines."""
        if self.world_size > 1:
            for tensor in model.state_dict().values():
                distributed.broadcast(tensor, 0)

    def are_equal_across_ranks(self, *values: int) -> bool:
        # One MAX reduction gives both max(x) and -min(x), which sum to zero only if all ranks agree.
        extrema = torch.tensor([values, [-value for value in values]], device=self.device)
        if self.world_size > 1:
            distributed.all_reduce(extrema, distributed.ReduceOp.MAX)
        return not extrema.sum(0).any()

    def average_gradients(self, model: nn.Module) -> None:
        """All-reduce the gradients. A parameter with no gradient on any rank keeps none, so optimizers skip it."""
        if self.world_size == 1:
            return
        all_parameters = list(model.parameters())
        has_gradient = [parameter.grad is not None for parameter in all_parameters]
        rank_counts = torch.tensor(has_gradient, device=self.device).int()
        distributed.all_reduce(rank_counts)
        parameters = [parameter for parameter, count in zip(all_parameters, rank_counts.tolist(), strict=True) if count]
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
        ]
        gradient_sum = torch.cat([gradient.flatten() for gradient in gradients])
        distributed.all_reduce(gradient_sum)
        mean_gradients = (gradient_sum / self.world_size).split([parameter.numel() for parameter in parameters])
        for parameter, gradient in zip(parameters, mean_gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)
