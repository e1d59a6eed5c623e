"""Training `image` on top of `image-fast`, as the shipped recipe does."""

import tomllib

import datasets
import pytest
from PIL import Image

from semlink.errors import InputError
from semlink.io.tensor_file import pack_tensor_file, read_tensor_file
from semlink.models.checkpoint import SHIPPED_MODEL_PATH, load_model
from semlink.models.identity import RELEASED_DIGEST
from semlink.training.checkpoint import TrainerState
from semlink.training.recipe import Recipe
from semlink.training.trainer import Trainer
from tests.helpers.inputs import CAT, COFFEE

RECIPE = """
architecture = { width = 16, heads = 1, image_layers = 1, text_layers = 1, pixel_filters = [[1, 4], [1, 4]] }
tasks.image-fast = { train = [{ source = "photos", batch = 2, crop = 32 }] }
tasks.image = { options = { photo_codecs = true }, train = [{ source = "photos", batch = 1, crop = 192 }] }

[[stages]]
name = "nested"
steps = 2
tasks = { image-fast = 1 }
learning_rate = 1e-3

[[stages]]
name = "photos"
steps = 8
tasks = { image = 1 }
learning_rate = 1e-3
frozen = ["image", "text", "decoder", "image.codec"]
"""


def parse_recipe(text):
    return Recipe.model_validate(tomllib.loads(text))


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    images = [Image.open(path).resize((200, 200)) for path in (COFFEE, CAT)]
    datasets.Dataset.from_dict({"image": images}).to_parquet(directory / "photos" / "train.parquet")
    return directory


@pytest.fixture(scope="module")
def model(photo_directory, tmp_path_factory):
    return load_model(Trainer(parse_recipe(RECIPE), tmp_path_factory.mktemp("run"), photo_directory, None).train())


def test_a_frozen_module_keeps_the_weights_of_its_source_task(model):
    assert model.get_task("image").codec.head.weight.equal(model.get_task("image-fast").codec.head.weight)


def test_both_photo_codecs_are_trained(model):
    task = model.get_task("image")
    assert not task.layered_codec.detail_codec.head.weight.equal(task.codec.head.weight)
    assert task.adaptive_codec.networks.post_filter.output_convolution.weight.any()


def test_an_unknown_frozen_module_is_named(photo_directory, tmp_path):
    recipe = parse_recipe(RECIPE)
    recipe.stages[0].frozen = ["image-fast.filter"]
    with pytest.raises(InputError, match=r"'nested' freezes .*filter"):
        Trainer(recipe, tmp_path, photo_directory, None).train()


def test_a_run_from_the_released_shipped_model_still_resumes(photo_directory, tmp_path):
    tasks = {"image-fast": {"train": [{"source": "photos", "batch": 1, "crop": 32}]}}
    stage = {"name": "tuning", "steps": 1, "tasks": {"image-fast": 1}, "learning_rate": 1e-4}
    recipe = Recipe.model_validate({"tasks": tasks, "stages": [stage]})
    expected_digest = load_model(Trainer(recipe, tmp_path, photo_directory, None, SHIPPED_MODEL_PATH).train()).digest
    state, tensors, _ = read_tensor_file(tmp_path / "state.safetensors", TrainerState)
    state.init = RELEASED_DIGEST
    (tmp_path / "state.safetensors").write_bytes(pack_tensor_file(state, tensors))
    model_path = Trainer(recipe, tmp_path, photo_directory, None, SHIPPED_MODEL_PATH).train()
    assert load_model(model_path).digest == expected_digest
