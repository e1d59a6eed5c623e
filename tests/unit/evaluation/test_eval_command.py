"""The options and output of `semlink eval`."""

import json
from itertools import product

import pytest

from semlink.cli.eval import parse_snrs
from semlink.errors import InputError
from semlink.schemas.evaluation import EvalRow
from tests.helpers.processes import run_cli_json


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("eval")


@pytest.fixture(scope="module")
def rows(output_directory):
    data_path = output_directory / "reviews.csv"
    data_path.write_text("Review;Mood\na wonderful , moving film;POSITIVE\nan awful film;Bad\n")
    column_options = ["--column", "text=review", "--column", "label=Mood", "--map-label", "bad=negative"]
    sweep_options = ["--snr=-6:38:44", "--rate", "1,8", "--channel", "awgn,Rician"]
    return run_cli_json(
        "eval", "sentiment", "--data", data_path, *column_options, *sweep_options, "--out", output_directory
    )


def test_rows_cover_the_product_of_rates_channels_and_snrs(rows):
    points = [(row["symbols"], row["channel"], row["snr_db"]) for row in rows]
    assert points == list(product([1, 8], ["awgn", "rician"], [-6, 38]))


def test_column_and_label_maps_are_applied(rows):
    assert rows[-1]["value"] == 1


def test_small_data_set_gets_five_draws(rows):
    assert rows[-1]["draws"] == 5


def test_rows_have_the_required_fields_of_the_schema(rows):
    assert {frozenset(row) for row in rows} == {EvalRow.__required_keys__}


def test_results_file_holds_the_printed_rows(rows, output_directory):
    assert json.loads((output_directory / "results.json").read_text()) == [row | {"format": 1} for row in rows]


def test_snr_list_mixes_ranges_and_values():
    assert parse_snrs("-6:0:3,0.5") == [-6, -3, 0, 0.5]


def test_snr_range_with_zero_step_is_rejected():
    with pytest.raises(InputError, match="0:5:0"):
        parse_snrs("0:5:0")
