"""Tables in the formats that spreadsheets and editors write."""

import json

import datasets
import pytest
from PIL import Image

from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.errors import InputError
from semlink.tasks.registry import TASKS

EXPECTED_ROWS = [("good; very", "Positive"), ("bad, é", "negative")]


def open_table(path, task_name):
    return TaskDataset(DatasetSpec(source=str(path)), TASKS[task_name])


def read_labeled_texts(path):
    return [(sample.text, sample.label) for sample in open_table(path, "sentiment")]


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("a.csv", '\ufeffTEXT;Label\r\n\r\n"good; very";Positive\r\n;\r\nbad, é;negative\r\n'),
        ("a.tsv", "id\tsentence\tlabel\n1\tgood; very\tPositive\n2\tbad, é\t negative \n"),
        ("a.txt", "Reviews\n\ntext\tlabel\ngood; very\tPositive\nbad, é\tnegative"),
    ],
)
def test_delimited_file_yields_its_rows(tmp_path, filename, content):
    (tmp_path / filename).write_bytes(content.encode())
    assert read_labeled_texts(tmp_path / filename) == EXPECTED_ROWS


def test_parquet_file_yields_its_rows(tmp_path):
    table = datasets.Dataset.from_list([{"Text": text, "LABEL": label} for text, label in EXPECTED_ROWS])
    table.to_parquet(tmp_path / "a.parquet")
    assert read_labeled_texts(tmp_path / "a.parquet") == EXPECTED_ROWS


def test_plain_text_file_has_one_message_per_line(tmp_path):
    (tmp_path / "a.txt").write_bytes('\ufefftext\r\n\r\n"One, two; three\r\n'.encode())
    assert open_table(tmp_path / "a.txt", "text").get_texts() == ["text", '"One, two; three']


def test_single_column_is_not_split_at_separators(tmp_path):
    (tmp_path / "a.csv").write_text('text\nOne, two; three;\n"a ""b"""\n')
    assert open_table(tmp_path / "a.csv", "text").get_texts() == ["One, two; three;", 'a "b"']


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("words;mood\na;b", "no header.*text.*found words, mood"),
        ("message,type\nWhere?,question\nHere.,statement", "no header.*found message, type"),
        ("text;mood\na;b", "no label.*text, mood"),
    ],
)
def test_missing_csv_column_error_lists_the_columns(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        open_table(tmp_path / "a.csv", "sentiment")


def test_missing_parquet_column_error_lists_the_columns(data_directory):
    with pytest.raises(InputError, match=r"no image column.*found sentence, label"):
        open_table(data_directory / "sst2", "image")


def test_row_that_looks_like_a_header_is_not_taken_as_one(tmp_path):
    (tmp_path / "a.csv").write_text("review\nfirst one\nsecond\nQuestion\nlast\n")
    with pytest.raises(InputError, match="header or a row"):
        open_table(tmp_path / "a.csv", "text")


def test_title_of_several_lines_above_a_single_column_is_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("Film reviews\nExported in May\ntext\ngood\n")
    assert open_table(tmp_path / "a.csv", "text").get_texts() == ["good"]


def test_text_file_keeps_the_lines_above_one_that_looks_like_a_header(tmp_path):
    lines = ["one", "two", "Text, label", "third, x"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert open_table(tmp_path / "a.txt", "text").get_texts() == lines


@pytest.mark.parametrize("text", ["a\n\tb", "a" * 50_000], ids=["newline and tab", "long"])
def test_unusual_csv_cell_is_read(tmp_path, text):
    (tmp_path / "a.csv").write_text(f'text,label,notes\n"{text}",positive,{"n" * 200_000}\n')
    assert read_labeled_texts(tmp_path / "a.csv") == [(text, "positive")]


@pytest.mark.parametrize("labels", [["2024-01-01", "2024-01-02"], [1, 0.5], [1, "b"]], ids=str)
def test_json_lines_keep_their_values_as_written(tmp_path, labels):
    rows = [{"text": text, "label": label} for text, label in zip(["good", 42], labels, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_labeled_texts(tmp_path / "a.jsonl") == [("good", str(labels[0])), ("42", str(labels[1]))]


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"text": {"a": 1}}', '{"text": ["a"]}', '{"text": "a"}\n{"text": [1]}']
)
def test_json_lines_without_text_are_rejected(tmp_path, content):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=r"a\.jsonl"):
        open_table(tmp_path / "a.jsonl", "text")


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(directory / name)


def test_enclosing_directory_is_not_a_class(tmp_path):
    write_images(tmp_path, "archive/cat/a.png", "archive/dog/b.png")
    assert open_table(tmp_path, "classification").get_labels() == ["cat", "dog"]


@pytest.mark.parametrize("column", ["file_name", "File Name", "filename"])
def test_metadata_file_labels_its_images(tmp_path, column):
    write_images(tmp_path, "x/cafe\u0301.png")
    (tmp_path / "metadata.csv").write_text(f"{column},label,original_file_name\nx/caf\u00e9.png,cup,IMG_1.JPG\n")
    assert open_table(tmp_path, "classification").get_labels() == ["cup"]
