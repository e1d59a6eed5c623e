import os
import shutil

import datasets
import hypothesis
import numpy as np
import pytest
from PIL import Image

import semlink
from semlink.serving.launcher import find_free_ports, launch_services
from tests.helpers.inputs import CAT, COFFEE, REVIEWS, ROW_COUNT

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    """Skip a test whose `requires_program` is not on PATH, or fail it when CI is set."""
    for marker in item.iter_markers("requires_program"):
        if not any(map(shutil.which, marker.args)):
            report = pytest.fail if os.environ.get("CI") else pytest.skip
            report(f"{' or '.join(marker.args)} is not on PATH")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory, pytestconfig):
    """Keep the tests away from the developer's own state, cache and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SEMLINK_") and name != "SEMLINK_BACKBONES"]:
            patch.delenv(name)
        for name in ("SEMLINK_STATE", "HF_DATASETS_CACHE"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name)))
        patch.setenv("no_proxy", "127.0.0.1," + os.environ.get("no_proxy", ""))
        # Workers and later runs share one cache, so that each graph is compiled once.
        patch.setenv("SEMLINK_CACHE", str(pytestconfig.cache.mkdir("semlink")))
        yield


@pytest.fixture(scope="session")
def link():
    return semlink.Link()


@pytest.fixture(scope="session")
def deployment(isolated_environment):
    """The four services, shared. A test that pushes or kills starts its own."""
    with launch_services(*find_free_ports(2)) as services:
        yield services


@pytest.fixture(scope="session")
def client(deployment):
    with semlink.Client(deployment.url, deployment.basestation_url) as http_client:
        yield http_client


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Small generated data sets, named as the training presets expect."""
    directory = tmp_path_factory.mktemp("data")
    originals = [Image.open(path) for path in (COFFEE, CAT)]
    corners = np.random.default_rng(0).integers(40, size=(ROW_COUNT, 2)).tolist()
    images = [originals[row % 2].resize((32, 32), box=(x, y, x + 400, y + 250)) for row, (x, y) in enumerate(corners)]
    masks = [image.convert("L").point(lambda value: value > 120) for image in images[:2]]
    reviews = REVIEWS * (ROW_COUNT // 4)
    labels = [0, 1] * (ROW_COUNT // 2)
    class_names = ["cup", *(f"class {index}" for index in range(1, 50)), "cat"]
    answers = ["cup", "cat"] * (ROW_COUNT // 2)

    def write_data_set(name, label_names=None, **columns):
        table = datasets.Dataset.from_dict(columns)
        if label_names:
            table = table.cast_column("label", datasets.ClassLabel(names=label_names))
        table.to_parquet(directory / name / "train.parquet")

    write_data_set("sst2", ["Negative", "Positive"], sentence=reviews, label=labels)
    write_data_set("europarl", text=[f"Item {row} is {review}." for row, review in enumerate(reviews)])
    write_data_set("pennfudan", image=images[:2], mask=masks)
    write_data_set("cifar10", img=images)
    write_data_set("cars196", ["cup", "cat"], image=images, label=labels)
    write_data_set("cifar100", class_names, img=images, label=[50 * label for label in labels])
    write_data_set("vqa", image=images, question=["What is it?"] * ROW_COUNT, multiple_choice_answer=answers)
    return directory
