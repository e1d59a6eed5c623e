"""Transmits a manifest and its components to one receiver through the channel, and counts the symbols."""

import uuid
from collections import Counter
from collections.abc import Callable
from itertools import batched
from typing import cast

import numpy as np
from torch import Tensor

from semlink.components.digital_delivery import TransportBlockEncoder
from semlink.errors import ConflictError
from semlink.protos.basestation_pb2 import Burst, Coding, Status, Update
from semlink.radio.link_adaptation import select_mcs_by_threshold
from semlink.radio.settings import ChannelSettings
from semlink.radio.symbol_counts import SymbolCounts, count_symbols
from semlink.schemas.basestation import DeliveryReport, PushProgress
from semlink.serving.grpc import serde
from semlink.serving.grpc.channel_client import ChannelClient
from semlink_basestation.session import ReceiverSession

type ProgressCallback = Callable[[PushProgress], None]

MAX_HARQ_ROUNDS = 16
_INSTALL_TIME_S = 60.0  # The last burst of a transfer may make the receiver compile a component.


class Downlink:
    """Each burst has an independent channel realization. The manifest counts as side information."""

    def __init__(
        self,
        channel: ChannelClient,
        session: ReceiverSession,
        settings: ChannelSettings,
        seed: int,
        on_progress: ProgressCallback,
    ) -> None:
        self._channel = channel
        self._session = session
        self._settings = settings
        self._on_progress = on_progress
        self._seed_generator = np.random.default_rng([seed, *session.name.encode()])
        self._mcs, self._repetition_count = select_mcs_by_threshold(settings)
        self._symbol_counts = Counter[str]()
        self._byte_count = 0
        self._retransmission_count = 0

    def send_file(self, file: bytes, push_id: str = "") -> Status:
        """Send a push's component, or without `push_id` a manifest, until every block's CRC passes."""
        encoder = TransportBlockEncoder(len(file), self._mcs)
        transfer_id = uuid.uuid4().hex
        coding = Coding(**self._mcs._asdict())
        blocks_per_burst = serde.CHUNK_SYMBOLS // encoder.symbols_per_block
        pending_indices = list(range(encoder.block_count))
        decoded_count = 0
        self._byte_count += len(file)
        for _ in range(MAX_HARQ_ROUNDS):
            failed_indices: list[int] = []
            for indices in batched(pending_indices, blocks_per_burst, strict=False):
                self._on_progress(
                    PushProgress(
                        receiver=self._session.name,
                        part="component" if push_id else "manifest",
                        share=decoded_count / encoder.block_count,
                    )
                )
                signal = encoder.modulate_blocks(file, list(indices))
                burst = Burst(transfer=transfer_id, push=push_id, file_bytes=len(file), coding=coding, blocks=indices)
                for repetition in range(1, self._repetition_count + 1):
                    status = self._send_burst(signal, burst, complete=repetition == self._repetition_count)
                failed_indices += status.missing_blocks
                decoded_count += len(indices) - len(status.missing_blocks)
            if not failed_indices:
                return status
            self._retransmission_count += len(failed_indices)
            pending_indices = failed_indices
        raise ConflictError(
            f"the channel is too poor: {len(pending_indices)} blocks did not reach the receiver "
            f"{self._session.name} in {MAX_HARQ_ROUNDS} HARQ rounds, so it is unchanged"
        )

    def send_analog_signal(self, signal: Tensor, push_id: str) -> None:
        """Send a push's weights as analog symbols, with no retransmission."""
        burst = Burst(transfer=uuid.uuid4().hex, push=push_id)
        chunks = signal.split(serde.CHUNK_SYMBOLS)
        for index, chunk in enumerate(chunks):
            self._send_burst(chunk, burst, complete=index == len(chunks) - 1)

    def build_report(self, bandwidth_hz: float, model_bytes: int) -> DeliveryReport:
        """One time slot lasts 1 / `bandwidth_hz`. `whole_model` assumes the same MCS and no retransmission."""
        encoder = TransportBlockEncoder(model_bytes, self._mcs)
        payload_count = encoder.block_count * encoder.symbols_per_block * self._repetition_count
        model_symbol_count = count_symbols(payload_count, 0, self._settings)["total"]

        def compute_airtime_s(symbol_count: int) -> float:
            return self._settings.count_time_slots(symbol_count) / bandwidth_hz

        return {
            "receiver": self._session.name,
            "sequence": self._session.offer.sequence,
            "installed": {component.name: component.digest for component in self._session.offer.components},
            "link": self._settings.dump_effective(),
            "coding": {
                "bits_per_symbol": self._mcs.bits_per_symbol,
                "code_rate": self._mcs.code_rate,
                "repeats": self._repetition_count,
            },
            "digital_bytes": self._byte_count,
            "symbols": cast(SymbolCounts, dict(self._symbol_counts)),
            "retransmissions": self._retransmission_count,
            "airtime_s": compute_airtime_s(self._symbol_counts["total"]),
            "manifest_airtime_s": compute_airtime_s(self._symbol_counts["side"]),
            "whole_model": {
                "bytes": model_bytes,
                "symbols": model_symbol_count,
                "airtime_s": compute_airtime_s(model_symbol_count),
            },
        }

    def _send_burst(self, signal: Tensor, burst: Burst, *, complete: bool) -> Status:
        seed = int(self._seed_generator.integers(2**48))
        (equalized,) = serde.serialize_equalized(*self._channel.apply_channel(signal.numpy(), self._settings, seed))
        payload_count = len(signal) if burst.push else 0
        self._symbol_counts.update(count_symbols(payload_count, len(signal) - payload_count, self._settings))
        update = Update(burst=burst)
        update.burst.MergeFrom(Burst(signal=equalized, complete=complete))
        return self._session.send_update(update, _INSTALL_TIME_S if complete else 0.0)
