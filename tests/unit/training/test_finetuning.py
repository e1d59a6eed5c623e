"""Custom components from images and from sentences, and the selection of a split."""

import itertools
import shutil

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from semlink import Link
from semlink.components.splitting import plot_splits, sweep_splits
from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.errors import InputError
from semlink.radio.signal import Received, normalize_power
from semlink.samples import GALLERY
from semlink.tasks.registry import TASKS
from semlink.training.components.factory import create_fine_tuner
from tests.helpers.inputs import CAT, COFFEE
from tests.helpers.processes import run_cli_json

NOUNS_BY_TOPIC = {
    "Food": ["soup", "bread", "pasta", "salad", "cheese"],
    "Sport": ["tennis match", "football game", "marathon", "goalkeeper", "hockey team"],
}
TEMPLATES = ["I liked the {}.", "Where is the {}?", "The {} was late, again.", "Tell me about the {}."]
MAX_BYTES = 20_000


def create_tuner(link, data_path):
    return create_fine_tuner("mine", link.model, DatasetSpec(source=str(data_path)), link.transmitter.backbones)


@pytest.fixture(scope="module")
def topics_path(tmp_path_factory):
    rows = [
        f'"{template.format(noun)}";{topic}'
        for topic, nouns in NOUNS_BY_TOPIC.items()
        for noun, template in itertools.product(nouns, TEMPLATES)
    ]
    path = tmp_path_factory.mktemp("topics") / "topics.csv"
    path.write_text("\r\n".join(["My sentences;", "", "Text;Label", *rows, ";"]), "utf-8-sig")
    return path


@pytest.fixture(scope="module")
def topic_tuner(link, topics_path):
    return create_tuner(link, topics_path)


