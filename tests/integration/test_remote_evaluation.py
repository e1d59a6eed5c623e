"""Evaluation over HTTP gives the same rows as evaluation in-process."""

from functools import cache

import pytest

from semlink.data.dataset import DatasetSpec
from semlink.evaluation.experiment import Experiment
from semlink.radio.settings import ChannelSettings
from semlink.settings import read_settings
from tests.helpers.assertions import assert_same_result

DATASET_NAMES = {"text": "europarl", "image": "cifar10", "retrieval": "cars196", "segmentation": "pennfudan"}
ROW_LIMITS = {"text": 12, "image": 12, "retrieval": 12, "segmentation": 2}


@pytest.fixture(scope="module")
def evaluate_task(link, data_directory):
    """Return a cached function that gives a task's rows at −10 and 12 dB, over HTTP if it is given a client."""

    @cache
    def run_experiment(task_name, client=None):
        experiment = Experiment(
            task_name,
            DatasetSpec(source=str(data_directory / DATASET_NAMES[task_name])),
            [ChannelSettings(channel="rayleigh", csi="pilots", snr_db=snr_db) for snr_db in (-10, 12)],
            limit=ROW_LIMITS[task_name],
            seed=3,
            draw_count=1,
        )
        return experiment.run(link.receiver, link.transmitter.backbones, read_settings(), client=client)

    return run_experiment


@pytest.mark.parametrize("task_name", DATASET_NAMES)
def test_remote_rows_equal_local_rows(evaluate_task, client, task_name):
    tolerance = 0.01 if task_name == "image" else 1e-3  # Pixels may round differently in a batch.
    for local_row, remote_row in zip(evaluate_task(task_name), evaluate_task(task_name, client), strict=True):
        local_metrics = {key: local_row[key] for key in ("value", "low", "high", "also")}
        for key, expected in local_metrics.items():
            assert remote_row[key] == pytest.approx(expected, abs=tolerance)
        assert_same_result(local_row, remote_row | local_metrics)


@pytest.mark.parametrize("task_name", ["text", "image", "retrieval"])
def test_main_metric_rises_with_snr(evaluate_task, task_name):
    low_snr_row, high_snr_row = evaluate_task(task_name)
    assert low_snr_row["value"] < high_snr_row["value"]


@pytest.mark.parametrize("task_name", DATASET_NAMES)
def test_confidence_interval_contains_the_value(evaluate_task, task_name):
    for row in evaluate_task(task_name):
        assert row["low"] <= row["value"] <= row["high"]


@pytest.mark.parametrize("task_name", DATASET_NAMES)
def test_limit_sets_the_message_count(evaluate_task, task_name):
    assert {row["n"] for row in evaluate_task(task_name)} == {ROW_LIMITS[task_name]}


def test_temporary_gallery_is_deleted(evaluate_task, client):
    evaluate_task("retrieval", client)
    assert [gallery["name"] for gallery in client.galleries()] == ["samples"]
