"""The cache of compiled graphs: its key, and recovery from corruption."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import semlink
from semlink.runtime import backends, graph_cache
from semlink.runtime.compile import attach_runners, compilable, eager_mode, get_runner, set_runner
from semlink.settings import Settings
from tests.helpers.cache_corruption import CORRUPTIONS, invert_middle_byte
from tests.helpers.inputs import INPUTS


@pytest.fixture
def settings(tmp_path):
    return Settings(cache=tmp_path, engine="openvino")


class Projection(nn.Linear):
    @compilable()
    def project_inputs(self, inputs):
        return self(inputs)


def check_projection(settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = Projection(64, 64).eval().requires_grad_(False)
        inputs = torch.randn(3, 64)
    backends.attach_backend(module, settings, "0123")
    torch.testing.assert_close(module.project_inputs(inputs), module(inputs))


@pytest.mark.parametrize("corrupt_blob", [*CORRUPTIONS.values(), invert_middle_byte], ids=[*CORRUPTIONS, "one byte"])
def test_a_corrupt_graph_blob_is_rebuilt(settings, monkeypatch, corrupt_blob):
    check_projection(settings)
    (blob,) = settings.cache.rglob("*.blob")
    corrupt_blob(blob)
    assert graph_cache.map_blob(blob) is None
    check_projection(settings)
    monkeypatch.delattr(backends, "_convert_graph")  # The next start must load the rebuilt blob.
    check_projection(settings)


@pytest.mark.parametrize("package", graph_cache.GRAPH_PACKAGES)
def test_the_graph_key_covers_subpackages(tmp_path, package):
    source = tmp_path / package / "nested" / "layers.py"
    source.parent.mkdir(parents=True)
    source.write_text("WIDTH = 1")
    original_key = graph_cache.compute_build_key(tmp_path)
    assert graph_cache.compute_build_key(tmp_path) == original_key
    source.write_text("WIDTH = 2")
    assert graph_cache.compute_build_key(tmp_path) != original_key


@pytest.mark.parametrize("library", ["torch", "openvino", "transformers"])
def test_the_graph_key_covers_library_versions(tmp_path, monkeypatch, library):
    original_key = graph_cache.compute_build_key(tmp_path)
    get_version = graph_cache.version
    monkeypatch.setattr(graph_cache, "version", lambda name: "0.0" if name == library else get_version(name))
    assert graph_cache.compute_build_key(tmp_path) != original_key


def test_the_graph_key_covers_every_package_that_a_graph_runs(link):
    package_directory = Path(semlink.__file__).parent
    filenames = set()

    def create_tracing_runner(_, module):
        def run_traced(graph, arguments):
            sys.setprofile(lambda frame, *_: filenames.add(frame.f_code.co_filename))
            try:
                with eager_mode():
                    return graph.method(module, *arguments)
            finally:
                sys.setprofile(None)

        return run_traced

    networks = nn.ModuleList([link.model, link.transmitter.backbones])
    original_runners = {module: get_runner(module) for module in networks.modules()}
    try:
        for module in original_runners:
            set_runner(module, None)
        attach_runners(networks, create_tracing_runner)
        for task_name, inputs in INPUTS.items():
            link.infer(task_name, **inputs, snr_db=0, seed=1)
    finally:
        for module, runner in original_runners.items():
            set_runner(module, runner)
    paths = [path for path in map(Path, filenames) if path.is_relative_to(package_directory)]
    packages = {path.relative_to(package_directory).parts[0] for path in paths}
    assert {"layers", "tasks"} <= packages <= set(graph_cache.GRAPH_PACKAGES)
