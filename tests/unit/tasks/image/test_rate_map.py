"""The rate map's layout, its side information, and its gain."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from semlink import Channel
from semlink.radio.signal import Received, compute_energy
from semlink.tasks.image import fast_task
from semlink.tasks.image import rate_map as rate_map_module
from semlink.tasks.image.analog_code import BLOCK_SYMBOL_COUNT
from semlink.tasks.image.rate_map import RateMap
from tests.helpers.assertions import compute_psnr, decode_result_image
from tests.helpers.inputs import COFFEE


def create_rate_map(row_count, column_count, symbols_per_block, seed):
    """Return a rate map, its choices for random distortions, and its symbol count."""
    block_count = row_count * column_count
    symbol_count = int(block_count * symbols_per_block)
    scales = torch.randn(1, block_count, 1, generator=torch.Generator().manual_seed(seed)).mul(2).exp()
    rate_map = RateMap((row_count, column_count), symbol_count)
    choices = rate_map.choose_levels(lambda: scales / torch.arange(1, BLOCK_SYMBOL_COUNT + 2), 1)
    return rate_map, choices, symbol_count


def given_layouts(test):
    """Generate the arguments of `create_rate_map`. In both examples, blocks outside the cells limit the unit size."""
    layouts = st.tuples(st.integers(1, 60), st.integers(1, 60), st.floats(4, 64), st.integers(0, 99))
    return given(layouts)(example((8, 10, 45.9, 0))(example((4, 20, 48.5, 0))(test)))


@given_layouts
def test_rate_map_uses_each_symbol_of_the_budget_once(layout):
    rate_map, choices, symbol_count = create_rate_map(*layout)
    symbol_indices = rate_map.compute_symbol_indices(choices)
    assert len(symbol_indices.unique()) + rate_map.encode_levels(choices).shape[1] == symbol_count
    assert symbol_indices.shape[1] + rate_map.side_count == symbol_count


@given_layouts
def test_each_block_sends_a_prefix_of_its_code(layout):
    rate_map, choices, _ = create_rate_map(*layout)
    (symbol_indices,) = rate_map.compute_symbol_indices(choices)
    block_indices = symbol_indices // BLOCK_SYMBOL_COUNT
    assert (symbol_indices % BLOCK_SYMBOL_COUNT < block_indices.bincount()[block_indices]).all()


@given_layouts
def test_side_information_and_payload_have_unit_mean_power(layout):
    rate_map, choices, symbol_count = create_rate_map(*layout)
    side_energy = compute_energy(rate_map.encode_levels(choices)).sum()
    assert side_energy + rate_map.payload_count * rate_map.payload_power == pytest.approx(symbol_count, rel=1e-4)


@given_layouts
def test_layout_is_decoded_exactly_at_high_snr(layout):
    rate_map, choices, _ = create_rate_map(*layout)
    symbols = rate_map.encode_levels(choices)
    symbol_indices, is_reliable = rate_map.decode_layout(Received(symbols, torch.full_like(symbols.real, 100)))
    assert symbol_indices.equal(rate_map.compute_symbol_indices(choices))
    assert is_reliable.all()


@pytest.mark.parametrize(("snr_db", "min_fraction", "max_fraction"), [(-12, 0, 0.3), (-3, 0.3, 0.99), (3, 0.99, 1.01)])
def test_reliability_mask_excludes_wrongly_decoded_cells(snr_db, min_fraction, max_fraction):
    rate_map, choices, _ = create_rate_map(96, 96, symbols_per_block=12, seed=0)
    received = Channel(snr_db=snr_db)(rate_map.encode_levels(choices), seed=0)
    symbol_indices, is_reliable = rate_map.decode_layout(received)
    assert (symbol_indices == rate_map.compute_symbol_indices(choices))[is_reliable].float().mean() > 0.9
    assert min_fraction < is_reliable.float().mean() < max_fraction


def test_rate_map_improves_the_psnr_of_a_half_flat_image(link, monkeypatch):
    image = Image.open(COFFEE).convert("RGB").crop((150, 80, 470, 240))
    image.paste("skyblue", (0, 0, 160, 160))
    adaptive = link.infer("image-fast", image=image, rate="1/16", seed=1)
    monkeypatch.setattr(rate_map_module, "_MIN_CELL_COUNT", 10**6)
    monkeypatch.setattr(fast_task, "build_nested_layout", fast_task.build_nested_layout.__wrapped__)
    uniform = link.infer("image-fast", image=image, rate="1/16", seed=1)
    assert adaptive["link"]["symbols"]["total"] == uniform["link"]["symbols"]["total"]
    uniform_psnr_db = compute_psnr(decode_result_image(uniform["result"]), image)
    assert compute_psnr(decode_result_image(adaptive["result"]), image) > uniform_psnr_db + 1
