"""Tasks that pool the whole input into one short code, and decode the result from one query token."""

from abc import abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semlink.layers.backbones import CLASS_TOKEN_COUNT, FEATURE_WIDTH, TEXT_LAYERS
from semlink.layers.shared import Architecture, Core, DecoderAdapter, Encoded, Encoder, EncoderAdapter
from semlink.layers.statistics import compute_eigenbasis
from semlink.layers.transformer import rms_norm
from semlink.radio.signal import Received, normalize_power, to_symbols, to_values
from semlink.runtime.compile import compilable
from semlink.tasks.base import Example, Shape, SymbolBudget, Vocabulary
from semlink.tasks.heads import StagedTask, compute_lmmse_input

# These tasks initially almost bypass the layers that they share with `image`, which needs the capacity far more.
INITIAL_GATE = 0.1
SUMMARY_SIZE = FEATURE_WIDTH * len(TEXT_LAYERS)
_STD_OFFSET = 0.02  # Some backbone features are nearly constant.


class PooledEncoder(nn.Module):
    """Maps one modality's backbone features, through its shared encoder, to `value_count` real values."""

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, architecture: Architecture, value_count: int, *, is_image: bool, dropout: float) -> None:
        super().__init__()
        self.is_image = is_image
        self.register_buffer("feature_mean", torch.zeros(SUMMARY_SIZE))
        self.register_buffer("feature_std", torch.ones(SUMMARY_SIZE))
        width = architecture.width
        if is_image:
            self.adapter = EncoderAdapter(width, architecture.image_layers, FEATURE_WIDTH, value_count, INITIAL_GATE)
        else:
            self.adapter = EncoderAdapter(width, architecture.text_layers, SUMMARY_SIZE, value_count, 1.0)
        self.dropout = nn.Dropout(dropout)

    def fit_standardization(self, features: list[Tensor]) -> Tensor:
        """Set the mean and standard deviation from each sample's `features`, and return the standardized summaries."""
        summaries = torch.cat([self._pool_features(sample_features[None].float()) for sample_features in features])
        self.feature_mean.copy_(summaries.mean(0))
        self.feature_std.copy_(summaries.std(0) + _STD_OFFSET)
        return (summaries - self.feature_mean) / self.feature_std

    def compute_summary(self, features: Tensor) -> Tensor:
        """Return the pooled and standardized features, [batch, SUMMARY_SIZE]."""
        return (self._pool_features(features.float()) - self.feature_mean) / self.feature_std

    def forward(self, encoder: Encoder, features: Tensor, conditioning: Tensor | None = None) -> Encoded:
        tokens = F.layer_norm(features.float(), [self.adapter.embed.in_features])
        if self.training:
            tokens = tokens * self.dropout(torch.ones_like(tokens[:, :1]))
        encoded: Encoded = encoder(tokens, self.adapter, conditioning=conditioning)
        return encoded

    def _pool_features(self, features: Tensor) -> Tensor:
        if self.is_image:
            class_tokens = features[:, :CLASS_TOKEN_COUNT].flatten(1)
            return torch.cat([class_tokens, features[:, CLASS_TOKEN_COUNT:].mean(1)], 1)
        return features.mean(1)


class LinearPooledEncoder(PooledEncoder):
    """A linear map of the features' summary, to which the shared encoder adds a residual."""

    def __init__(self, architecture: Architecture, value_count: int, *, is_image: bool, dropout: float) -> None:
        super().__init__(architecture, value_count, is_image=is_image, dropout=dropout)
        self.linear = nn.Linear(SUMMARY_SIZE, value_count)

    def set_projection(self, axes: Tensor) -> None:
        """Set the linear map to the projection onto `axes`, [SUMMARY_SIZE, value_count]."""
        self.linear.weight.copy_(axes.T)
        self.linear.bias.zero_()

    def forward(self, encoder: Encoder, features: Tensor, conditioning: Tensor | None = None) -> Encoded:
        encoded = super().forward(encoder, features, conditioning)
        return encoded._replace(values=encoded.values + self.linear(self.dropout(self.compute_summary(features))))


class PooledTask(StagedTask):
    """Its rate is in symbols per message, and its header has no source shape."""

    slot_count: ClassVar[int] = 2
    feature_keys: ClassVar[tuple[str, ...]] = ("features",)  # The entries of an example that `compute_code` reads.

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.max_symbol_count = int(self.rates.highest)
        self.decoder_adapter = DecoderAdapter(
            architecture.width, self.exit_layer, 3 * self.max_symbol_count, INITIAL_GATE, self.slot_count
        )

    @abstractmethod
    def compute_code(self, core: Core, batch: Example) -> Encoded:
        """Return the encoder's output, with the real values of the highest rate."""

    def count_symbols(self, rate: float, shape: Shape) -> SymbolBudget:
        return SymbolBudget(int(rate))

    def encode(self, core: Core, batch: Example, rate: float) -> tuple[Tensor, Encoded | None]:
        encoded = self.compute_code(core, batch) if self.training else None
        if encoded is None:
            values = self.compute_values(core, *(batch[key].float() for key in self.feature_keys))
        else:
            values = encoded.values
        return normalize_power(to_symbols(values)[:, : int(rate)]), encoded

    @compilable(single_thread=True)
    def compute_values(self, core: Core, *features: Tensor) -> Tensor:
        return self.compute_code(core, dict(zip(self.feature_keys, features, strict=True))).values

    def build_decoder_input(self, received: Received) -> Tensor:
        """Return the symbols' LMMSE estimates followed by their reliabilities, zero-padded to the highest rate."""
        estimates, reliability = compute_lmmse_input(received)
        padding = (0, self.max_symbol_count - estimates.shape[1])
        return torch.cat([to_values(F.pad(estimates, padding)), F.pad(reliability, padding)], 1)

    def build_stages(self, core: Core) -> list[nn.Module]:
        """Return the channel decoder and each layer up to the exit layer. The last stage returns the query token."""
        *stages, last_stage = core.decoder.build_stages(self.decoder_adapter, None)
        return [*stages, nn.Sequential(last_stage, _QuerySelector())]


class _QuerySelector(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return rms_norm(tokens[:, 0])


def compute_principal_axes(samples: Tensor, axis_count: int) -> Tensor:
    """Return the leading principal axes of zero-mean `samples` as [size, axis_count], scaled by variance^(-1/4).

    That scaling is the optimal linear code for a Gaussian channel. The projections have unit mean power.
    """
    variances, vectors = compute_eigenbasis(samples)
    axes = (vectors * variances.clamp_min(1e-3 * variances.max()) ** -0.25).flip(1)[:, :axis_count]
    return axes / (samples @ axes).std()
