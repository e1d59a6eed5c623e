"""Format 1 model files and training states. The inputs are built from the released model file."""

import pytest
import torch
from torch import nn

from semlink.errors import InputError
from semlink.io.tensor_file import pack_tensor_file, read_tensor_file
from semlink.models.checkpoint import load_model, restore_model
from semlink.models.identity import RELEASED_DIGEST, RELEASED_TASK_DIGESTS
from semlink.models.unified import ModelMetadata
from semlink.tasks.labels import ClassificationTask
from semlink.tasks.registry import TASKS
from semlink.training.checkpoint import TrainerState, load_training_state
from tests.helpers.released_model import write_released_model


class LightingTask(ClassificationTask):
    """A plugin task. `hint` and `spread` are also format 1 attributes of other classes."""

    name = "lighting"

    def __init__(self, architecture, vocabulary):
        super().__init__(architecture, vocabulary)
        self.hint = nn.ModuleDict({"spread": nn.Linear(1, 1, bias=False)})


@pytest.fixture(scope="module")
def released_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "u-deepsc.safetensors"
    write_released_model(path)
    return path


@pytest.fixture(scope="module")
def released_file(released_path):
    return read_tensor_file(released_path, ModelMetadata)


def extract_task(released_file, task_name, new_name):
    """Return the metadata and tensors of a format 1 model whose only task is `task_name`, stored as `new_name`."""
    metadata, tensors, _ = released_file
    prefix = f"tasks.{task_name}."
    task_metadata = metadata.model_copy(update={"tasks": {new_name: metadata.tasks[task_name]}, "curves": {}})
    task_tensors = {
        name.replace(prefix, f"tasks.{new_name}."): tensor
        for name, tensor in tensors.items()
        if name.startswith(("core.", prefix))
    }
    return task_metadata, task_tensors


def test_the_shipped_model_holds_every_released_tensor_under_its_migrated_name(released_file):
    assert released_file.digest == RELEASED_DIGEST


def test_the_released_model_loads_with_its_own_image_codec(released_path):
    model = load_model(released_path)
    assert {name: model.get_task_digest(name) for name in model.tasks}.items() <= RELEASED_TASK_DIGESTS.items()
    assert model.get_task("image").count_symbols(1 / 16, (512, 768)) == (72250, 1478)


def test_a_user_trained_model_accepts_its_checkpoint_digest(released_file, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(pack_tensor_file(*extract_task(released_file, "sentiment", "sentiment")))
    assert load_model(path).is_compatible("sentiment", read_tensor_file(path, ModelMetadata).digest)


def test_a_plugin_task_migrates_only_its_inherited_attributes(released_file, monkeypatch):
    monkeypatch.setitem(TASKS, "lighting", LightingTask)
    metadata, tensors = extract_task(released_file, "classification", "lighting")
    tensors["tasks.lighting.hint.spread.weight"] = torch.tensor([[7.0]])
    task = restore_model(metadata, tensors, "the model").get_task("lighting")
    assert task.hint["spread"].weight.item() == 7
    assert torch.equal(task.pooled_encoder.feature_std, tensors["tasks.lighting.sender.spread"].float())


def test_an_unknown_tensor_is_reported(released_file):
    metadata, tensors = extract_task(released_file, "sentiment", "sentiment")
    tensors["tasks.sentiment.unknown.weight"] = torch.zeros(1)
    with pytest.raises(InputError, match=r"tasks\.sentiment\.unknown"):
        restore_model(metadata, tensors, "the model")


def test_a_training_state_keeps_its_weights_and_optimizer_moments(released_file, tmp_path):
    metadata, tensors = extract_task(released_file, "sentiment", "sentiment")
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    parameter_names = [name for name in tensors if name.endswith((".weight", ".bias", ".gates"))]
    # Each moment is a function of its parameter, so a moment that is assigned to another parameter is detected.
    moments = {f"optimiser/{name}/exp_avg": tensors[name] + 1 for name in parameter_names}
    state = TrainerState(format=1, model=metadata, recipe="", init="", stage=0, step=5)
    path = tmp_path / "state.safetensors"
    path.write_bytes(pack_tensor_file(state, tensors | moments))

    checkpoint = load_training_state(path)

    assert len(checkpoint.optimizer_state) == len(moments)
    for key, moment in checkpoint.optimizer_state.items():
        assert torch.equal(moment, checkpoint.model.get_parameter(key.removesuffix("/exp_avg")) + 1), key
