"""The schemes with separate source and channel coding. The task then runs on the decoded source."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from semlink.baselines.coded_link import CodedLink, CodingConstraints, DigitalLink, IdealLink
from semlink.baselines.digital_link import DigitalBatch, format_source_coding, map_in_threads
from semlink.baselines.image_codecs import ImageCodec, find_installed_codecs
from semlink.baselines.payload import IMAGE_UTILITY_EXPONENT, Payload
from semlink.baselines.text_codecs import TextCodec, Utf8TextCodec, get_text_codec
from semlink.errors import InputError
from semlink.evaluation.context import Chunk, EvaluationContext
from semlink.evaluation.schemes.base import Scheme, TransmissionOutcome, TransmitFunction
from semlink.radio.link_adaptation import UtilityFunction
from semlink.radio.settings import ChannelSettings
from semlink.radio.transport_blocks import MESSAGE_CRC_BITS
from semlink.tasks.base import Result, Sample

# The size of the tuning set, on which the image codec and the utility of a question's bits are estimated.
_TUNING_TEXT_COUNT = 256
_TUNING_IMAGE_COUNT = 12
_TUNING_PIXEL_COUNT = 300_000
_MAX_MSE = 255**2
_REFERENCE_SYMBOL_COUNT = 1024


@dataclass(frozen=True)
class DigitalConfig:
    """The fixed parts of a digital scheme. The others are selected for each channel and rate."""

    codec_name: str | None = None
    constraints: CodingConstraints = field(default_factory=CodingConstraints)


class SeparateCodingScheme(Scheme):
    """The scheme `digital`, or `capacity` with `use_ideal_code`. Each message gets the semantic link's symbol count."""

    def __init__(self, context: EvaluationContext, config: DigitalConfig, *, use_ideal_code: bool = False) -> None:
        codec_classes = find_installed_codecs()
        if config.codec_name not in (None, *codec_classes):
            raise InputError(
                f"the codec {config.codec_name} is not installed: use {', '.join(codec_classes)}", parameter="codec"
            )
        self._context = context
        self._constraints = config.constraints
        self._use_ideal_code = use_ideal_code
        self._image_codecs = [
            codec_class() for name, codec_class in codec_classes.items() if config.codec_name in (None, name)
        ]
        self._links: dict[tuple[int, int, float, str], DigitalLink] = {}
        self._selected_codecs: dict[tuple[float, str], ImageCodec] = {}
        self._batches_by_chunk = WeakKeyDictionary[Chunk, DigitalBatch]()

    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        batch = self._get_batch(chunk)
        symbol_counts = self._context.count_symbols(chunk, rate)
        # Each index's last decoded sample, with its result. The task runs again only if that sample changes.
        decoded_samples: dict[int, Sample] = {}
        results: dict[int, Result] = {}

        def transmit(settings: ChannelSettings, seeds: list[int]) -> list[TransmissionOutcome]:
            image_codec = self._select_image_codec(rate, settings)
            links = [
                self._get_link(symbol_count, rate, settings, self._get_required_bit_count(payload))
                for symbol_count, payload in zip(symbol_counts, batch.payloads, strict=True)
            ]
            transmissions = batch.transmit(links, image_codec, seeds)
            changed_samples = {
                index: transmission.sample
                for index, transmission in enumerate(transmissions)
                if transmission.sample is not None and transmission.sample is not decoded_samples.get(index)
            }
            decoded_samples.update(changed_samples)
            results.update(zip(changed_samples, self._predict_results(list(changed_samples.values())), strict=True))
            source_coding = format_source_coding(self._context.task.inputs, self._text_codec, image_codec)
            return [
                TransmissionOutcome(
                    result=None if transmission.sample is None else results[index],
                    symbol_count=symbol_counts[index],
                    coding={**transmission.coding, "source": source_coding},
                    extra_metrics={
                        "bits": transmission.bit_count,
                        **self._compute_extra_metrics(batch.payloads[index], image_codec, settings),
                    },
                )
                for index, transmission in enumerate(transmissions)
            ]

        return transmit

    @cached_property
    def _text_codec(self) -> TextCodec:
        return get_text_codec(self._context.model)

    @cached_property
    def _tuning_chunk(self) -> Chunk:
        has_text = "text" in self._context.task.inputs
        dataset = self._context.dataset.sample_rows(_TUNING_TEXT_COUNT if has_text else _TUNING_IMAGE_COUNT)
        max_pixel_count = 50 * _TUNING_PIXEL_COUNT if has_text else _TUNING_PIXEL_COUNT
        return Chunk(next(dataset.iter_chunks(_TUNING_TEXT_COUNT, max_pixel_count)))

    def _get_batch(self, chunk: Chunk) -> DigitalBatch:
        """The batch is cached for the chunk's lifetime, so that all rates share its source encodings."""
        if chunk not in self._batches_by_chunk:
            self._batches_by_chunk[chunk] = DigitalBatch(chunk.samples, self._text_codec)
        return self._batches_by_chunk[chunk]

    def _compute_extra_metrics(
        self, payload: Payload, image_codec: ImageCodec, settings: ChannelSettings
    ) -> dict[str, float]:
        return {}

    def _predict_results(self, samples: list[Sample]) -> list[Result]:
        if not samples:
            return []
        context = self._context
        results = context.metric.predict_from_source(samples)
        return results or context.predict_noiseless(context.get_batches(Chunk(samples)))

    def _get_required_bit_count(self, payload: Payload) -> int:
        """Return the size that a text-only payload needs, or 0 if the payload has an image."""
        if self._use_ideal_code and payload.payload_size_bits:
            return payload.text_bit_count
        return payload.payload_size_bits

    def _get_link(
        self, symbol_count: int, rate: float, settings: ChannelSettings, required_bit_count: int = 0
    ) -> DigitalLink:
        key = (symbol_count, required_bit_count, rate, settings.model_dump_json())
        if key not in self._links:
            utility = self._build_utility(symbol_count, rate, required_bit_count)
            if self._use_ideal_code:
                self._links[key] = IdealLink(symbol_count, settings, utility)
            else:
                self._links[key] = CodedLink(symbol_count, settings, utility, self._constraints)
        return self._links[key]

    def _build_utility(self, symbol_count: int, rate: float, required_bit_count: int) -> UtilityFunction:
        """Return the utility of a delivered bit count.

        It is a step function for text, a power law for an image, and for an image with a question, the fraction of the
        tuning set's questions that fit.
        """
        if required_bit_count:
            return lambda bit_counts: np.where(bit_counts >= required_bit_count, 1.0, 0.0)
        if "text" not in self._context.task.inputs:
            return lambda bit_counts: bit_counts**IMAGE_UTILITY_EXPONENT
        text_bit_counts = [payload.text_bit_count for payload in self._get_batch(self._tuning_chunk).payloads]
        bits_per_symbol = np.divide(text_bit_counts, self._context.count_symbols(self._tuning_chunk, rate))
        thresholds = np.sort(bits_per_symbol) * symbol_count
        return lambda bit_counts: thresholds.searchsorted(bit_counts, "right") / len(thresholds)

    def _select_image_codec(self, rate: float, settings: ChannelSettings) -> ImageCodec:
        """Return the first codec, unless another has a lower distortion on the tuning set by two standard errors."""
        best_codec, *other_codecs = self._image_codecs
        if "image" not in self._context.task.inputs or not other_codecs:
            return best_codec
        key = (rate, settings.model_dump_json())
        if key not in self._selected_codecs:
            symbol_counts = self._context.count_symbols(self._tuning_chunk, rate)
            bit_counts = [self._get_link(symbol_count, rate, settings).bit_count for symbol_count in symbol_counts]
            for codec in other_codecs:
                gains = self._measure_distortions(best_codec, bit_counts) - self._measure_distortions(codec, bit_counts)
                if gains.mean() > 2 * gains.std() / len(gains) ** 0.5:
                    best_codec = codec
            self._selected_codecs[key] = best_codec
        return self._selected_codecs[key]

    def _measure_distortions(self, codec: ImageCodec, bit_counts: list[int]) -> np.ndarray:
        """Return log(1 + MSE) for each tuning image, coded in the bits that its text leaves."""
        payloads = self._get_batch(self._tuning_chunk).payloads[:_TUNING_IMAGE_COUNT]

        def measure_distortion(index: int) -> float:
            search = payloads[index].get_search(codec)
            image_bit_count = bit_counts[index] - payloads[index].text_bit_count
            bitstream = search.find_best_bitstream(image_bit_count) if image_bit_count > 0 else None
            return math.log1p(_MAX_MSE if bitstream is None else search.compute_mse(bitstream))

        return np.array(map_in_threads(measure_distortion, range(len(payloads))))


