"""Saving and loading model files."""

import pytest
import torch

from semlink.errors import InputError
from semlink.io.tensor_file import VersionedMetadata, pack_tensor_file, read_tensor_file, unpack_tensor_file
from semlink.models.checkpoint import SHIPPED_MODEL_PATH, load_model, save_model
from semlink.models.unified import ModelMetadata


@pytest.fixture(scope="module")
def saved_path(link, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "model.safetensors"
    save_model(link.model, path)
    return path


def test_a_model_is_saved_in_format_2(saved_path):
    assert read_tensor_file(saved_path, ModelMetadata).metadata.format == 2


def test_saving_a_loaded_model_preserves_its_tensors(link, saved_path):
    torch.testing.assert_close(load_model(saved_path).state_dict(), link.model.state_dict(), rtol=0, atol=0)


def test_saving_a_loaded_model_in_the_same_format_preserves_its_digest(saved_path, tmp_path):
    model = load_model(saved_path)
    save_model(model, tmp_path / "copy")
    assert load_model(tmp_path / "copy").digest == model.digest


@pytest.mark.parametrize(
    ("modify_data", "expected_code"),
    [
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "corrupt_file"),
        (lambda data: data[:-100], "corrupt_file"),
        (lambda data: data.replace(b'format\\":2', b'format\\":3', 1), "unsupported_format"),
        (lambda _: SHIPPED_MODEL_PATH.with_name("classes-60.smc").read_bytes(), "wrong_file_type"),
    ],
    ids=["flipped bit", "truncated", "newer format", "component"],
)
def test_an_invalid_model_file_is_rejected(tmp_path, modify_data, expected_code):
    path = tmp_path / "invalid.safetensors"
    path.write_bytes(modify_data(SHIPPED_MODEL_PATH.read_bytes()))
    with pytest.raises(InputError, match=path.name) as error_info:
        load_model(path)
    assert error_info.value.code == expected_code


def test_the_format_version_is_per_file_type():
    with pytest.raises(InputError, match="format 2") as error_info:
        unpack_tensor_file(pack_tensor_file(VersionedMetadata(format=2), {}), VersionedMetadata, "the file")
    assert error_info.value.code == "unsupported_format"
