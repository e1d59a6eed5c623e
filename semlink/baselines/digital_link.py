"""Separate source and channel coding of samples: source encoding, transmission and source decoding."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch

from semlink.baselines.coded_link import CodedLink, CodingConstraints, DigitalLink
from semlink.baselines.image_codecs import HevcCodec, ImageCodec
from semlink.baselines.payload import IMAGE_UTILITY_EXPONENT, Payload
from semlink.baselines.text_codecs import TextCodec
from semlink.errors import TooLargeError
from semlink.radio.settings import ChannelSettings
from semlink.schemas.evaluation import CodingReport
from semlink.tasks.base import Sample
from semlink.utils.batching import group_indices

# Limits of `transmit_sample`. HEVC and LDPC take many seconds above them.
MAX_SYMBOL_COUNT = 300_000
MAX_PIXEL_COUNT = 1_000_000


@dataclass(frozen=True)
class DigitalTransmission:
    """The outcome for one sample.

    `sample` is None if the message is lost. If a question is delivered without its image, both `sample` and
    `loss_reason` are set. `bit_count` is the link's payload capacity.
    """

    sample: Sample | None
    loss_reason: str | None
    bit_count: int
    coding: CodingReport


class DigitalBatch:
    """Samples that are sent over digital links. Their source encodings are cached across calls of `transmit`."""

    def __init__(self, samples: Sequence[Sample], text_codec: TextCodec) -> None:
        self.payloads = [Payload(sample, text_codec) for sample in samples]

    def transmit(
        self, links: Sequence[DigitalLink], image_codec: ImageCodec, seeds: Sequence[int]
    ) -> list[DigitalTransmission]:
        """Send sample i over `links[i]` with the channel seed `seeds[i]`."""

        def pack_payload(index: int) -> int | None:
            return self.payloads[index].pack_bitstream(links[index].bit_count, image_codec)

        indices = range(len(self.payloads))
        bitstreams = map_in_threads(pack_payload, indices)
        delivered_bitstreams = _transmit_bitstreams(bitstreams, links, seeds)

        def receive_payload(index: int) -> DigitalTransmission:
            link = links[index]
            payload = self.payloads[index]
            sample = None
            loss_reason = None
            if bitstreams[index] is None:
                loss_reason = f"it does not fit into what {link.symbol_count:,} symbols can carry here"
            elif index not in delivered_bitstreams:
                loss_reason = "a block failed its CRC"
            else:
                sample = payload.unpack_bitstream(delivered_bitstreams[index], image_codec)
                if payload.is_image_omitted(delivered_bitstreams[index]):
                    loss_reason = "only the text fits, not the photo"
            return DigitalTransmission(sample, loss_reason, link.bit_count, link.coding)

        return map_in_threads(receive_payload, indices)


def check_message_size(symbol_count: int, pixel_count: int) -> None:
    """Raise `TooLargeError` if a message exceeds the limits of `transmit_sample`."""
    if symbol_count > MAX_SYMBOL_COUNT or pixel_count > MAX_PIXEL_COUNT:
        actual = f"{symbol_count:,} symbols" if symbol_count > MAX_SYMBOL_COUNT else f"{pixel_count:,} pixels"
        raise TooLargeError(
            f"the live digital baseline accepts at most {MAX_SYMBOL_COUNT:,} symbols and {MAX_PIXEL_COUNT:,} pixels, "
            f"got {actual}: use a smaller input, or `semlink eval`"
        )


def transmit_sample(
    sample: Sample,
    text_codec: TextCodec,
    symbol_count: int,
    settings: ChannelSettings,
    constraints: CodingConstraints,
    seed: int,
) -> DigitalTransmission:
    """Send one sample as a batch of one. With no data set to select a codec on, an image is coded with HEVC."""
    check_message_size(symbol_count, 0)
    batch = DigitalBatch([sample], text_codec)
    (payload,) = batch.payloads
    min_bit_count = payload.payload_size_bits or payload.text_bit_count
    exponent = 0.0 if sample.text else IMAGE_UTILITY_EXPONENT

    def compute_utility(bit_counts: np.ndarray) -> np.ndarray:
        return np.where(bit_counts >= min_bit_count, bit_counts**exponent, 0.0)

    link = CodedLink(symbol_count, settings, compute_utility, constraints, min_success_probability=0)
    image_codec = HevcCodec()
    (transmission,) = batch.transmit([link], image_codec, [seed])
    input_names = [name for name, value in (("text", sample.text), ("image", sample.image)) if value]
    source_coding = format_source_coding(input_names, text_codec, image_codec)
    return replace(transmission, coding={**transmission.coding, "source": source_coding})


def format_source_coding(input_names: Iterable[str], text_codec: TextCodec, image_codec: ImageCodec) -> str:
    """Return the names of the codecs for these inputs, as the `source` of a `CodingReport`."""
    return " + ".join(text_codec.name if name == "text" else image_codec.name.upper() for name in input_names)


def map_in_threads[Output](function: Callable[[int], Output], indices: Iterable[int]) -> list[Output]:
    """Map over indices in a thread pool. The image codecs release the GIL."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, indices))


def _transmit_bitstreams(
    bitstreams: Sequence[int | None], links: Sequence[DigitalLink], seeds: Sequence[int]
) -> dict[int, int]:
    """Return the delivered bitstreams by index. An error that the CRC does not detect also counts as a loss."""
    delivered_bitstreams: dict[int, int] = {}
    for link, indices in group_indices(links).items():
        sent = {index: bitstream for index in indices if (bitstream := bitstreams[index]) is not None}
        if not sent:
            continue
        received = link.transmit(list(sent.values()), [seeds[index] for index in sent])
        for index, bitstream in zip(sent, received, strict=True):
            if bitstream == sent[index]:
                delivered_bitstreams[index] = sent[index]
    return delivered_bitstreams
