"""Image retrieval: the receiver decodes the symbols to an embedding, and searches a gallery with it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.errors import InputError
from semlink.layers.backbones import VISION, Backbones
from semlink.layers.shared import Architecture, Core, Encoded
from semlink.layers.transformer import create_zero_linear
from semlink.radio.signal import Received
from semlink.runtime.compile import compilable
from semlink.tasks.base import Example, Rates, Result, Sample, Shape, Vocabulary, get_images
from semlink.tasks.gallery import Gallery
from semlink.tasks.pooled import LinearPooledEncoder, PooledTask
from semlink.tasks.retrieval.metric import RetrievalMetric
from semlink.tasks.retrieval.training import RetrievalTraining


class RetrievalTask(PooledTask):
    """A gallery's embeddings are this task's outputs at the highest rate, without noise."""

    name = "retrieval"
    inputs = ("image",)
    backbones = (VISION,)
    rates = Rates("message", default=128, lowest=16, highest=128)
    metric = RetrievalMetric()
    training_class = RetrievalTraining
    exit_layer = 6
    photo_side = 224
    target_field = "label"
    searches_gallery = True

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        value_count = 2 * self.max_symbol_count
        self.pooled_encoder = LinearPooledEncoder(architecture, value_count, is_image=True, dropout=0.2)
        self.head = create_zero_linear(architecture.width, value_count)

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        index_by_label = {label: index for index, label in enumerate(self.vocabulary["training_classes"])}
        features = backbones.extract_image_features(get_images(samples), self.photo_side, grid_side=2)
        return [
            {"features": sample_features, "label": torch.tensor(index_by_label.get(sample.label, -1))}
            for sample_features, sample in zip(features, samples, strict=True)
        ]

    def compute_code(self, core: Core, batch: Example) -> Encoded:
        return self.pooled_encoder(core.image, batch["features"])

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        return self.compute_embeddings(core, self.build_decoder_input(received))

    @compilable(single_thread=True)
    def compute_embeddings(self, core: Core, decoder_input: Tensor) -> Tensor:
        """Return the LMMSE estimates plus the decoder's residual, normalized to unit length."""
        estimates = decoder_input[:, : 2 * self.max_symbol_count]
        return F.normalize(estimates + self.head(self.compute_head_input(core, decoder_input)), dim=-1)

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        if gallery is None:
            raise InputError("retrieval requires a gallery to search", parameter="gallery")
        return {"matches": gallery.search(output.cpu().numpy())}
