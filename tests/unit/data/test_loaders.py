"""Directories, table files and labels as users have them."""

import csv
import io
import socket
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.errors import InputError
from semlink.evaluation.labels import open_dataset
from semlink.io.images import find_images
from semlink.tasks.registry import TASKS

SENTIMENT_INFO = {"kind": "sentiment", "labels": ["negative", "positive"]}


def write_files(directory, files):
    """Write text files from a dictionary, or PNG files from a list of names."""
    for name in files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(files, dict):
            (directory / name).write_bytes(files[name].encode())
        else:
            Image.new("RGB", (2, 2)).save(directory / name, "PNG")


def write_parquet(path, row_count):
    datasets.Dataset.from_dict({"text": [f"row {index}" for index in range(row_count)]}).to_parquet(path)


def load_dataset(source, task, split=None, **fields):
    return TaskDataset(DatasetSpec(source=str(source), split=split, **fields), TASKS[task])


@pytest.fixture
def network_requests(monkeypatch):
    """Block name resolution and connections, and record each attempt, since `datasets` swallows the errors."""
    attempts = []

    def block_request(*arguments, **options):
        attempts.append(arguments)
        raise OSError("the test blocks the network")

    monkeypatch.setattr(socket, "getaddrinfo", block_request)
    monkeypatch.setattr(socket.socket, "connect", block_request)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    return attempts


def test_images_are_found_by_suffix_or_content(tmp_path):
    names = ["A.JPG", "no-suffix", "scan.pgm", "trip/b.png", "upload.bin"]
    write_files(tmp_path, names)
    assert list(find_images(tmp_path)) == names


def test_linked_directories_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, ["data/a/1.png", "elsewhere/2.png"])
    (tmp_path / "data/a/batch").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert list(find_images(tmp_path / "data")) == ["a/1.png", "a/batch/2.png"]
    assert load_dataset(tmp_path / "data", "classification").get_labels() == ["a", "a"]


@pytest.mark.parametrize("read_directory", [find_images, lambda directory: load_dataset(directory, "image")])
def test_every_unused_file_is_reported(tmp_path, caplog, read_directory):
    write_files(tmp_path, ["a.png", ".hidden.png"])
    write_files(tmp_path, {"logs/cars.log": "BMW", "drawing.svg": "<svg/>"})
    (tmp_path / "gone.png").symlink_to("missing.png")
    assert len(read_directory(tmp_path)) == 1
    assert all(name in caplog.text for name in (".hidden.png", "logs/cars.log", "drawing.svg", "gone.png"))


def test_an_image_needs_a_class_only_if_the_task_needs_labels(tmp_path):
    write_files(tmp_path, ["a.png", "train/b.png"])
    assert len(load_dataset(tmp_path, "image")) == 2
    with pytest.raises(InputError, match=r"a\.png has no class"):
        load_dataset(tmp_path, "classification")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training", "testing"),
        ("Train", "val"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
        ("x/train", "x/eval"),
    ],
)
def test_split_directories_are_not_classes(tmp_path, train, test):
    write_files(tmp_path, [f"{train}/cat/1.png", f"{train}/dog/1.png", f"{test}/fox/1.png"])
    assert load_dataset(tmp_path, "classification").get_labels() == ["fox"]
    assert load_dataset(tmp_path, "classification", "train").get_labels() == ["cat", "dog"]


@pytest.mark.parametrize("labels", [["bullet train", "steam train"], ["test tube", "train"], ["invalid", "valid"]])
def test_classes_with_split_keywords_are_not_splits(tmp_path, labels):
    write_files(tmp_path, [f"{label}/1.png" for label in labels])
    assert load_dataset(tmp_path, "classification").get_labels() == labels


