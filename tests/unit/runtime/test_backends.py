"""Exported graphs against eager PyTorch, at sizes other than the ones that they were exported with."""

import gc
import linecache
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from semlink.components.component import Component
from semlink.components.file_format import list_shipped_components
from semlink.layers import transformer
from semlink.models.checkpoint import load_model
from semlink.runtime import backends, export
from semlink.runtime.compile import compilable, eager_mode, export_mode, is_exporting
from semlink.runtime.precision import ExplicitAutocast, has_bfloat16
from semlink.settings import Settings
from semlink.tasks.image.analog_code import build_conditioning
from semlink.tasks.image.codec import BlockCodec

OPENVINO = Settings(engine="openvino")
SIZES = [(1, 1, 1), (1, 1, 5), (1, 5, 1), (2, 2, 2), (3, 1, 1), (3, 7, 11)]  # Batch size, rows, columns.


@pytest.fixture(autouse=True)
def seed_generator():
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        yield


def assert_matches_eager(method, *arguments):
    """Bound the relative RMS error, by a limit that allows for bfloat16 only on a CPU that has it."""
    actual = method(*arguments).float()
    with eager_mode():
        expected = method(*arguments).float()
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= (0.05 if has_bfloat16() else 1e-3) * expected.norm()


def compile_module(module):
    backends.attach_backend(module.eval().requires_grad_(False), OPENVINO)
    return module


@pytest.mark.parametrize("grid", [*SIZES, (1, 2, 301)], ids=str)
def test_image_graphs_match_eager_at_any_size(link, grid):
    codec = link.model.get_task("image").codec
    conditioning = build_conditioning(32, 10, has_rate_map=False)
    assert_matches_eager(codec._analyze_blocks, torch.randint(256, (*grid, 192), dtype=torch.uint8), conditioning)
    assert_matches_eager(codec.transform._apply_coupling, torch.randn(*grid, 8))
    assert_matches_eager(codec.transform._invert_coupling, torch.randn(*grid, 8))
    assert_matches_eager(codec._encode_blocks, link.model.core, torch.randn(*grid, 192), conditioning)
    assert_matches_eager(
        codec._estimate_coefficients, link.model.core, torch.randn(*grid, 128), 10 * torch.rand(*grid, 64), conditioning
    )
    assert_matches_eager(codec._synthesize_pixels, 0.3 * torch.randn(*grid, 240))


def test_a_graph_exported_from_one_block_takes_larger_images():
    codec = compile_module(load_model()).get_task("image").codec  # Without a digest, no cached graph is loaded.
    for grid in [(1, 1, 1), (2, 3, 5)]:
        assert_matches_eager(codec._synthesize_pixels, 0.3 * torch.randn(*grid, 240))


@pytest.mark.parametrize(("batch_size", "token_count", "shortlist_size"), [*SIZES, (1, 1000, 16)])
def test_text_graphs_match_eager_at_any_size(link, batch_size, token_count, shortlist_size):
    task = link.model.get_task("text")
    grid = (batch_size, 1, token_count)
    assert_matches_eager(
        task.compute_values, link.model.core, torch.randint(1000, grid), (torch.arange(32) < 16).float()
    )
    ids = torch.randint(1000, (*grid, shortlist_size))
    assert_matches_eager(task.rescore_shortlist, link.model.core, ids, torch.randn(ids.shape), torch.randn(*grid, 1))


@pytest.mark.parametrize(("row_count", "rate"), [(1, 4), (64, 8), (5, 16)])
def test_the_candidate_graph_matches_eager_at_any_rate(link, row_count, rate):
    task = link.model.get_task("text")
    table = task.get_codeword_table(rate)
    codewords = table[: 2 * rate, 300 : 300 + row_count].T
    evidence = 100 * torch.cat([2 * codewords, -torch.ones(row_count, rate)], 1)
    assert task.find_unique_ids(evidence, table).tolist() == list(range(300, 300 + row_count))


@pytest.mark.parametrize(("batch_size", "token_count"), [(1, 1), (1, 3), (2, 2), (3, 40)])
@pytest.mark.parametrize("task_name", ["sentiment", "classification", "retrieval", "vqa"])
def test_pooled_graphs_match_eager_at_any_size(link, task_name, batch_size, token_count):
    text_features = torch.randn(batch_size, token_count, 1152)
    image_features = torch.randn(batch_size, 2 + token_count, 384)
    features = {
        "sentiment": [text_features],
        "classification": [image_features],
        "retrieval": [image_features],
        "vqa": [text_features, image_features, torch.randn(batch_size, 64)],
    }[task_name]
    task = link.model.get_task(task_name)
    compute_outputs = task.compute_embeddings if task_name == "retrieval" else task.compute_logits
    assert_matches_eager(task.compute_values, link.model.core, *features)
    assert_matches_eager(compute_outputs, link.model.core, torch.randn(batch_size, 3 * task.max_symbol_count))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", ["segmentation", "scene"])
