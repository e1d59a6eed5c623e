"""Recipes: the presets, single-task selection and the resume fingerprint."""

import numpy as np
import pytest

from semlink.tasks.registry import TASKS
from semlink.training.recipe import PRESETS_DIRECTORY, Recipe, read_recipe

PRESET_NAMES = sorted(path.stem for path in PRESETS_DIRECTORY.glob("*.toml"))


@pytest.mark.parametrize("preset_name", PRESET_NAMES)
def test_preset_has_only_registered_tasks(preset_name):
    assert set(read_recipe(preset_name).tasks) <= set(TASKS)


@pytest.mark.parametrize("preset_name", PRESET_NAMES)
def test_preset_width_is_divisible_by_head_count(preset_name):
    architecture = read_recipe(preset_name).architecture
    assert architecture.width % architecture.heads == 0


def test_shipped_recipe_matches_shipped_model(link):
    recipe = read_recipe("shipped")
    assert recipe.architecture == link.model.architecture
    assert set(recipe.tasks) == set(link.model.tasks)


def test_select_task_keeps_the_expected_batch_count():
    recipe = read_recipe("shipped")
    joint_stage = recipe.stages[2]
    rng = np.random.default_rng(0)
    frequency = np.mean(["vqa" in joint_stage.sample_tasks(rng) for _ in range(10_000)])
    stage = recipe.select_task("vqa").stages[0]
    assert stage.tasks == {"vqa": 1}
    assert stage.steps == pytest.approx(joint_stage.steps * frequency, rel=0.15)


def test_fingerprint_equals_the_released_one():
    """Stored training states resume only while this holds."""
    training_set = {"source": "s", "split": "t", "classes": [0, 2], "batch": 2, "share": 2, "crop": 8, "views": 1}
    stage = {"name": "a", "steps": 4, "tasks": {"image": 1}, "learning_rate": 1e-3, "decay": 0.5, "floors": [0.1, 0.2]}
    recipe = Recipe.model_validate(
        {
            "seed": 1,
            "architecture": {"width": 16, "heads": 1},
            "optimiser": "adamw",
            "channels": [{"share": 3, "snr_db": [0, 6], "settings": {"channel": "rayleigh", "rx_antennas": 2}}],
            "tasks": {"image": {"train": [training_set], "loss_weight": 2}},
            "stages": [stage],
        }
    )
    assert recipe.compute_fingerprint(0) == "e8d1a55816de07d7a8567dabd3485b42f10faf73afb2362b95b701769e45e6f9"


def test_selecting_image_keeps_the_stages_of_the_task_that_it_starts_from():
    stage_tasks = [name for stage in read_recipe("shipped").select_task("image").stages for name in stage.tasks]
    assert stage_tasks == sorted(stage_tasks, reverse=True)
    assert set(stage_tasks) == {"image-fast", "image"}


def test_selecting_image_from_a_joint_stage_trains_image():
    tasks = {name: {"train": [{"source": "s", "batch": 1}]} for name in ("image", "image-fast")}
    stage = {"name": "joint", "steps": 4, "tasks": dict.fromkeys(tasks, 1), "learning_rate": 1e-3}
    recipe = Recipe.model_validate({"tasks": tasks, "stages": [stage]})
    assert [stage.tasks for stage in recipe.select_task("image").stages] == [{"image": 1}]
