"""Text reconstruction: a codeword for each token, decoded by exact likelihood, a language prior and the Transformer."""

import json
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from semlink.layers.backbones import Backbones
from semlink.layers.shared import Architecture, Core, DecoderAdapter, Encoded, EncoderAdapter
from semlink.layers.tiling import apply_tiled
from semlink.layers.transformer import TEXT_WINDOW, create_zero_linear, rms_norm
from semlink.radio.signal import Received, to_symbols
from semlink.runtime.compile import compilable, eager_mode
from semlink.tasks.base import Example, Rates, Result, Sample, Shape, SymbolBudget, Task, Vocabulary
from semlink.tasks.gallery import Gallery
from semlink.tasks.text.decoding import (
    CHUNK_POSITION_COUNT,
    build_codeword_table,
    build_shortlist,
    compute_evidence,
    find_unique_candidates,
    list_candidates,
)
from semlink.tasks.text.language_model import RANK, BigramModel
from semlink.tasks.text.metric import TextMetric
from semlink.tasks.text.training import TextTraining

EMBEDDING_SIZE = 2 * RANK
# The learned offset is much smaller than the distance between codewords, so any text is decodable without noise.
MAX_CODEWORD_OFFSET = 0.08
_INITIAL_GATE = 0.3


class TextTask(Task):
    """Sends every token's first symbol, then every token's second, and so on, which also interleaves them."""

    name = "text"
    inputs = ("text",)
    rates = Rates("token", default=8, lowest=4, highest=16)
    metric = TextMetric()
    training_class = TextTraining
    exit_layer = 3
    shape_axes = 1

    codebook: Tensor
    log_prior: Tensor

    def __init__(self, architecture: Architecture, vocabulary: Vocabulary) -> None:
        super().__init__(architecture, vocabulary)
        self.tokenizer = Tokenizer.from_str(json.dumps(vocabulary["tokenizer"]))
        token_count = self.tokenizer.get_vocab_size()
        codeword_size = 2 * int(self.rates.highest)
        width = architecture.width
        self.register_buffer("codebook", torch.zeros(token_count, codeword_size))
        self.register_buffer("log_prior", torch.zeros(token_count))
        self.language_model = BigramModel(token_count)
        self.encoder_adapter = EncoderAdapter(
            width, architecture.text_layers, EMBEDDING_SIZE + codeword_size, codeword_size, _INITIAL_GATE
        )
        self.decoder_adapter = DecoderAdapter(width, self.exit_layer, EMBEDDING_SIZE + 2, _INITIAL_GATE)
        self.head = create_zero_linear(width, EMBEDDING_SIZE + 1)
        self._tables_by_rate: dict[int, Tensor] = {}

    def preprocess(self, samples: list[Sample], backbones: Backbones) -> list[Example]:
        return [{"ids": torch.tensor(self.tokenizer.encode(sample.text).ids)} for sample in samples]

    def get_shape(self, batch: Example) -> Shape:
        return (batch["ids"].shape[1],)

    def count_symbols(self, rate: float, shape: Shape) -> SymbolBudget:
        (token_count,) = shape
        return SymbolBudget(int(rate) * token_count)

    def encode(self, core: Core, batch: Example, rate: float) -> tuple[Tensor, Encoded | None]:
        ids = batch["ids"][:, None]
        symbols_per_token = int(rate)
        rate_mask = (torch.arange(self.codebook.shape[1], device=ids.device) < 2 * symbols_per_token).float()
        encoded = self._run_encoder(core, ids) if self.training else None
        if encoded:
            values = self._offset_codewords(ids, rate_mask, encoded.values)
        else:
            layer_count = self.architecture.text_layers
            values = apply_tiled(
                lambda tile: self.compute_values(core, tile, rate_mask), [ids], TEXT_WINDOW, layer_count
            )
        return to_symbols(values)[:, 0, :, :symbols_per_token].mT.flatten(1), encoded

    def decode(self, core: Core, received: Received, rate: float, shape: Shape) -> Tensor:
        evidence = compute_evidence(received, int(rate))
        table = self.get_codeword_table(int(rate))
        candidates = self.find_candidates(evidence, table)
        if candidates.shape[-1] == 1:
            return candidates[..., 0].long()
        shortlist = build_shortlist(self.language_model, candidates, evidence, table)
        scores = apply_tiled(partial(self.rescore_shortlist, core), list(shortlist), TEXT_WINDOW, self.exit_layer)
        return shortlist.ids.gather(-1, scores.argmax(-1, keepdim=True))[:, 0, :, 0]

    def postprocess(self, output: Tensor, gallery: Gallery | None) -> Result:
        return {"text": self.tokenizer.decode(output.tolist())}

    def get_codeword_table(self, rate: int) -> Tensor:
        """Return `build_codeword_table` for `rate`. It is cached, as the codebook is constant after initialization."""
        if rate not in self._tables_by_rate:
            self._tables_by_rate[rate] = build_codeword_table(self.codebook, self.log_prior, rate)
        return self._tables_by_rate[rate].to(self.codebook.device)

    def find_candidates(self, evidence: Tensor, table: Tensor) -> Tensor:
        """Return the ids that survive pruning without context, [batch, position_count, count], padded with −1."""
        rows = evidence.detach().flatten(0, 1)
        # A backend would copy the table first, which costs more than it saves on a short text.
        with eager_mode() if len(rows) < CHUNK_POSITION_COUNT else nullcontext():
            unique_ids = torch.cat([self.find_unique_ids(chunk, table) for chunk in rows.split(CHUNK_POSITION_COUNT)])
        return list_candidates(unique_ids, rows, table, len(self.codebook)).unflatten(0, evidence.shape[:2])

    @compilable(0, 0)
    def find_unique_ids(self, evidence: Tensor, table: Tensor) -> Tensor:
        return find_unique_candidates(evidence, table, len(self.codebook))

    @compilable(0, 1, single_thread=True)
    def compute_values(self, core: Core, ids: Tensor, rate_mask: Tensor) -> Tensor:
        """Return each token's real channel values."""
        return self._offset_codewords(ids, rate_mask, self._run_encoder(core, ids).values)

    @compilable(0, 0, 1, single_thread=True)
    def rescore_shortlist(self, core: Core, ids: Tensor, log_posteriors: Tensor, log_snr: Tensor) -> Tensor:
        """Return the scores of a `Shortlist`, corrected by the shared decoder from a wider context."""
        posteriors = log_posteriors.detach().softmax(-1)
        embeddings = self.language_model.embed_tokens(ids)
        mean_embedding = (posteriors[..., None, :] @ embeddings)[..., 0, :]
        entropy = -(posteriors * (posteriors + 1e-9).log()).sum(-1, keepdim=True)
        tokens = core.decoder(torch.cat([mean_embedding, entropy, log_snr], -1), self.decoder_adapter, TEXT_WINDOW)
        context, gain = self.head(rms_norm(tokens)).split([EMBEDDING_SIZE, 1], -1)
        return log_posteriors * (1 + gain.tanh() / 2) + 3 * ((embeddings @ context[..., None])[..., 0] / 6).tanh()

    def _run_encoder(self, core: Core, ids: Tensor) -> Encoded:
        inputs = torch.cat([self.language_model.embed_tokens(ids), F.embedding(ids, self.codebook)], -1)
        return core.text(inputs, self.encoder_adapter, TEXT_WINDOW)

    def _offset_codewords(self, ids: Tensor, rate_mask: Tensor, offsets: Tensor) -> Tensor:
        """Return each token's codeword plus its bounded offset, at unit power, and zero where `rate_mask` is."""
        codewords = _normalize_masked(F.embedding(ids, self.codebook), rate_mask)
        return _normalize_masked(codewords + MAX_CODEWORD_OFFSET * offsets.tanh(), rate_mask)


def _normalize_masked(values: Tensor, mask: Tensor) -> Tensor:
    """Apply `mask` to the last axis, and scale the remaining values to unit power per complex symbol."""
    return values * mask * (mask.sum() / 2 / (values * values * mask).sum(-1, keepdim=True)).sqrt()