@pytest.mark.parametrize(
    "metadata",
    [
        {"metadata.csv": "file_name;label\r\nnight train.png;007\r\nsub\\b.heic;bus\r\n"},
        {"metadata.jsonl": '{"file_name":"night train.png","label":"007"}\n{"file_name":"sub/b.heic","label":"bus"}'},
    ],
)
def test_metadata_file_gives_all_its_rows(tmp_path, caplog, metadata):
    write_files(tmp_path, ["night train.png", "sub/b.heic", "unlisted.png"])
    write_files(tmp_path, metadata)
    assert [sample.label for sample in load_dataset(tmp_path, "classification")] == ["007", "bus"]
    assert "unlisted.png" in caplog.text


def test_metadata_files_keep_splits_and_masks(tmp_path):
    write_files(tmp_path, [f"{split}/{name}.png" for split in ("train", "test") for name in ("a", "mask")])
    write_files(
        tmp_path, {f"{split}/metadata.csv": "file_name,mask_file_name\na.png,mask.png" for split in ("train", "test")}
    )
    assert [sample.mask.size for sample in load_dataset(tmp_path, "segmentation")] == [(2, 2)]


def test_metadata_cannot_name_a_file_outside_the_directory(tmp_path):
    write_files(tmp_path, ["private.png"])
    write_files(tmp_path, {"data/metadata.csv": "file_name\n../private.png"})
    with pytest.raises(InputError, match=r"private\.png', which is not a file in"):
        load_dataset(tmp_path / "data", "image")


@pytest.mark.parametrize("name", ["parquet", "csv", "reviews"])
@pytest.mark.parametrize("card", ["", "---\nconfigs:\n- config_name: default\n  data_files: rows.parquet\n---\n"])
def test_directory_gives_only_its_own_rows(tmp_path, monkeypatch, network_requests, name, card):
    write_parquet(tmp_path / name / "rows.parquet", 3)
    write_parquet(tmp_path / "sibling" / "rows.parquet", 10)
    write_files(tmp_path / name, {f"{name}.py": "", "README.md": card})
    monkeypatch.chdir(tmp_path)
    assert len(load_dataset(name, "text")) == 3
    assert network_requests == []


@pytest.mark.parametrize("pattern", ["*.arrow", "dataset_info.json"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_cache_is_rebuilt(tmp_path, monkeypatch, pattern, fraction):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write_parquet(tmp_path / "a.parquet", 3)
    expected = load_dataset(tmp_path / "a.parquet", "text").get_texts()
    (path,) = (tmp_path / "cache").rglob(pattern)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert load_dataset(tmp_path / "a.parquet", "text").get_texts() == expected


def test_local_files_do_not_use_the_network(tmp_path, network_requests):
    write_parquet(tmp_path / "a[1].parquet", 1)
    write_files(tmp_path, {"a.jsonl": '{"text": "row 0"}', "a.csv": "text\nrow 0"})
    assert [load_dataset(path, "text").get_texts() for path in tmp_path.iterdir()] == [["row 0"]] * 3
    assert network_requests == []


@pytest.mark.parametrize("source", ["missing.parquet", "./missing", "data/missing", "a/b/c", "parquet", ""])
def test_missing_path_is_not_a_hub_id(tmp_path, monkeypatch, network_requests, source):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no such file or directory"):
        load_dataset(source, "text")
    assert network_requests == []


def test_card_with_remote_files_is_rejected(tmp_path, network_requests):
    card = "---\nconfigs:\n- config_name: default\n  data_files: https://example.invalid/a.csv\n---\n"
    write_files(tmp_path, {"README.md": card})
    with pytest.raises(InputError, match="remote data_files"):
        load_dataset(tmp_path, "text")
    assert network_requests == []


@pytest.mark.parametrize("split", ["train[:3]", "train[-25%:]", "validation+train[2:4]"])
def test_split_expressions_agree_with_datasets(tmp_path, split):
    write_parquet(tmp_path / "train-00000-of-00002.parquet", 5)
    write_parquet(tmp_path / "train-00001-of-00002.parquet", 4)
    write_parquet(tmp_path / "dev.parquet", 2)
    assert (
        load_dataset(tmp_path, "text", split).get_texts()
        == datasets.load_dataset(str(tmp_path), split=split)["text"][:]
    )


def test_table_outside_the_splits_is_reported(tmp_path, caplog):
    write_files(tmp_path, {"train.tsv": 'text\n"A" b', "extra.tsv": "text\nc"})
    assert load_dataset(tmp_path, "text").get_texts() == ['"A" b']
    assert "extra.tsv" in caplog.text


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Superb" is the word.', "Dull."],
        ['"It opens here.', "It goes on.", 'It ends here."'],
        ['"A whole quotation."', "Plain."],
        ['"Never closed', 'A 5" screen'],
    ],
)
def test_tsv_keeps_literal_quotes(tmp_path, texts, line_ending):
    write_files(tmp_path, {"a.tsv": line_ending.join(["text\tlabel", *(f"{text}\tx" for text in texts)])})
    assert load_dataset(tmp_path / "a.tsv", "sentiment").get_texts() == texts


