"""The masks and boxes of the shipped tasks and components, and of a newly built detector."""

import base64

import numpy as np
import pytest
import torch
from PIL import Image

from semlink import Link
from semlink.io.images import decode_mask
from semlink.training.components import dense as dense_module
from semlink.training.components.factory import create_fine_tuner
from tests.helpers.inputs import INPUTS, PERSON


def decode_result_mask(result):
    return np.asarray(decode_mask(base64.b64decode(result["mask"])))


@pytest.fixture(scope="module")
def extended_link():
    link = Link()
    link.install("detection")
    link.install("scene-dusk")
    return link


@pytest.fixture(scope="module")
def trained_detector(link, write_dataset):
    """A fine-tuner, and the component that it built from five copies of one annotated image."""
    spec = write_dataset(image=[Image.open(PERSON).resize((100, 80))] * 5, boxes=[[[5, 10, 55, 75]]] * 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_module, "MAX_VIEW_COUNT", 1)
        patch.setattr(dense_module, "BATCH_SIZE", 2)
        fine_tuner = create_fine_tuner("custom", link.model, spec, link.transmitter.backbones)
        return fine_tuner, fine_tuner.build_component(80, noise_weight=0)


@pytest.mark.parametrize("task_name", INPUTS)
def test_dense_components_leave_base_tasks_unchanged(link, extended_link, task_name):
    expected = link.infer(task_name, **INPUTS[task_name], seed=1)["result"]
    assert extended_link.infer(task_name, **INPUTS[task_name], seed=1)["result"] == expected


def test_segmentation_mask_covers_the_person(link):
    width, height = Image.open(PERSON).size
    result = link.infer("segmentation", image=PERSON, seed=1)["result"]
    mask = decode_result_mask(result)
    assert result["classes"] == ["background", "person"]
    assert mask.shape == (height, width)
    assert mask[height // 2, width // 4] == 1
    assert mask[height // 10, width * 9 // 10] == 0


def test_detection_box_contains_the_person(extended_link):
    width, height = Image.open(PERSON).size
    x0, y0, x1, y1 = extended_link.infer("detection", image=PERSON, seed=1)["result"]["boxes"][0]["box"]
    assert x0 < width / 4 < x1 < width * 0.9
    assert y0 < height / 2 < y1


def test_blank_image_has_no_detections(extended_link):
    assert extended_link.infer("detection", image=Image.new("RGB", (1, 1)), seed=1)["result"] == {"boxes": []}


def test_domain_component_changes_the_mask_but_not_the_classes(extended_link):
    base_result = extended_link.infer("scene", image=PERSON, seed=1)["result"]
    dusk_result = extended_link.infer("scene-dusk", image=PERSON, seed=1)["result"]
    assert dusk_result["classes"] == base_result["classes"]
    assert 0.5 < (decode_result_mask(dusk_result) == decode_result_mask(base_result)).mean() < 1


def test_boxes_build_a_new_task_on_segmentation_symbols(trained_detector):
    _, component = trained_detector
    assert component.metadata.reads == "segmentation"
    assert component.metadata.provides == "custom"


def test_detector_fits_its_training_image(trained_detector):
    fine_tuner, component = trained_detector
    with torch.no_grad():
        assert fine_tuner.score(component.adapter)["ap50"] == 1


def test_detector_trained_without_weight_noise_needs_a_higher_snr(trained_detector):
    _, component = trained_detector
    assert component.metadata.min_snr_db > 2
