"""The scheme `semantic` on a running link, with one HTTP request per message."""

import base64
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from semlink.client.http import Client
from semlink.data.dataset import TaskDataset
from semlink.evaluation.context import Chunk
from semlink.evaluation.schemes.base import Scheme, TransmissionOutcome, TransmitFunction
from semlink.io.images import decode_image, decode_mask, encode_png
from semlink.radio.settings import ChannelSettings
from semlink.schemas.evaluation import SchemeMetadata
from semlink.tasks.base import Result

_IMAGE_DECODERS = {"image": decode_image, "mask": decode_mask}


class RemoteScheme(Scheme):
    """Its metadata is the model and components of the last response."""

    is_resumable = False

    def __init__(self, client: Client, task_name: str, receiver_name: str | None, gallery_name: str | None) -> None:
        self._client = client
        self._task_name = task_name
        self._receiver_name = receiver_name
        self._gallery_name = gallery_name
        self._metadata: SchemeMetadata = {}

    def encode(self, chunk: Chunk, rate: float) -> TransmitFunction:
        images = [None if sample.image is None else encode_png(sample.image) for sample in chunk.samples]

        def transmit(settings: ChannelSettings, seeds: list[int]) -> Iterator[TransmissionOutcome]:
            for sample, image, seed in zip(chunk.samples, images, seeds, strict=True):
                response = self._client.infer(
                    self._task_name,
                    sample.text or None,
                    image,
                    seed=seed,
                    rate=rate,
                    receiver=self._receiver_name,
                    gallery=self._gallery_name,
                    **settings.dump_effective(),
                )
                self._metadata = {"model": response["model"]["base"], "components": response["model"]["components"]}
                symbol_counts = response["link"]["symbols"]
                yield TransmissionOutcome(
                    result=_decode_result_images(dict(response["result"])),
                    symbol_count=symbol_counts["payload"] + symbol_counts["side"],
                )

        return transmit

    def get_metadata(self) -> SchemeMetadata:
        return self._metadata


@contextmanager
def create_temporary_gallery(client: Client, dataset: TaskDataset) -> Iterator[str]:
    """Upload the data set's images to the base station, yield the gallery's name, and delete it on exit."""
    gallery_name = f"eval-{uuid.uuid4().hex}"
    samples = tqdm(dataset, "gallery", leave=False, unit="row", disable=None)
    try:
        client.add_photos(gallery_name, ((sample.id, encode_png(sample.get_image())) for sample in samples))
        yield gallery_name
    finally:
        if any(gallery["name"] == gallery_name for gallery in client.galleries()):
            client.delete_gallery(gallery_name)


def _decode_result_images(result: Result) -> Result:
    images = {key: decode(base64.b64decode(result[key])) for key, decode in _IMAGE_DECODERS.items() if key in result}
    return result | images
