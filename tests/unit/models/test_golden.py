"""The shipped weights against their recorded results. After new weights, run this module to record them again."""

import base64
import json
from contextlib import nullcontext

import numpy as np
import pytest

from semlink import Link
from semlink.components.file_format import describe_component, list_shipped_components
from semlink.io.images import decode_image, decode_mask
from semlink.runtime.compile import eager_mode
from tests.helpers.assertions import compute_psnr, decode_result_image
from tests.helpers.inputs import FIXTURES_DIRECTORY, INPUTS

GOLDEN_PATH = FIXTURES_DIRECTORY / "golden.json"
TOLERANCE = 0.03


def summarize_result(link, task_name):
    """Return a result's strings and numbers. The numbers are scaled so that `TOLERANCE` covers different hardware."""
    match link.infer(task_name, **INPUTS[task_name], snr_db=6, seed=1)["result"]:
        case {"image": _} as result:
            original = decode_image(INPUTS[task_name]["image"].read_bytes())
            return [], [compute_psnr(decode_result_image(result), original) / 3]
        case {"mask": mask, "classes": classes}:
            class_indices = np.asarray(decode_mask(base64.b64decode(mask))).flatten()
            return classes, (np.bincount(class_indices, minlength=len(classes)) / len(class_indices)).tolist()
        case {"matches": [best_match, *_]}:
            return [best_match["id"]], [best_match["score"]]
        case {"label": label, "score": score} | {"answer": label, "score": score}:
            return [label], [score]
        case {"text": text}:
            return [text], []


def record_golden_results():
    link = Link()
    golden = {"model": link.model.digest}
    for task_name in INPUTS:
        strings, numbers = summarize_result(link, task_name)
        golden[task_name] = [strings, np.round(numbers, 3).tolist()]
    GOLDEN_PATH.write_text(json.dumps(golden).replace("]], ", "]],\n ") + "\n")


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN_PATH.read_text())


def test_the_golden_results_are_for_the_shipped_model(link, golden):
    assert link.model.digest == golden["model"]


@pytest.mark.parametrize("component_name", list_shipped_components())
def test_a_shipped_component_is_compatible_with_the_shipped_model(link, component_name):
    summary = describe_component(list_shipped_components()[component_name].read_bytes())
    assert link.model.is_compatible(summary["reads"], summary["base"])


@pytest.mark.parametrize("execution_mode", [nullcontext, eager_mode], ids=["compiled", "eager"])
@pytest.mark.parametrize("task_name", INPUTS)
def test_a_result_matches_the_golden_result(link, golden, task_name, execution_mode):
    with execution_mode():
        strings, numbers = summarize_result(link, task_name)
    expected_strings, expected_numbers = golden[task_name]
    assert strings == expected_strings
    assert numbers == pytest.approx(expected_numbers, abs=TOLERANCE)


def test_the_tolerance_detects_one_wrong_layer(golden):
    link = Link()
    layers = link.model.core.decoder.layers
    layers[0].load_state_dict(layers[-1].state_dict())
    with eager_mode():
        _, numbers = summarize_result(link, "image-fast")
    assert numbers != pytest.approx(golden["image-fast"][1], abs=TOLERANCE)


if __name__ == "__main__":
    record_golden_results()
