"""Encodes images into galleries, stores them, and replicates their embeddings to the receivers."""

import logging
import threading

from semlink.errors import ConflictError, InputError, NotFoundError
from semlink.inference.transmitter import Transmitter
from semlink.io.images import create_thumbnail, find_images
from semlink.protos.basestation_pb2 import GalleryChunk, Update
from semlink.runtime.backends import unload_graphs
from semlink.samples import GALLERY
from semlink.schemas.basestation import GalleryRow
from semlink.schemas.requests import SAMPLE_GALLERY
from semlink.serving.lifecycle import trim_heap
from semlink.utils.validation import check_name
from semlink_basestation.receiver_registry import ReceiverRegistry
from semlink_basestation.store import ImageRecord, Store

_IDLE_TIMEOUT_S = 10
_logger = logging.getLogger("semlink")


class GalleryManager:
    def __init__(self, store: Store, registry: ReceiverRegistry, encoder: Transmitter) -> None:
        self._store = store
        self._registry = registry
        self._encoder = encoder
        self._idle_timer = threading.Timer(_IDLE_TIMEOUT_S, self._unload_encoder)
        # Each limits memory to one decoded image.
        self._encoder_lock = threading.Lock()
        self._thumbnail_lock = threading.Lock()

    def prepare_galleries(self) -> None:
        """Encode again the images whose retrieval task has changed, and create the sample gallery."""
        if "retrieval" not in self._encoder.model.tasks:
            return
        for gallery, image_id in self._store.list_stale_images(self._encoder.model):
            try:
                self.add_images(gallery, {image_id: self._store.read_image(gallery, image_id)})
            except InputError as error:  # An earlier release accepted images that this one rejects.
                _logger.warning("an image of the gallery %s stays stored, but is not searched: %s", gallery, error)
        if SAMPLE_GALLERY not in self._store.count_images_by_gallery():
            images = {image_id: path.read_bytes() for image_id, path in find_images(GALLERY).items()}
            self.add_images(SAMPLE_GALLERY, images)
        self._idle_timer.cancel()
        self._unload_encoder()

    def close(self) -> None:
        self._idle_timer.cancel()

    def add_images(self, name: str, images_by_id: dict[str, bytes]) -> GalleryRow:
        """Add all of the images, or none."""
        check_name(name, "gallery")
        if "retrieval" not in self._encoder.model.tasks:
            raise ConflictError("this model has no retrieval task, so it has no galleries")
        with self._encoder_lock:
            self._restart_idle_timer()
            embeddings = [row.tobytes() for row in self._encoder.embed_images(images_by_id)]

        def write_images() -> Update:
            records = map(ImageRecord, images_by_id, embeddings, images_by_id.values(), strict=True)
            self._store.add_images(name, self._encoder.model.get_task_digest("retrieval"), records)
            return Update(gallery=GalleryChunk(name=name, ids=images_by_id, embeddings=b"".join(embeddings)))

        self._registry.apply_gallery_change(write_images)
        return self._describe_gallery(name)

    def list_image_ids(self, name: str) -> list[str]:
        image_ids = self._store.list_image_ids(name)
        if not image_ids:
            names = ", ".join(self._store.count_images_by_gallery())
            raise NotFoundError(f"unknown gallery {name[:80]!r}: the galleries are {names}", code="unknown_gallery")
        return image_ids

    def render_thumbnail(self, name: str, image_id: str) -> bytes:
        with self._thumbnail_lock:
            return create_thumbnail(self._store.read_image(name, image_id))

    def delete_images(self, name: str, image_id: str | None = None) -> GalleryRow:
        """Delete one image, or for None the whole gallery. Deleting the last image also deletes the gallery."""

        def write_deletion() -> Update:
            if self.list_image_ids(name) == [image_id] or image_id is None:
                self._store.delete_gallery(name)
                return Update(drop_gallery=name)
            self._store.delete_image(name, image_id)
            return Update(drop_photos=GalleryChunk(name=name, ids=[image_id]))

        self._registry.apply_gallery_change(write_deletion)
        return self._describe_gallery(name)

    def _describe_gallery(self, name: str) -> GalleryRow:
        return {"name": name, "photos": self._store.count_images_by_gallery().get(name, 0)}

    def _restart_idle_timer(self) -> None:
        self._idle_timer.cancel()
        self._idle_timer = threading.Timer(_IDLE_TIMEOUT_S, self._unload_encoder)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def _unload_encoder(self) -> None:
        """Images are added rarely, and the encoder is most of this service's memory."""
        with self._encoder_lock:
            unload_graphs(self._encoder.backbones)
            unload_graphs(self._encoder.model)
        trim_heap()