@given(
    texts=st.lists(st.text('ab ,;"\n', min_size=1).map(lambda text: f"a{text}b"), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_writer_output_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, quoting=quoting)
    writer.writerows([("text", "label"), *((text, "x") for text in texts)])
    directory = tmp_path_factory.mktemp("table")
    write_files(directory, {"a.tsv": buffer.getvalue()})
    assert load_dataset(directory / "a.tsv", "sentiment").get_texts() == texts


def test_single_column_tsv_keeps_commas_and_quotes(tmp_path):
    texts = ["Well, no.", '"Superb" is the word.']
    write_files(tmp_path, {"a.tsv": "\n".join(["sentence", *texts])})
    assert load_dataset(tmp_path / "a.tsv", "text").get_texts() == texts


def test_ambiguous_quote_in_a_single_column_is_rejected(tmp_path):
    write_files(tmp_path, {"a.tsv": 'text\n"One.\nTwo."\n'})
    with pytest.raises(InputError, match=r"quote in .* spans several lines"):
        load_dataset(tmp_path / "a.tsv", "text")


@pytest.mark.parametrize(
    ("labels", "label_map"),
    [(("neg", "POS"), {}), (("0", "1"), {"0": "negative", "1": "positive"}), (("Bad", "pos"), {"bad": "negative"})],
)
def test_labels_are_mapped_to_the_model_labels(tmp_path, labels, label_map):
    write_files(tmp_path, {"a.csv": "text,label\na,{}\nb,{}".format(*labels)})
    dataset = open_dataset(DatasetSpec(source=str(tmp_path), label_map=label_map), "sentiment", SENTIMENT_INFO)
    assert [sample.label for sample in dataset] == ["negative", "positive"]


def test_unknown_labels_error_names_the_label_map_parameter(tmp_path):
    write_files(tmp_path, {"a.csv": "text,label\na,0\nb,1"})
    with pytest.raises(InputError) as error:
        open_dataset(DatasetSpec(source=str(tmp_path)), "sentiment", SENTIMENT_INFO)
    assert error.value.parameter == "label_map"


def test_label_map_rejects_a_label_that_the_data_lacks(tmp_path):
    write_files(tmp_path, {"a.csv": "text,label\na,0\nb,1"})
    with pytest.raises(InputError, match=r"label '2'.*include 0, 1"):
        open_dataset(DatasetSpec(source=str(tmp_path), label_map={"2": "positive"}), "sentiment", SENTIMENT_INFO)


@pytest.mark.parametrize("labels", ["ab" * 100, "aaab" * 50, "a" * 150 + "b" * 50, "abcde" * 40])
def test_sample_keeps_the_class_proportions(tmp_path, labels):
    write_files(tmp_path, {"a.csv": "text,label\n" + "\n".join(f"x,{label}" for label in labels)})
    expected = {label: count // 10 for label, count in Counter(labels).items()}
    assert Counter(load_dataset(tmp_path, "sentiment").sample_rows(20).get_labels()) == expected


def test_sample_does_not_alias_with_unlabeled_periodic_rows(tmp_path):
    write_files(tmp_path, {"a.txt": "question\nanswer\n" * 200})
    assert 70 < load_dataset(tmp_path, "text").sample_rows(200).get_texts().count("answer") < 130