def test_dense_graphs_match_eager_at_any_batch_size(link, name, batch_size):
    task = link.model.get_task(name)
    pixels = torch.randint(256, (batch_size, 96, 96, 3), dtype=torch.uint8)
    assert_matches_eager(task.compute_values, link.model.core, torch.randn(batch_size, 578, 384), pixels)
    assert_matches_eager(
        task.compute_outputs, link.model.core, torch.randn(batch_size, 12, 12, 3 * task.symbols_per_cell)
    )


# A text has at least its start and end tokens. OpenVINO's fused attention stays wrong if its first input has one token.
@pytest.mark.parametrize("shape", [(1, 2), (2, 2), (3, 9), (1, 512)], ids=str)
def test_the_language_graph_matches_eager_at_any_size(link, shape):
    assert_matches_eager(link.transmitter.backbones.language.compute_states, torch.randint(1000, 9000, shape))


@pytest.mark.parametrize(("batch_size", "side"), [(1, 224), (2, 28), (3, 70)])
def test_the_vision_graph_matches_eager_at_any_size(link, batch_size, side):
    pixels = torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8)
    assert_matches_eager(link.transmitter.backbones.vision.compute_tokens, pixels)


@pytest.mark.parametrize("name", ["classes-60", "detection"])
def test_a_component_graph_matches_eager_at_any_batch_size(name):
    component = compile_module(Component(list_shipped_components()[name].read_bytes(), load_model()))
    shape = (384,) if name == "classes-60" else (12, 12, 24)
    for batch_size in (1, 3):
        assert_matches_eager(component.compute_outputs, torch.randn(batch_size, *shape))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(4, 4, 3, padding=1)
        self.linear = nn.Linear(4, 4)

    @compilable(3, allow_bf16=True)
    def apply_attention(self, planes):
        tokens = self.linear(self.convolution(planes))
        return (F.scaled_dot_product_attention(tokens, tokens, planes) @ planes).float()

    @compilable()
    def project_transposed(self, matrices):
        return self.linear(matrices).mT


def test_explicit_casts_equal_autocast():
    network = Network()
    planes = torch.randn(2, 4, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        expected = network.apply_attention(planes)
    with ExplicitAutocast():
        assert torch.equal(network.apply_attention(planes), expected)
    assert not torch.equal(network.apply_attention(planes), expected)


@pytest.mark.parametrize(
    "create_case",
    [
        lambda: (Network(), Network.apply_attention, torch.randn(1, 4, 4, 4)),
        lambda: (load_model().get_task("image").codec, BlockCodec._synthesize_pixels, torch.randn(1, 1, 1, 240)),
    ],
    ids=["allow_bf16", "mixed_precision"],
)
def test_bfloat16_graphs_convert_without_decomposition(monkeypatch, create_case):
    for module in (export, transformer):
        monkeypatch.setattr(module, "has_bfloat16", lambda: True)
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    module, method, inputs = create_case()
    operations = backends._convert_graph(module, method.graph_spec, (inputs,)).get_ops()
    convolutions = [operation for operation in operations if operation.get_type_name() == "Convolution"]
    assert {convolution.get_element_type().get_type_name() for convolution in convolutions} == {"bf16"}


def test_an_operator_that_openvino_lacks_is_decomposed():
    network = compile_module(Network())  # Its width equals the first example's sizes, so this also needs the retry.
    for shape in [(1, 1, 4), (3, 5, 4)]:
        assert_matches_eager(network.project_transposed, torch.randn(shape))


def test_export_mode_is_local_to_its_thread():
    with ThreadPoolExecutor(1) as pool, export_mode():
        assert is_exporting()
        assert not pool.submit(is_exporting).result()


def test_compiling_a_component_retains_no_export_state():
    model = load_model()

    def measure_retained_state():
        compile_module(Component(list_shipped_components()["classes-60"].read_bytes(), model)).validate_forward_pass()
        gc.collect()
        return len(gc.get_objects()), sum(name.startswith("<eval_with_key>") for name in linecache.cache)

    object_count, source_count = measure_retained_state()
    next_object_count, next_source_count = measure_retained_state()
    assert next_object_count - object_count < 500  # An export that is not freed retains about 2,800.
    assert next_source_count == source_count
