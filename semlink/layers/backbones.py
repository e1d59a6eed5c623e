"""The paper's preprocessing module f: two frozen pretrained networks, each pinned by the hash of its weights."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn

from semlink.errors import TooLargeError
from semlink.layers.backbone_files import BackbonePin as BackbonePin
from semlink.layers.backbone_files import locate_backbone
from semlink.runtime.compile import compilable
from semlink.utils.batching import map_grouped

FEATURE_WIDTH = 384
TEXT_LAYERS = (4, 8, 12)
CLASS_TOKEN_COUNT = 2
MAX_WORD_PIECES = 8192
_MAX_POSITION_COUNT = 512
_PATCH_SIDE = 14
_PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406])
_PIXEL_STD = torch.tensor([0.229, 0.224, 0.225])

VISION = BackbonePin(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
LANGUAGE = BackbonePin(
    "intfloat/e5-small-v2",
    "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "45bfa60070649aae2244fbc9d508537779b93b6f353c17b0f95ceccb1c5116c1",
    ("config.json", "model.safetensors", "tokenizer.json"),
)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert 8-bit [batch, height, width, 3] to [batch, 3, height, width], standardized with ImageNet's statistics."""
    return ((pixels / 255 - _PIXEL_MEAN.to(pixels.device)) / _PIXEL_STD.to(pixels.device)).permute(0, 3, 1, 2)


class _Backbone(nn.Module):
    """Loads its network lazily, so a process that has the compiled graph never loads it."""

    pin: BackbonePin

    def __init__(self, directory: Path | None) -> None:
        super().__init__()
        self._directory = directory
        self.eval()

    def load_network(self, device: torch.device) -> Any:
        """Return the pretrained network. The first call loads it onto `device`."""
        # Assigning an attribute would register a submodule, which `train` and `state_dict` would then include.
        attributes = vars(self)
        if "_network" not in attributes:
            import transformers

            transformers.logging.enable_progress_bar()  # One switch controls the download's bar and the loader's.
            path = locate_backbone(self.pin, self._directory)
            transformers.logging.disable_progress_bar()
            network = transformers.AutoModel.from_pretrained(path, dtype=torch.float32, use_safetensors=True)
            attributes["_network"] = network.eval().requires_grad_(False).to(device)
        return attributes["_network"]


class _VisionBackbone(_Backbone):
    pin = VISION

    @compilable(allow_bf16=True)
    def compute_tokens(self, pixels: Tensor) -> Tensor:
        """Return the last two layers' class tokens, then the patches, for 8-bit [batch, side, side, 3]."""
        network = self.load_network(pixels.device)
        hidden = _embed_patches(network.embeddings, pixels)
        for layer in network.encoder.layer:
            previous = hidden
            hidden = layer(hidden)
        last = network.layernorm(hidden)
        return torch.cat([last[:, :1], network.layernorm(previous[:, :1]), last[:, 1:]], 1)


def _embed_patches(embeddings: Any, pixels: Tensor) -> Tensor:
    """Return DINOv2's input tokens. The library's own method branches on the image size, which an export would fix."""
    patches = embeddings.patch_embeddings.projection(normalize_pixels(pixels))
    positions = embeddings.position_embeddings
    grid = positions[:, 1:].transpose(1, 2).unflatten(2, (math.isqrt(positions.shape[1] - 1), -1))
    patches = patches + F.interpolate(grid, size=patches.shape[2:], mode="bicubic")
    class_token = (embeddings.cls_token + positions[:, :1]).expand(pixels.shape[0], -1, -1)
    return torch.cat([class_token, patches.flatten(2).transpose(1, 2)], 1)


class _LanguageBackbone(_Backbone):
    pin = LANGUAGE

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(locate_backbone(self.pin, self._directory) / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # Tokenize a literal "[SEP]" as ordinary text.
        return tokenizer

    @compilable(0, allow_bf16=True)
    def compute_states(self, ids: Tensor) -> Tensor:
        """Return the hidden states after `TEXT_LAYERS`, concatenated along the last axis."""
        network = self.load_network(ids.device)
        hidden = network.embeddings(ids)
        states = []
        for layer in network.encoder.layer:
            hidden = layer(hidden)
            states.append(hidden)
        return torch.cat([states[depth - 1] for depth in TEXT_LAYERS], -1)


class Backbones(nn.Module):
    """Extracts pretrained features from images and texts."""

    def __init__(self, directory: Path | None = None) -> None:
        super().__init__()
        self.directory = directory
        self.vision = _VisionBackbone(directory)
        self.language = _LanguageBackbone(directory)

    def extract_image_features(self, images: list[Image.Image], side: int, grid_side: int) -> list[Tensor]:
        """Resize each image to `side`², and return [2 + grid_side², 384]: two class tokens, then the pooled patches."""
        pixels = np.array([image.resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3) for image in images])
        tokens = self.vision.compute_tokens(torch.from_numpy(pixels))
        patches = tokens[:, CLASS_TOKEN_COUNT:].mT.unflatten(2, (side // _PATCH_SIDE, -1))
        pooled_patches = F.adaptive_avg_pool2d(patches, grid_side).flatten(2).mT
        return list(torch.cat([tokens[:, :CLASS_TOKEN_COUNT], pooled_patches], 1))

    def extract_text_features(self, texts: list[str]) -> list[Tensor]:
        """Return [word_piece_count, 3 * 384] for each text."""
        sequences = [self.language.tokenizer.encode(text).ids for text in texts]
        max_length = max(map(len, sequences), default=0)
        if max_length > MAX_WORD_PIECES:
            raise TooLargeError(f"the text has {max_length} word pieces, and this task reads at most {MAX_WORD_PIECES}")
        return map_grouped(self._encode_sequences, sequences, key=len)

    def _encode_sequences(self, sequences: list[list[int]]) -> Tensor:
        """Encode sequences of one length. A long one is split into windows, each with the start and end tokens."""
        ids = torch.tensor(sequences)
        chunks = ids[:, 1:-1].split(_MAX_POSITION_COUNT - 2, 1)
        windows = [torch.cat([ids[:, :1], chunk, ids[:, -1:]], 1) for chunk in chunks]
        return torch.cat([self.language.compute_states(window) for window in windows], 1)
