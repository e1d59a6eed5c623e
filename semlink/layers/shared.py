"""The two encoders and the decoder that all tasks share, and the adapters that hold each task's parameters for them."""

from typing import Annotated, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from semlink.layers.transformer import ResidualMlp, TransformerLayer, Window, create_zero_linear, rms_norm

DECODER_LAYER_COUNT = 8

# The depth and the channel count of a pixel filter.
type FilterSize = tuple[Annotated[int, Field(ge=0, le=64)], Annotated[int, Field(gt=0, le=1024)]]


class Architecture(BaseModel):
    """The dimensions of the trainable networks."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    width: int = Field(128, gt=0, le=4096)
    heads: int = Field(4, gt=0)
    image_layers: int = Field(2, gt=0, le=64)
    text_layers: int = Field(2, gt=0, le=64)
    text_tokens: int = Field(12288, ge=256, lt=2**15)
    pixel_filters: tuple[FilterSize, FilterSize] = Field(
        ((3, 32), (7, 48)), description="The depth and channel count of the image task's pre-filter and post-filter."
    )
    exit_layer: int | None = Field(
        None, ge=0, le=DECODER_LAYER_COUNT, description="Overrides the exit layer of every task."
    )


class Encoded(NamedTuple):
    """An encoder's output: real values for the channel, and the shared and private features that they come from."""

    values: Tensor
    shared: Tensor
    private: Tensor
    detail: Tensor | None = None  # A high-resolution feature map, for an auxiliary loss at the transmitter.


class EncoderAdapter(nn.Module):
    """One task's parameters for one shared encoder."""

    def __init__(self, width: int, layer_count: int, input_size: int, output_size: int, initial_gate: float) -> None:
        super().__init__()
        self.embed = nn.Linear(input_size, width)
        self.task_embedding = nn.Parameter(0.3 * torch.randn(width))
        self.gates = nn.Parameter(torch.full((layer_count, 2, width), initial_gate))
        self.private = nn.Linear(width, width // 2)
        self.project = create_zero_linear(width, output_size)


class DecoderAdapter(nn.Module):
    """One task's parameters for the shared decoder. It has gates only for the first `exit_layer` layers."""

    def __init__(self, width: int, exit_layer: int, input_size: int, initial_gate: float, slot_count: int = 1) -> None:
        super().__init__()
        self.embed = nn.Linear(input_size, slot_count * width)
        self.query = nn.Parameter(0.3 * torch.randn(width))
        self.gates = nn.Parameter(torch.full((exit_layer, 2, width), initial_gate))


class Encoder(nn.Module):
    """One modality's semantic encoder and channel encoder."""

    def __init__(self, width: int, head_count: int, layer_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(width, head_count) for _ in range(layer_count))
        self.shared = nn.Linear(width, width // 2)
        self.channel_encoder = ResidualMlp(width)

    def forward(
        self, inputs: Tensor, adapter: EncoderAdapter, window: Window | None = None, conditioning: Tensor | None = None
    ) -> Encoded:
        """With a `window`, encode each cell of a grid. Without one, pool a sequence into a single task token.

        `conditioning`, [batch, width], is added to the task token.
        """
        tokens = adapter.embed(inputs)
        if window is None:
            task_token = adapter.task_embedding + tokens.mean(1)
            if conditioning is not None:
                task_token = task_token + conditioning
            tokens = torch.cat([task_token[:, None], tokens], 1)
        else:
            tokens = tokens + adapter.task_embedding
        for layer, gates in zip(self.layers, adapter.gates, strict=True):
            tokens = layer(tokens, gates, window)
        if window is None:
            tokens = rms_norm(tokens[:, 0])
        shared = self.shared(tokens)
        private = adapter.private(tokens)
        values = adapter.project(self.channel_encoder(torch.cat([shared, private], -1)))
        return Encoded(values, shared, private)


class Decoder(nn.Module):
    """The unified channel decoder and semantic decoder."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.channel_decoder = ResidualMlp(width)
        self.layers = nn.ModuleList(TransformerLayer(width, head_count) for _ in range(DECODER_LAYER_COUNT))

    def forward(self, inputs: Tensor, adapter: DecoderAdapter, window: Window) -> Tensor:
        """Decode a grid, with the task query added to each cell. Layers after the task's exit layer do not run."""
        return nn.Sequential(*self.build_stages(adapter, window))(inputs)

    def build_stages(self, adapter: DecoderAdapter, window: Window | None) -> list[nn.Module]:
        """Return the modules that one task runs: the channel decoder, then each layer up to its exit layer."""
        stages: list[nn.Module] = [_InputStage(self.channel_decoder, adapter, window)]
        stages += [_LayerStage(layer, gates, window) for layer, gates in zip(self.layers, adapter.gates, strict=False)]
        return stages


class _InputStage(nn.Module):
    """The channel decoder. Without a window, it splits a message into slot tokens and prepends the task query.

    The attribute names of both stage classes are stored in component files.
    """

    def __init__(self, channel_decoder: nn.Module, task_adapter: DecoderAdapter, window: Window | None) -> None:
        super().__init__()
        self.channel_decoder = channel_decoder
        self.task_adapter = task_adapter
        self.window = window

    def forward(self, inputs: Tensor) -> Tensor:
        embedded = self.task_adapter.embed(inputs)
        query = self.task_adapter.query
        if self.window is not None:
            return self.channel_decoder(embedded) + query
        slots = self.channel_decoder(embedded.unflatten(-1, (-1, query.shape[0])))
        return torch.cat([query + slots.mean(1, keepdim=True), slots], 1)


class _LayerStage(nn.Module):
    """A shared layer, bound to one task's gates and window."""

    def __init__(self, layer: nn.Module, gates: Tensor, window: Window | None) -> None:
        super().__init__()
        self.layer = layer
        self.gates = gates
        self.window = window

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens, self.gates, self.window)


class Core(nn.Module):
    """The shared networks."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.image = Encoder(architecture.width, architecture.heads, architecture.image_layers)
        self.text = Encoder(architecture.width, architecture.heads, architecture.text_layers)
        self.decoder = Decoder(architecture.width, architecture.heads)
