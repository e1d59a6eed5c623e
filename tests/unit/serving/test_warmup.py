"""Compiling the graphs before a service starts."""

import pytest

from semlink.runtime import graph_cache
from semlink.serving import warmup
from semlink.settings import Settings
from tests.helpers.cache_corruption import CORRUPTIONS


@pytest.mark.parametrize("name", ["task.blob", "receiver.json"])
@pytest.mark.parametrize("corruption", ["deleted", "empty", "half"])
def test_the_graph_builder_runs_again_only_after_corruption(link, tmp_path, monkeypatch, name, corruption):
    settings = Settings(cache=tmp_path, engine="openvino")
    directory = graph_cache.prepare_graph_directory(settings, link.model.digest)
    runs = []

    def run_builder(side):
        runs.append(side)
        graph_cache.write_blob(directory / "task.blob", b"graph")

    monkeypatch.setattr(warmup, "_run_builder", run_builder)
    for _ in range(2):
        warmup.build_graphs(settings, link.model, "receiver")
    assert len(runs) == 1
    CORRUPTIONS[corruption](directory / name)
    for _ in range(2):
        warmup.build_graphs(settings, link.model, "receiver")
    assert len(runs) == 2
