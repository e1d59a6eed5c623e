"""The memory-mapped copy of the weights."""

import hashlib

import pytest
import torch

from semlink.models.checkpoint import load_model
from semlink.models.loading import load_compiled_model
from semlink.settings import Settings
from tests.helpers.cache_corruption import CORRUPTIONS, invert_middle_byte


@pytest.fixture
def settings(tmp_path):
    return Settings(cache=tmp_path, engine="openvino")


def test_mapped_weights_equal_the_model_file(link):
    torch.testing.assert_close(link.model.state_dict(), load_model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("corrupt_weights", [CORRUPTIONS["half"], invert_middle_byte], ids=["half", "one byte"])
def test_corrupt_mapped_weights_are_rebuilt(settings, corrupt_weights):
    load_compiled_model(settings)
    (path,) = settings.cache.rglob("float32.safetensors")
    expected = hashlib.sha256(path.read_bytes()).digest()
    corrupt_weights(path)
    load_compiled_model(settings)
    assert hashlib.sha256(path.read_bytes()).digest() == expected
