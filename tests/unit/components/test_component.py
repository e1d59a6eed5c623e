"""Loading components: validation, the format 1 migration, and compatibility with retrained models."""

import pytest
import torch

from semlink import Link
from semlink.components.analog_delivery import demodulate_weights, modulate_weights
from semlink.components.component import Component, create_adapter
from semlink.components.deltas import dequantise
from semlink.components.file_format import list_shipped_components, pack_component, unpack_component
from semlink.errors import ConflictError, InputError
from semlink.models.checkpoint import SHIPPED_MODEL_PATH, load_model, save_model
from semlink.radio.signal import Received
from semlink.samples import FOLDER
from semlink.training.recipe import Recipe
from semlink.training.trainer import Trainer
from tests.helpers.inputs import INPUTS

SHIPPED_PATHS = list_shipped_components()
CLASSES_60_FILE = SHIPPED_PATHS["classes-60"].read_bytes()
CLASSES_60_METADATA = unpack_component(CLASSES_60_FILE).metadata
FORMAT_1_COMPONENTS = ["classes-100", "detection", "scene-dusk"]  # Those with renamed tensors.


@pytest.fixture(scope="module")
def upgraded_link():
    link = Link()
    link.install("classes-60")
    return link


@pytest.fixture(scope="module")
def task_digest_file(link):
    """classes-60, with the `base` that a new component gets."""
    metadata = CLASSES_60_METADATA.model_copy(update={"base": link.model.get_task_digest("classification")})
    return pack_component(metadata, Component(CLASSES_60_FILE, link.model).weights)


@pytest.fixture(scope="module", params=["model digest", "task digest"])
def classes_60_file(request, task_digest_file):
    return CLASSES_60_FILE if request.param == "model digest" else task_digest_file


@pytest.fixture(scope="module")
def model_with_retrained_image_task(link, data_directory, tmp_path_factory):
    stage = {"name": "image", "steps": 1, "tasks": {"image": 1}, "learning_rate": 0.1, "warmup_steps": 0}
    recipe = Recipe.model_validate(
        {
            "architecture": link.model.architecture,
            "tasks": {"image": {"train": [{"source": "cifar10", "batch": 2}]}},
            "stages": [stage | {"frozen": ["image", "text", "decoder"]}],
        }
    )
    trainer = Trainer(recipe, tmp_path_factory.mktemp("run"), data_directory, None, SHIPPED_MODEL_PATH)
    return load_model(trainer.train())


@pytest.fixture(scope="module")
def model_with_changed_classification_task(tmp_path_factory):
    model = load_model()
    model.get_task("classification").head.bias[0] += 1
    path = tmp_path_factory.mktemp("changed") / "model.safetensors"
    save_model(model, path)
    return load_model(path)


@pytest.fixture
def classes_51_path(link, tmp_path):
    metadata = CLASSES_60_METADATA.model_copy(update={"name": "classes-51", "labels": CLASSES_60_METADATA.labels[:51]})
    path = tmp_path / "classes-51.smc"
    path.write_bytes(
        pack_component(metadata, create_adapter(link.model, metadata).create_initial_weights(metadata.rank))
    )
    return path


def test_classes_60_appends_ten_labels(link, upgraded_link):
    base_labels = link.model.get_task("classification").labels
    labels = upgraded_link.receiver.components["classification"].labels
    assert len(base_labels) == 50
    assert len(labels) == 60
    assert labels[:50] == base_labels


def test_classes_60_predicts_a_new_class(upgraded_link):
    assert upgraded_link.infer("classification", image=FOLDER / "orange.png", seed=1)["result"]["label"] == "orange"


def test_classes_60_is_at_most_64_kb():
    assert len(CLASSES_60_FILE) <= 64_000


@pytest.mark.parametrize("task_name", sorted(INPUTS.keys() - {"classification"}))
def test_classes_60_does_not_change_other_tasks(link, upgraded_link, task_name):
    expected_result = link.infer(task_name, **INPUTS[task_name], seed=1)["result"]
    assert upgraded_link.infer(task_name, **INPUTS[task_name], seed=1)["result"] == expected_result


@pytest.mark.parametrize(
    ("metadata_overrides", "weight_overrides", "error_class", "message"),
    [
        ({"base": "sha256:0"}, {}, ConflictError, "sha256:0"),
        ({"reads": "detection"}, {}, ConflictError, "does not have that task"),
        ({}, {"head.bias": torch.full((60,), torch.nan)}, InputError, "NaN"),
        ({}, {"head.bias": torch.zeros(3)}, InputError, "do not match"),
        ({"provides": "text"}, {}, InputError, "cannot provide"),
    ],
)
def test_invalid_component_is_rejected(link, metadata_overrides, weight_overrides, error_class, message):
    weights = create_adapter(link.model, CLASSES_60_METADATA).create_initial_weights(CLASSES_60_METADATA.rank)
    file = pack_component(CLASSES_60_METADATA.model_copy(update=metadata_overrides), weights | weight_overrides)
    with pytest.raises(error_class, match=message):
        Component(file, link.model)


def test_install_that_removes_labels_is_rejected(upgraded_link, classes_51_path):
    with pytest.raises(ConflictError, match="lacks 9 labels") as error_info:
        upgraded_link.install(classes_51_path)
    assert error_info.value.code == "labels_lost"


def test_replace_allows_removing_labels(classes_51_path):
    link = Link()
    link.install("classes-60")
    link.install(classes_51_path, replace=True)
    assert len(link.receiver.components["classification"].labels) == 51


@pytest.mark.parametrize("name", FORMAT_1_COMPONENTS)
def test_format_1_component_keeps_its_bytes_and_digest(link, name):
    file = SHIPPED_PATHS[name].read_bytes()
    contents = unpack_component(file)
    component = Component(file, link.model)
    assert contents.metadata.format == 1
    assert contents.tensors.keys() - component.weights.keys() > {"steps"}
    assert component.file == file
    assert component.digest == contents.digest


@pytest.mark.parametrize("name", FORMAT_1_COMPONENTS)
def test_analog_symbols_of_format_1_names_demodulate_to_the_migrated_weights(link, name):
    file = SHIPPED_PATHS[name].read_bytes()
    metadata, stored_tensors, _ = unpack_component(file)
    symbols, scale = modulate_weights(dequantise(stored_tensors))
    shapes = create_adapter(link.model, metadata).get_weight_shapes(metadata.rank)
    weights = demodulate_weights(Received.from_noiseless(symbols), scale, shapes, min_snr_db=0)
    installed = Component(pack_component(metadata, weights), link.model)
    assert installed.metadata.format == 2
    torch.testing.assert_close(installed.weights, Component(file, link.model).weights)


def test_component_survives_retraining_of_another_task(link, model_with_retrained_image_task, classes_60_file):
    retrained_model = model_with_retrained_image_task
    assert retrained_model.get_task_digest("image") != link.model.get_task_digest("image")
    received = Received.from_noiseless(torch.randn(4, 64, dtype=torch.complex64))
    expected_logits = Component(classes_60_file, link.model).decode(link.model.core, received, 64, ())
    logits = Component(classes_60_file, retrained_model).decode(retrained_model.core, received, 64, ())
    torch.testing.assert_close(logits, expected_logits)


def test_component_is_rejected_after_its_task_changes(model_with_changed_classification_task, classes_60_file):
    with pytest.raises(ConflictError, match="classification") as error_info:
        Component(classes_60_file, model_with_changed_classification_task)
    assert error_info.value.code == "model_mismatch"
