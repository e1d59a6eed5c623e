"""The paper's four networks as sequences of stages, with pretrained weights. Each takes uint8 pixels."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from semlink.layers.backbones import VISION, normalize_pixels
from semlink.tasks.dense.layers import PATCH_GRID_SIDE

type FeatureMaps = tuple[Tensor, ...]

DENSE_IMAGE_SIDE = 8 * PATCH_GRID_SIDE
_DENSE_WIDTH = 64


@dataclass(frozen=True)
class StagedBackbone:
    """The stages by name. The last one outputs `feature_count` features."""

    stages: dict[str, nn.Module]
    feature_count: int

    def create_network(self) -> nn.Sequential:
        """Return a frozen copy of the stages, with a placeholder head."""
        network = nn.Sequential(*copy.deepcopy(list(self.stages.values())), nn.Linear(self.feature_count, 1))
        return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def build_resnet50() -> StagedBackbone:
    stem, layers = _load_resnet("microsoft/resnet-50", 64)
    stages = [
        nn.Sequential(stem, layers[0]),
        *layers[1:3],
        nn.Sequential(layers[3], nn.AdaptiveAvgPool2d(1), _FeaturePooling()),
    ]
    return StagedBackbone(_name_layers(stages), feature_count=2048)


def build_vit() -> StagedBackbone:
    """ViT-S/14, with DINOv2's weights."""
    network = transformers.AutoModel.from_pretrained(VISION.repo, revision=VISION.revision)
    blocks = list(network.encoder.layer)
    stages: dict[str, nn.Module] = {
        "blocks 1-4": nn.Sequential(_ImagePreprocessor(70), network.embeddings, *blocks[:4]),
        "blocks 5-8": nn.Sequential(*blocks[4:8]),
        "blocks 9-11": nn.Sequential(*blocks[8:11]),
        "block 12": nn.Sequential(blocks[11], network.layernorm, _FeaturePooling()),
    }
    return StagedBackbone(stages, feature_count=2 * network.config.hidden_size)


def build_unet() -> StagedBackbone:
    """U-Net with a ResNet-18 encoder. Each stage also passes on the feature maps of the skip connections."""
    stem, layers = _load_resnet("microsoft/resnet-18", DENSE_IMAGE_SIDE)
    stages = {
        "block 1": _EncoderStage(nn.Sequential(stem, *layers[:2])),
        "block 2": _EncoderStage(layers[2]),
        "block 3": _EncoderStage(layers[3]),
        "deconv": _DecoderStage(512, 256, 128),
        "FPN": nn.Sequential(_DecoderStage(128, 128, _DENSE_WIDTH), _OutputBlock(_DENSE_WIDTH)),
    }
    return StagedBackbone(stages, feature_count=_DENSE_WIDTH)


def build_deeplab() -> StagedBackbone:
    """ResNet-18 with a dilated last layer, then atrous spatial pyramid pooling."""
    stem, layers = _load_resnet("microsoft/resnet-18", DENSE_IMAGE_SIDE)
    for convolution in layers[3].modules():
        if isinstance(convolution, nn.Conv2d):
            if convolution.stride == (1, 1):
                convolution.dilation = (2, 2)
                convolution.padding = (2, 2)
            convolution.stride = (1, 1)
    stages = _name_layers([nn.Sequential(stem, layers[0]), *layers[1:]])
    stages["ASPP"] = nn.Sequential(_AtrousPyramidPooling(512), _OutputBlock(_DENSE_WIDTH))
    return StagedBackbone(stages, feature_count=_DENSE_WIDTH)


def _name_layers(layers: list[nn.Module]) -> dict[str, nn.Module]:
    return {f"layer {index}": layer for index, layer in enumerate(layers, 1)}


def _load_resnet(repository: str, image_side: int) -> tuple[nn.Module, list[nn.Module]]:
    """Return the stem and the four residual layers."""
    network = transformers.AutoModel.from_pretrained(repository, use_safetensors=True)
    return nn.Sequential(_ImagePreprocessor(image_side), network.embedder), list(network.encoder.stages)


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, dilation: int = 1) -> nn.Module:
    padding = dilation * (kernel_size // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation)
    return nn.Sequential(convolution, nn.GroupNorm(8, out_channels), nn.GELU())


class _ImagePreprocessor(nn.Module):
    def __init__(self, image_side: int) -> None:
        super().__init__()
        self.image_side = image_side

    def forward(self, pixels: Tensor) -> Tensor:
        return F.interpolate(normalize_pixels(pixels), self.image_side, mode="bicubic")


class _FeaturePooling(nn.Module):
    """One normalized vector per image: a pooled feature map, or the class token concatenated with the patch mean."""

    def forward(self, features: Tensor) -> Tensor:
        vectors = features.flatten(1) if features.ndim == 4 else torch.cat([features[:, 0], features[:, 1:].mean(1)], 1)
        return F.layer_norm(vectors.float(), vectors.shape[1:]) * (160 / vectors.shape[1]) ** 0.5


class _EncoderStage(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, maps: Tensor | FeatureMaps) -> FeatureMaps:
        return (self.layer(maps),) if isinstance(maps, Tensor) else (*maps, self.layer(maps[-1]))


class _DecoderStage(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.upsample = nn.Sequential(nn.Conv2d(in_channels, 4 * out_channels, 1), nn.PixelShuffle(2))
        self.skip_projection = nn.Conv2d(skip_channels, out_channels, 1)
        self.merge = _create_conv_block(out_channels, out_channels)

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        *earlier_maps, skip_map, coarse_map = maps
        return (*earlier_maps, self.merge(self.upsample(coarse_map) + self.skip_projection(skip_map)))


class _AtrousPyramidPooling(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.bottleneck = _create_conv_block(in_channels, 128, 1)
        self.global_projection = nn.Conv2d(128, 128, 1)
        self.branches = nn.ModuleList(_create_conv_block(128, 128, 3, dilation) for dilation in (1, 2, 4))
        self.upsample = nn.Sequential(nn.Conv2d(128, 4 * _DENSE_WIDTH, 1), nn.PixelShuffle(2))

    def forward(self, features: Tensor) -> FeatureMaps:
        features = self.bottleneck(features)
        pooled = features + self.global_projection(features.mean((2, 3), keepdim=True))
        return (self.upsample(sum((branch(features) for branch in self.branches), pooled)),)


class _OutputBlock(nn.Module):
    """Returns channels-last features, for a linear head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = _create_conv_block(width, width)

    def forward(self, maps: FeatureMaps) -> Tensor:
        return self.block(maps[-1]).permute(0, 2, 3, 1)
