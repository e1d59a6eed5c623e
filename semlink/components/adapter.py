"""The SMC paper's component as a low-rank adapter, for any sequence of stages followed by a linear head."""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from semlink.layers.transformer import create_zero_linear
from semlink.radio.signal import db_to_linear

type AdapterWeights = dict[str, Tensor]
type WeightShapes = dict[str, torch.Size]

DISTANCE_WEIGHT = 0.01


class LowRankAdapter(nn.Module):
    """head(concat(Φ_S(g), Φ_Snew(g))) with g = Φ_G(x), where Φ_G is the stages before `split` and Φ_S the rest.

    The base stages stay frozen, including their normalization statistics. Only the `AdapterWeights` are trained and
    transmitted: for each matrix of Φ_S, the two factors of the low-rank delta that gives Φ_Snew's matrix, and the
    delta of the head. Stages may pass any type to each other, but the last returns a tensor [..., features].
    """

    def __init__(
        self, stages: Sequence[nn.Module], head: nn.Linear, split: int, output_size: int, *, keeps_head: bool = True
    ) -> None:
        super().__init__()
        self.general_stages = nn.Sequential(*stages[:split])
        self.specific_stages = nn.Sequential(*stages[split:])
        self.adapted_stages = copy.deepcopy(self.specific_stages)
        self.initial_head = create_initial_head(head, 2 * head.in_features, output_size, keeps_head=keeps_head)
        self.head = copy.deepcopy(self.initial_head)
        self.eval().requires_grad_(False)

    def get_weight_shapes(self, rank: int) -> WeightShapes:
        shapes = {"head.weight": self.head.weight.shape, "head.bias": self.head.bias.shape}
        for name, matrix in self._get_base_matrices().items():
            shapes[f"{name}.left"] = torch.Size([len(matrix), rank])
            shapes[f"{name}.right"] = torch.Size([rank, matrix[0].numel()])
        return shapes

    def create_initial_weights(self, rank: int) -> AdapterWeights:
        """Return weights whose deltas are zero. Each right factor is sampled from the global RNG."""
        return {
            name: torch.randn(shape) / shape[1] ** 0.5 if name.endswith(".right") else torch.zeros(shape)
            for name, shape in self.get_weight_shapes(rank).items()
        }

    def merge_deltas(self, weights: AdapterWeights) -> None:
        """Merge `weights` into Φ_Snew and the head, for `forward`."""
        self.adapted_stages.load_state_dict(self._compute_adapted_matrices(weights), strict=False)
        self.head.load_state_dict(self._compute_adapted_head(weights))

    def forward(self, inputs: Tensor) -> Tensor:
        general_features = self.general_stages(inputs)
        features = torch.cat([self.specific_stages(general_features), self.adapted_stages(general_features)], -1)
        logits: Tensor = self.head(features)
        return logits

    def forward_with_weights(
        self, weights: AdapterWeights, general_features: Tensor, base_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and Φ_Snew(g) from g and Φ_S(g). Both are differentiable in `weights`."""
        matrices = self._compute_adapted_matrices(weights)
        adapted_features = functional_call(self.adapted_stages, matrices, (general_features,))
        features = torch.cat([base_features, adapted_features], -1)
        return F.linear(features, **self._compute_adapted_head(weights)), adapted_features

    def _get_base_matrices(self) -> dict[str, Tensor]:
        parameters = self.specific_stages.named_parameters()
        return {name: matrix for name, matrix in parameters if name.endswith("weight") and matrix.ndim > 1}

    def _compute_adapted_matrices(self, weights: AdapterWeights) -> dict[str, Tensor]:
        return {
            name: matrix + (weights[f"{name}.left"] @ weights[f"{name}.right"]).view(matrix.shape)
            for name, matrix in self._get_base_matrices().items()
        }

    def _compute_adapted_head(self, weights: AdapterWeights) -> dict[str, Tensor]:
        return {
            "weight": self.initial_head.weight + weights["head.weight"],
            "bias": self.initial_head.bias + weights["head.bias"],
        }


@torch.no_grad()
def create_initial_head(base_head: nn.Linear, input_size: int, output_size: int, *, keeps_head: bool) -> nn.Linear:
    """Return a zero-initialized head. With `keeps_head`, its leading rows and columns are a copy of `base_head`."""
    with torch.random.fork_rng(devices=[]):
        head = create_zero_linear(input_size, output_size)
    if keeps_head:
        head.weight[: base_head.out_features, : base_head.in_features] = base_head.weight
        head.bias[: base_head.out_features] = base_head.bias
    return head


def compute_component_loss(
    adapter: LowRankAdapter,
    weights: AdapterWeights,
    inputs: Tensor,
    task_loss: Callable[[Tensor], Tensor],
    *,
    distance_weight: float = DISTANCE_WEIGHT,
    noise_weight: float = 0.2,
    noise_snr_db: float = -2.0,
) -> Tensor:
    """Return L + λ · mean cos(Φ_S, Φ_Snew) + β · (σ²/2) tr ∇²L, with λ = `distance_weight` and β = `noise_weight`.

    The last term is estimated as ½[L(w + n) + L(w − n)] − L(w), with σ² = mean(w²) / SNR over all of `weights`.
    """
    general_features = adapter.general_stages(inputs)
    base_features = adapter.specific_stages(general_features)
    logits, adapted_features = adapter.forward_with_weights(weights, general_features, base_features)
    noiseless_loss = task_loss(logits)
    loss = noiseless_loss + distance_weight * F.cosine_similarity(base_features, adapted_features, -1).mean()
    if not noise_weight:
        return loss

    weight_power = torch.cat([weight.flatten() for weight in weights.values()]).square().mean()
    noise_std = (weight_power.clamp_min(1e-12) / db_to_linear(noise_snr_db)).sqrt()
    noise = {name: noise_std * torch.randn_like(weight) for name, weight in weights.items()}
    antithetic_weights = [{name: weight + sign * noise[name] for name, weight in weights.items()} for sign in (1, -1)]
    plus_loss, minus_loss = (
        task_loss(adapter.forward_with_weights(noisy_weights, general_features, base_features)[0])
        for noisy_weights in antithetic_weights
    )
    return loss + noise_weight * ((plus_loss + minus_loss) / 2 - noiseless_loss)
