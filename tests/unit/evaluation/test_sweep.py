"""Resuming a sweep from its checkpoint, and the sweep that validation uses."""

from functools import partial

import pytest

from semlink.data.dataset import DatasetSpec, TaskDataset
from semlink.evaluation import experiment
from semlink.evaluation.context import Chunk, EvaluationContext
from semlink.evaluation.schemes.semantic import SemanticScheme
from semlink.evaluation.sweep import compute_metric_grid
from semlink.tasks.text.task import TextTask
from tests.helpers.inputs import ROW_COUNT

CHUNK_ROW_COUNT = 8
CHUNK_COUNT = ROW_COUNT // CHUNK_ROW_COUNT


@pytest.fixture(scope="module")
def uninterrupted_value(run_experiment):
    (row,) = run_experiment("text", "europarl", "semantic", [0])
    return row["value"]


@pytest.fixture
def rerun_after_interrupt(run_experiment, tmp_path, monkeypatch):
    """Interrupt a sweep with seed 0 at its last chunk. Return a function that reruns it and counts encoded chunks."""
    run_sweep = partial(run_experiment, "text", "europarl", "semantic", [0], output_directory=tmp_path)
    encode_chunk = SemanticScheme.encode
    encoded_chunks = []

    def encode_and_interrupt_once(self, chunk, rate):
        encoded_chunks.append(chunk)
        if len(encoded_chunks) == CHUNK_COUNT:
            raise KeyboardInterrupt
        return encode_chunk(self, chunk, rate)

    def rerun_sweep(seed):
        (row,) = run_sweep(seed=seed)
        return row["value"], len(encoded_chunks) - CHUNK_COUNT

    monkeypatch.setattr(experiment, "_MAX_CHUNK_ROW_COUNT", CHUNK_ROW_COUNT)
    monkeypatch.setattr(experiment, "write_report", lambda *_: None)
    monkeypatch.setattr(SemanticScheme, "encode", encode_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(seed=0)
    return rerun_sweep


def test_interrupted_sweep_resumes_from_its_checkpoint(uninterrupted_value, rerun_after_interrupt):
    value, encoded_chunk_count = rerun_after_interrupt(seed=0)
    assert encoded_chunk_count == 2  # The first chunk, for the previews, and the interrupted one.
    assert value == uninterrupted_value


def test_sweep_with_another_seed_ignores_the_checkpoint(uninterrupted_value, rerun_after_interrupt):
    value, encoded_chunk_count = rerun_after_interrupt(seed=1)
    assert encoded_chunk_count == CHUNK_COUNT
    assert value != uninterrupted_value


def test_metric_grid_is_indexed_by_rate_and_snr(run_experiment, link, data_directory):
    rates = [4, 6]
    snrs_db = [-3, 0, 3]
    dataset = TaskDataset(DatasetSpec(source=str(data_directory / "europarl")), TextTask)
    context = EvaluationContext(link.receiver, "text", dataset, link.transmitter.backbones)
    chunks = [Chunk(samples) for samples in dataset.iter_chunks(CHUNK_ROW_COUNT)]
    metric_name, values = compute_metric_grid(context, chunks, rates, snrs_db, seed=5)
    rows = run_experiment("text", "europarl", "semantic", snrs_db, rates=rates, seed=5)
    assert metric_name == "bleu"
    assert values.tolist() == [[row["value"] for row in rows if row["rate"] == rate] for rate in rates]
