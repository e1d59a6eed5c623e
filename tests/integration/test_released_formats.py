"""Files that commit 9bb62bb wrote still open, and give the same results. See tests/fixtures/v1/README.md."""

import base64
import io
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from semlink import Link
from semlink.cli import semlink as semlink_command
from semlink.inference.frame_files import read_frame
from semlink.models.checkpoint import load_model, save_model
from semlink_basestation.store import Store
from tests.helpers.inputs import FIXTURES_DIRECTORY
from tests.helpers.station_harness import LocalNetwork

FIXTURES = FIXTURES_DIRECTORY / "v1"
EXPECTED = json.loads((FIXTURES / "answers.json").read_text())
DELETED_MARKER = b"deleted-photo-marker"


@pytest.fixture(scope="module", autouse=True)
def eager_engine():
    """The recorded results are in float32, and a compiled engine may use bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEMLINK_ENGINE", "torch")
        patch.chdir(FIXTURES)
        yield


@pytest.fixture(scope="module", params=["shipped model", "another task retrained"])
def upgraded_network(request, eager_engine, tmp_path_factory):
    """The released state directory, served with the shipped model or with one in which only `image` differs."""
    model_path = None
    if request.param == "another task retrained":
        model = load_model()
        model.get_task("image").codec.head.bias.add_(1)
        model_path = tmp_path_factory.mktemp("retrained") / "model.safetensors"
        save_model(model, model_path)
    state = shutil.copytree(FIXTURES / "state", tmp_path_factory.mktemp("released") / "state")
    with LocalNetwork(Link(model_path).transmitter, state) as network:
        network.start_station()
        network.receiver = network.connect_receiver()
        yield network


def run_command(*arguments):
    result = CliRunner().invoke(semlink_command, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def decode_png(encoded):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))), dtype=int)


def assert_contains(actual, expected):
    """Compare JSON recursively. `actual` may have additional fields, and differ by float32 rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key == "image":
                np.testing.assert_allclose(decode_png(actual[key]), decode_png(value), rtol=0, atol=1)
            else:
                assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-3)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", EXPECTED["frames"])
def test_frame_decodes_to_the_same_result(name):
    arguments = ["decode", f"frames/{name}.sigmf-meta"]
    if name.endswith("sent"):
        arguments += ["--snr", "30"]
    if name.startswith("retrieval"):
        arguments += ["--gallery-folder", "inputs/gallery"]
    assert_contains(run_command(*arguments)["result"], EXPECTED["frames"][name]["result"])


def test_component_has_the_same_metadata():
    assert_contains(run_command("smc", "inspect", "textures.smc"), EXPECTED["component"]["inspect"])


def test_component_gives_the_same_result():
    response = run_command("decode", "frames/classification-received.sigmf-meta", "--component", "textures.smc")
    assert_contains(response["result"], EXPECTED["component"]["decode"]["result"])


def test_evaluation_writes_the_same_rows(tmp_path):
    run_command("eval", "sentiment", "--data", "inputs/reviews.csv", "--snr=-6,12", "--out", str(tmp_path))
    expected_rows = json.loads((FIXTURES / "results.json").read_text())
    for row in expected_rows:
        del row["versions"], row["model"]
    assert_contains(json.loads((tmp_path / "results.json").read_text()), expected_rows)


def test_receiver_needs_no_update_after_the_upgrade(upgraded_network):
    expected_rows = [
        row | {"base": upgraded_network.receiver.receiver.model.digest} for row in EXPECTED["state"]["receivers"]
    ]
    assert_contains(upgraded_network.http.get("/v1/receivers").json(), expected_rows)


def test_stored_gallery_is_not_encoded_again(upgraded_network):
    rows = upgraded_network.station.store._execute("SELECT DISTINCT encoder FROM photos WHERE gallery = 'mine'")
    assert rows == [(EXPECTED["state"]["receivers"][0]["base"],)]


@pytest.mark.parametrize("task", ["classification", "retrieval"])
def test_stored_component_and_gallery_give_the_same_result(upgraded_network, task):
    frame = read_frame(FIXTURES / "frames" / f"{task}-received.sigmf-meta", None, None)
    assert_contains(upgraded_network.receiver.decode(*frame), EXPECTED["state"][task])


def test_stored_component_is_delivered_to_a_new_replica(upgraded_network, tmp_path):
    replica = upgraded_network.connect_receiver(state=tmp_path)
    assert replica.receiver.components["classification"].file == (FIXTURES / "textures.smc").read_bytes()
    upgraded_network.disconnect_receiver(replica)


def test_stored_images_are_intact(upgraded_network):
    store = upgraded_network.station.store
    assert store.list_image_ids("mine") == EXPECTED["state"]["photo_ids"]
    for path in (FIXTURES / "inputs" / "gallery").iterdir():
        assert store.read_image("mine", path.name) == path.read_bytes()


def test_opening_the_store_erases_previously_deleted_images(tmp_path):
    path = Path(shutil.copy(FIXTURES / "state" / "basestation" / "store.sqlite", tmp_path))
    assert DELETED_MARKER in path.read_bytes()
    Store(path).close()
    assert list(tmp_path.iterdir()) == [path]
    assert DELETED_MARKER not in path.read_bytes()


def test_deleting_a_migrated_gallery_erases_its_images(tmp_path):
    path = Path(shutil.copy(FIXTURES / "state" / "basestation" / "store.sqlite", tmp_path))
    with closing(Store(path)) as store:
        store.delete_gallery("mine")
    content = path.read_bytes()
    for image_path in (FIXTURES / "inputs" / "gallery").iterdir():
        image = image_path.read_bytes()
        assert not any(image[start : start + 64] in content for start in range(0, len(image) - 64, 64))
