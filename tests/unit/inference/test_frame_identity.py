"""A frame names its task's digest, so it still decodes after another task is retrained."""

from dataclasses import replace

import pytest
import torch

from semlink.client.base import make_request
from semlink.errors import ConflictError
from semlink.inference.frame_files import read_frame, write_frame
from semlink.inference.receiver import Receiver
from semlink.models.checkpoint import load_model, save_model
from semlink.models.identity import RELEASED_DIGEST
from semlink.radio.signal import Received
from tests.helpers.inputs import INPUTS, SENTENCE


@pytest.fixture(scope="module")
def retrained_receiver(tmp_path_factory):
    """A receiver whose checkpoint differs from the shipped one in the task `sentiment` only."""
    model = load_model()
    with torch.no_grad():
        next(model.get_task("sentiment").parameters()).add_(1)
    path = tmp_path_factory.mktemp("retrained") / "model.safetensors"
    save_model(model, path)
    return Receiver(load_model(path))


def encode_frame(link, task_name):
    return link.encode(task_name, make_request(**INPUTS[task_name]))


def test_header_names_the_task_digest(link):
    assert encode_frame(link, "text").header.model == link.model.get_task_digest("text")


def test_response_names_the_checkpoint_digest(link):
    assert link.infer("text", SENTENCE)["model"]["base"] == link.model.digest


def test_stored_frame_of_an_unchanged_task_decodes(link, retrained_receiver, tmp_path):
    frame = encode_frame(link, "text")
    path = tmp_path / "frame.sigmf-meta"
    write_frame(path, frame.header, frame.symbols)
    assert retrained_receiver.model.digest != link.model.digest
    assert retrained_receiver.decode(*read_frame(path, None, 30)).result == {"text": SENTENCE}


def test_released_frame_of_an_unchanged_task_decodes(link, retrained_receiver):
    frame = encode_frame(link, "text")
    header = replace(frame.header, model=RELEASED_DIGEST)
    assert retrained_receiver.decode(header, Received.from_noiseless(frame.symbols)).result == {"text": SENTENCE}


@pytest.mark.parametrize("header_changes", [{}, {"model": RELEASED_DIGEST}], ids=["task digest", "released digest"])
def test_frame_of_a_changed_task_is_rejected(link, retrained_receiver, header_changes):
    frame = encode_frame(link, "sentiment")
    header = replace(frame.header, **header_changes)
    with pytest.raises(ConflictError, match=header.model) as raised:
        retrained_receiver.decode(header, Received.from_noiseless(frame.symbols))
    assert raised.value.code == "model_mismatch"


def test_frame_with_another_tasks_digest_is_rejected(link):
    frame = encode_frame(link, "text")
    header = replace(frame.header, model=link.model.get_task_digest("sentiment"))
    with pytest.raises(ConflictError):
        link.receiver.decode(header, Received.from_noiseless(frame.symbols))


def test_released_image_frame_decodes_with_the_released_codec(link):
    frame = encode_frame(link, "image-fast")
    received = Received.from_noiseless(frame.symbols)
    released_header = replace(frame.header, task="image", model=RELEASED_DIGEST)
    assert link.receiver.decode(released_header, received).result == link.receiver.decode(frame.header, received).result