class PaperDigitalScheme(SeparateCodingScheme):
    """The scheme `paper-digital`: JPEG with LDPC, or UTF-8 with a turbo code, at code rate 1/2.

    The paper specifies no modulation, so link adaptation selects it. `symbols_needed` is the symbol count for the text
    and the full-size image at the lowest quality. It is omitted if every modulation has a BLER above 1/2.
    """

    def __init__(self, context: EvaluationContext, config: DigitalConfig) -> None:
        has_image = "image" in context.task.inputs
        constraints = replace(config.constraints, code="ldpc" if has_image else "turbo", code_rate=1 / 2)
        super().__init__(context, DigitalConfig(codec_name="jpeg", constraints=constraints))
        self._reference_links: dict[str, CodedLink] = {}

    @cached_property
    def _text_codec(self) -> TextCodec:
        return Utf8TextCodec()

    def _compute_extra_metrics(
        self, payload: Payload, image_codec: ImageCodec, settings: ChannelSettings
    ) -> dict[str, float]:
        reference_link = self._get_reference_link(settings)
        if not reference_link.bit_count:
            return {}
        bit_count = payload.text_bit_count + MESSAGE_CRC_BITS
        if payload.sample.image is not None:
            bit_count += payload.get_search(image_codec).encode_lowest_quality().bit_length()
        symbol_count = bit_count * _REFERENCE_SYMBOL_COUNT / (reference_link.bit_count + MESSAGE_CRC_BITS)
        return {"symbols_needed": math.ceil(symbol_count)}

    def _get_reference_link(self, settings: ChannelSettings) -> CodedLink:
        """Return the link with the highest throughput for a long message."""
        key = settings.model_dump_json()
        if key not in self._reference_links:
            self._reference_links[key] = CodedLink(
                _REFERENCE_SYMBOL_COUNT,
                settings,
                lambda bit_counts: bit_counts,
                self._constraints,
                min_success_probability=0.5,
            )
        return self._reference_links[key]
