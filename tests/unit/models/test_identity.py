"""A task's digest covers exactly the tensors and settings that the task runs."""

import copy

import pytest
import torch

from semlink.errors import NotFoundError
from semlink.layers.shared import DECODER_LAYER_COUNT, Architecture, Core
from semlink.models.checkpoint import load_model, save_model
from semlink.models.identity import RELEASED_DIGEST, RELEASED_TASK_DIGESTS, compute_task_digest
from semlink.models.unified import ModelMetadata, UnifiedModel
from semlink.runtime.compile import eager_mode
from semlink.tasks.labels import ClassificationTask
from tests.helpers.inputs import INPUTS

SHARED_MODULE_NAMES = [
    "image",
    "text",
    "decoder.channel_decoder",
    *(f"decoder.layers.{index}" for index in range(DECODER_LAYER_COUNT)),
]
VOCABULARY = {"labels": ["day", "night"]}


class RenamedTask(ClassificationTask):
    name = "renamed"


class LowResolutionTask(ClassificationTask):
    photo_side = 56


@pytest.fixture(scope="module")
def shipped_model():
    return load_model()


@pytest.fixture
def model(shipped_model):
    return copy.deepcopy(shipped_model).eval()


@pytest.fixture(scope="module")
def modules_run_by_task(link):
    """Record, with forward hooks, which shared modules each task calls in a request."""
    calls = {task_name: set() for task_name in INPUTS}
    for task_name, inputs in INPUTS.items():
        handles = [
            link.model.core.get_submodule(name).register_forward_hook(
                lambda *_, names=calls[task_name], name=name: names.add(name)
            )
            for name in SHARED_MODULE_NAMES
        ]
        with eager_mode():
            link.infer(task_name, **inputs, snr_db=0, seed=1)
        for handle in handles:
            handle.remove()
    return calls


def get_task_digests(model):
    return {task_name: model.get_task_digest(task_name) for task_name in model.tasks}


def find_changed_tasks(model, original_model):
    return {name for name, digest in get_task_digests(original_model).items() if model.get_task_digest(name) != digest}


@torch.no_grad()
def perturb_weights(module):
    next(module.parameters()).view(-1)[0] += 1


def compute_seeded_digest(task_class=ClassificationTask, vocabulary=VOCABULARY, heads=4):
    architecture = Architecture(width=16, heads=heads)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return compute_task_digest(task_class(architecture, vocabulary), Core(architecture))


@pytest.mark.parametrize("task_name", INPUTS)
def test_changing_a_task_changes_only_its_digest(model, shipped_model, task_name):
    perturb_weights(model.get_task(task_name))
    assert find_changed_tasks(model, shipped_model) == {task_name}


@pytest.mark.parametrize("module_name", SHARED_MODULE_NAMES)
def test_a_shared_module_changes_the_digests_of_exactly_the_tasks_that_run_it(
    model, shipped_model, modules_run_by_task, module_name
):
    perturb_weights(model.core.get_submodule(module_name))
    expected = {task_name for task_name, names in modules_run_by_task.items() if module_name in names}
    assert find_changed_tasks(model, shipped_model) == expected


def test_adding_a_task_changes_no_other_digest(model, shipped_model):
    model.add_task("detection", {})
    assert find_changed_tasks(model, shipped_model) == set()


def test_a_task_digest_is_independent_of_storage_precision(tmp_path):
    model = UnifiedModel(ModelMetadata(architecture=Architecture(width=16), tasks={"sentiment": VOCABULARY}))
    save_model(model, tmp_path / "model")
    assert get_task_digests(load_model(tmp_path / "model")) == get_task_digests(model)


def test_a_task_digest_is_independent_of_the_task_name():
    assert compute_seeded_digest(RenamedTask) == compute_seeded_digest()


@pytest.mark.parametrize(
    "change",
    [{"task_class": LowResolutionTask}, {"vocabulary": {"labels": ["night", "day"]}}, {"heads": 2}],
    ids=["side", "labels", "heads"],
)
def test_a_setting_changes_the_task_digest(change):
    assert compute_seeded_digest(**change) != compute_seeded_digest()


def test_training_invalidates_cached_digests(model):
    original_digest = model.get_task_digest("sentiment")
    perturb_weights(model.train().get_task("sentiment"))
    assert model.eval().get_task_digest("sentiment") != original_digest


def test_the_shipped_tasks_except_image_have_their_released_digests(shipped_model):
    digests = get_task_digests(shipped_model)
    assert {name for name in RELEASED_TASK_DIGESTS if digests[name] != RELEASED_TASK_DIGESTS[name]} == {"image"}


def test_the_released_digest_is_accepted_only_for_unchanged_tasks(model, tmp_path):
    perturb_weights(model.get_task("vqa"))
    save_model(model, tmp_path / "model")
    retrained_model = load_model(tmp_path / "model")
    assert {name for name in INPUTS if not retrained_model.is_compatible(name, RELEASED_DIGEST)} == {"image", "vqa"}


def test_the_released_digest_is_rejected_for_a_task_modified_after_loading(model):
    perturb_weights(model.get_task("vqa"))
    assert not model.is_compatible("vqa", RELEASED_DIGEST)


def test_a_task_accepts_its_digest(shipped_model):
    assert shipped_model.is_compatible("scene", shipped_model.get_task_digest("scene"))


def test_a_task_rejects_the_digest_of_another_task(shipped_model):
    assert not shipped_model.is_compatible("scene", shipped_model.get_task_digest("segmentation"))


def test_a_model_that_was_never_saved_rejects_an_empty_digest():
    model = UnifiedModel(ModelMetadata(architecture=Architecture(width=16), tasks={"sentiment": VOCABULARY}))
    assert not model.is_compatible("sentiment", "")


def test_a_missing_task_is_incompatible(shipped_model):
    assert not shipped_model.is_compatible("detection", shipped_model.digest)


def test_a_missing_task_has_no_digest(shipped_model):
    with pytest.raises(NotFoundError, match="detection"):
        shipped_model.get_task_digest("detection")