@pytest.fixture(scope="module")
def topic_build_report(topics_path, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("topic") / "topic.smc"
    return run_cli_json("smc", "build", "Topic", "--data", topics_path, "--steps", 150, "--out", output_path)


@pytest.fixture(scope="module")
def image_build_report(tmp_path_factory):
    image_directory = tmp_path_factory.mktemp("images")
    for label in ("bricks", "cat"):
        (image_directory / label).mkdir()
        image = Image.open(GALLERY / f"{label}.jpg")
        for index in range(5):
            suffix = "avif" if index == 0 else "jpg"
            image.crop((20 * index, 0, 20 * index + 200, 250)).save(image_directory / label / f"{index}.{suffix}")
    output_path = tmp_path_factory.mktemp("component") / "mine.smc"
    return run_cli_json("smc", "build", "mine", "--data", image_directory, "--steps", 150, "--out", output_path)


@pytest.fixture(scope="module")
def split_report(topic_tuner):
    def build_component(split):
        component = topic_tuner.build_component(2, noise_weight=0, split=split)
        return component.adapter, len(component.file)

    return sweep_splits(topic_tuner, topic_tuner.retrain(2), build_component, threshold=0, max_bytes=MAX_BYTES)


def test_image_directory_adds_classes(image_build_report):
    assert image_build_report["labels"][50:] == ["bricks", "cat"]
    assert image_build_report["held_out"]["n"] == 2
    assert image_build_report["held_out"]["accuracy"] == 1


def test_component_predicts_new_classes_and_base_classes_absent_from_its_data(image_build_report):
    link = Link()
    link.install(image_build_report["file"])
    assert link.infer("classification", image=CAT, seed=1)["result"]["label"] == "cat"
    assert link.infer("classification", image=COFFEE, seed=1)["result"]["label"] == "cup"


def test_one_outlier_does_not_replace_a_base_class(link, tmp_path):
    image_names = {"Cup/0": "grass", "bricks/0": "bricks", "bricks/1": "bricks", "bricks/2": "bricks"}
    for relative_path, image_name in image_names.items():
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        shutil.copy(GALLERY / f"{image_name}.jpg", tmp_path / f"{relative_path}.jpg")
    component = create_tuner(link, tmp_path).build_component(60, noise_weight=0)
    task = component.base_task
    cup_index = task.labels.index("cup")
    cup_symbols = normalize_power(task.sample_class_symbols(task.class_means[[cup_index] * 100]))
    predictions = component.decode(link.model.core, Received.from_noiseless(cup_symbols), 128, ()).argmax(1)
    assert (predictions == cup_index).float().mean() > 0.7


@pytest.mark.parametrize(
    ("relative_paths", "expected_labels"),
    [(["bus/a", "train/steam/a"], ["bus", "train"]), (["Train/x/a", "Train/y/a", "Test/z/a"], ["x", "y"])],
)
def test_train_directory_is_a_split_only_beside_other_splits(tmp_path, relative_paths, expected_labels):
    for relative_path in relative_paths:
        (tmp_path / relative_path).parent.mkdir(parents=True)
        (tmp_path / f"{relative_path}.heic").touch()
    assert TaskDataset(DatasetSpec(source=str(tmp_path)), TASKS["classification"]).get_labels() == expected_labels


def test_csv_creates_a_new_task(topic_build_report):
    assert topic_build_report["provides"] == "topic"
    assert topic_build_report["labels"] == ["Food", "Sport"]
    assert topic_build_report["held_out"]["n"] == 8
    assert topic_build_report["held_out"]["accuracy"] > 0.8


def test_new_task_can_be_evaluated(topic_build_report, topics_path):
    (row,) = run_cli_json("eval", "topic", "--data", topics_path, "--component", topic_build_report["file"])
    assert row["symbols"] == 64
    assert row["n"] == 40
    assert row["value"] > 0.8


def test_component_base_is_the_digest_of_the_task_that_it_reads(link, topic_build_report):
    assert topic_build_report["base"] == link.model.get_task_digest("sentiment")


def test_build_is_deterministic_and_restores_the_global_rng_state(topic_tuner):
    first_component = topic_tuner.build_component(2, noise_weight=0.2)
    torch.rand(1)
    expected_state = torch.get_rng_state()
    assert topic_tuner.build_component(2, noise_weight=0.2).digest == first_component.digest
    assert torch.equal(torch.get_rng_state(), expected_state)


@pytest.mark.parametrize(
    ("csv_text", "message"),
    [
        ("words,class\na,b\n", "no header that names"),
        ("text\na\n", "no label column"),
        ("text,label\na,\n", "line 2.*no label"),
        ("text,label\nwell, well,a\n", "line 2.*more cells"),
        ('text,label\n"open,a\nb,c\n', "quotes"),
        ("text,label\na,x\nb,x\nc,X\n", "two classes"),
        ("text,label\na,x\nb,x\nc,x\nd,y\n", "'y' has 1 examples"),
    ],
)
def test_invalid_csv_is_rejected_with_its_cause(link, tmp_path, csv_text, message):
    (tmp_path / "data.csv").write_text(csv_text)
    with pytest.raises(InputError, match=message):
        create_tuner(link, tmp_path / "data.csv")


def test_max_bytes_selects_the_earliest_split_that_fits(split_report):
    sizes = [row["bytes"] for row in split_report["splits"]]
    selected_split = split_report["chosen"]
    assert sizes[selected_split - 1] > MAX_BYTES >= sizes[selected_split]


def test_split_plot_shows_the_report(split_report, tmp_path, monkeypatch):
    figures = []
    save_figure = Figure.savefig

    def record_and_save(figure, path):
        figures.append(figure)
        save_figure(figure, path)

    monkeypatch.setattr(Figure, "savefig", record_and_save)
    plot_splits(split_report, tmp_path / "plot.png")
    similarities, sizes_kb, accuracies = (list(axes.lines[0].get_ydata()) for axes in figures[0].axes)
    rows = split_report["splits"]
    assert similarities == [row["svcca"]["first"] for row in rows]
    assert sizes_kb == [row["bytes"] / 1000 for row in rows]
    assert accuracies == [row["held_out"]["accuracy"] for row in rows]
    assert Image.open(tmp_path / "plot.png").width > 1000
