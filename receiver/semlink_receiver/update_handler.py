"""Applies the base station's updates to a receiver's galleries and components."""

import json
import secrets

import numpy as np

from semlink.components.digital_delivery import HarqBuffer
from semlink.components.file_format import MAX_COMPONENT_BYTES
from semlink.errors import ConflictError, SemlinkError, TooLargeError
from semlink.inference.receiver import Receiver
from semlink.protos.basestation_pb2 import Burst, GalleryChunk, Identity, Update
from semlink.protos.wire_pb2 import Equalized, Installed, Offer
from semlink.radio.signal import Received
from semlink.radio.transport_blocks import Mcs
from semlink.serving.grpc import serde
from semlink.tasks.gallery import Gallery
from semlink_receiver.installer import Installer

_CHALLENGE_BYTES = 32
_UNAUTHENTICATED = "the base station has not proved that it holds its key: upgrade it before its receivers"


class UpdateHandler:
    """One thread applies updates. Requests in other threads see each change atomically.

    `authentication_error` is None only after the current subscription's base station has signed the challenge.
    """

    def __init__(self, receiver: Receiver, installer: Installer) -> None:
        self.receiver = receiver
        self.installer = installer
        self.has_galleries = False
        self.authentication_error: str | None = _UNAUTHENTICATED
        self._challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        self._snapshot: dict[str, list[Gallery]] | None = None
        self._transfer_id = ""
        self._harq_buffer: HarqBuffer | None = None
        self._analog_chunks: list[Equalized] = []

    def build_offer(self) -> Offer:
        manifest = self.installer.manifest
        components = self.receiver.components
        return Offer(
            receiver=manifest.receiver,
            model=self.receiver.model.digest,
            sequence=manifest.sequence,
            tasks_json=json.dumps(self.receiver.describe_tasks()),
            components=[
                Installed(name=entry.component.name, push=entry.push, digest=components[task].digest)
                for task, entry in manifest.entries.items()
                if task in components
            ],
            synced=self.has_galleries,
        )

    def begin_subscription(self) -> bytes:
        """Reset the state of the previous subscription, and return the challenge for the next base station."""
        self.authentication_error = _UNAUTHENTICATED
        self._challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        self._snapshot = {}
        self._begin_transfer("")
        return self._challenge

    def apply_update(self, update: Update) -> list[int]:
        """Apply an update, and return the indices of its transport blocks whose CRC fails."""
        if update.HasField("identity"):
            self._authenticate_station(update.identity)
        if self.authentication_error is not None:
            raise ConflictError(self.authentication_error)
        if update.HasField("burst"):
            return self._receive_burst(update.burst)
        if update.HasField("desired"):
            self.installer.set_desired_state(update.desired.pushes)
        else:
            self._update_galleries(update)
        return []

    def _authenticate_station(self, identity: Identity) -> None:
        try:
            self.installer.authenticate_station(identity.public_key, self._challenge, identity.signature)
        except SemlinkError as error:
            self.authentication_error = str(error)
        else:
            self.authentication_error = None

    def _update_galleries(self, update: Update) -> None:
        galleries = dict(self.receiver.galleries)
        match update.WhichOneof("content"):
            case "gallery" if self._snapshot is not None:
                self._snapshot.setdefault(update.gallery.name, []).append(_parse_gallery(update.gallery))
            case "gallery":
                name = update.gallery.name
                galleries[name] = _parse_gallery(update.gallery).merge_into(galleries.get(name))
            case "drop_gallery":
                galleries.pop(update.drop_gallery, None)
            case "drop_photos" if update.drop_photos.name in galleries:
                name = update.drop_photos.name
                galleries[name] = galleries[name].remove_ids(update.drop_photos.ids)
            case "synced" if self._snapshot is not None:
                galleries = {name: Gallery.concatenate(chunks) for name, chunks in self._snapshot.items()}
                self._snapshot = None
        self.receiver.galleries = galleries
        if update.HasField("synced"):
            self.has_galleries = True

    def _begin_transfer(self, transfer_id: str) -> None:
        self._transfer_id = transfer_id
        self._harq_buffer = None
        self._analog_chunks = []

    def _receive_burst(self, burst: Burst) -> list[int]:
        max_bytes = self.installer.get_missing_entry(burst.push).size if burst.push else MAX_COMPONENT_BYTES
        if burst.transfer != self._transfer_id:
            self._begin_transfer(burst.transfer)
        # A file has one byte for each weight, and a symbol of 8 bytes carries two weights.
        analog_bytes = sum(len(chunk.samples) for chunk in self._analog_chunks) // 4
        if max(burst.file_bytes, analog_bytes) > max_bytes:
            raise TooLargeError(f"the transfer exceeds its limit of {max_bytes:,} bytes")
        if burst.HasField("coding"):
            return self._receive_digital_burst(burst)
        self._analog_chunks.append(burst.signal)
        if burst.complete:
            self.installer.install_analog_component(
                burst.push, Received.from_numpy(*serde.deserialize_equalized(self._analog_chunks))
            )
        return []

    def _receive_digital_burst(self, burst: Burst) -> list[int]:
        if self._harq_buffer is None:
            self._harq_buffer = HarqBuffer(burst.file_bytes, Mcs(burst.coding.bits_per_symbol, burst.coding.code_rate))
        block_indices = list(burst.blocks)
        self._harq_buffer.add_transmission(
            block_indices, Received.from_numpy(*serde.deserialize_equalized([burst.signal]))
        )
        failed_indices = self._harq_buffer.decode_blocks(block_indices) if burst.complete else []
        file = self._harq_buffer.assemble_file()
        if file is not None:
            self._harq_buffer = None
            if burst.push:
                self.installer.install_component_file(burst.push, file)
            else:
                self.installer.begin_update(file)
        return failed_indices


def _parse_gallery(chunk: GalleryChunk) -> Gallery:
    return Gallery(list(chunk.ids), np.frombuffer(chunk.embeddings, "<f4").reshape(len(chunk.ids), -1))
