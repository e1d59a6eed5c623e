"""Filling, searching and deleting a gallery on a running link."""

import shutil
from contextlib import suppress

import httpx
import pytest
from PIL import Image

from semlink.errors import InputError, NotFoundError
from semlink.io.images import decode_image
from tests.helpers.assertions import compute_psnr
from tests.helpers.inputs import CAT, COFFEE
from tests.helpers.processes import run_cli, run_cli_json

CAT_ID = "pets/mia ü.JPG"
CUP_ID = "cup.jpg"


@pytest.fixture
def image_directory(client, tmp_path):
    """A directory with two images. The gallery "mine" is deleted after the test."""
    (tmp_path / "pets").mkdir()
    shutil.copy(CAT, tmp_path / CAT_ID)
    shutil.copy(COFFEE, tmp_path / CUP_ID)
    yield tmp_path
    with suppress(NotFoundError):
        client.delete_gallery("mine")


@pytest.fixture
def gallery(client, image_directory):
    client.add_gallery("mine", image_directory)
    return "mine"


def search_for_cat(client, gallery):
    return client.infer("retrieval", image=CAT, gallery=gallery)["result"]["matches"]


def test_gallery_added_by_the_cli_is_searchable(deployment, image_directory):
    row = run_cli_json("gallery", "add", "mine", image_directory, "--url", deployment.basestation_url)
    assert row == {"name": "mine", "photos": 2}
    response = run_cli_json("send", "retrieval", "--image", CAT, "--gallery", "mine", "--url", deployment.url)
    assert [match["id"] for match in response["result"]["matches"]] == [CAT_ID, CUP_ID]


def test_image_with_the_same_id_is_replaced(client, gallery, image_directory):
    shutil.copy(CAT, image_directory / CUP_ID)
    assert client.add_gallery(gallery, image_directory)["photos"] == 2
    scores = [match["score"] for match in search_for_cat(client, gallery)]
    assert len(scores) == 2
    assert min(scores) > 0.9


def test_invalid_image_leaves_the_gallery_unchanged(client, gallery, image_directory):
    shutil.copy(CAT, image_directory / "another.jpg")
    (image_directory / "broken.png").write_text("plain text")
    with pytest.raises(InputError, match=r"broken\.png") as raised:
        client.add_gallery(gallery, image_directory)
    assert raised.value.code == "not_an_image"
    assert client.photo_ids(gallery) == [CUP_ID, CAT_ID]


def test_thumbnail_is_the_downscaled_image(client, gallery):
    thumbnail = decode_image(client.thumbnail(gallery, CAT_ID))
    assert compute_psnr(thumbnail, Image.open(CAT).resize((192, 128))) > 30


@pytest.mark.usefixtures("gallery")
@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("mine", 401),
        ("mine/thumbnails/cup.jpg", 401),
        ("samples/thumbnails/cat.jpg", 200),
        ("samples/thumbnails/none", 404),
    ],
)
def test_only_the_sample_gallery_is_readable_without_the_token(deployment, path, expected_status):
    response = httpx.get(f"{deployment.basestation_url}/v1/galleries/{path}", trust_env=False)
    assert response.status_code == expected_status


def test_deleted_image_is_not_matched(deployment, client, gallery):
    assert run_cli("gallery", "delete", gallery, "--photo", CAT_ID, "--url", deployment.basestation_url).returncode == 0
    assert [match["id"] for match in search_for_cat(client, gallery)] == [CUP_ID]


def test_deleted_gallery_is_unknown(client, gallery):
    client.delete_gallery(gallery)
    with pytest.raises(NotFoundError) as raised:
        search_for_cat(client, gallery)
    assert raised.value.code == "unknown_gallery"
