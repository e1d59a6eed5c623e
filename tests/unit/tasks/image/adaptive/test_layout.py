"""The adaptive message's layout, and the detection of its side information."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from semlink import Channel
from semlink.io.images import decode_image
from semlink.radio.signal import Received
from semlink.tasks.base import Sample, collate
from semlink.tasks.image.adaptive.allocation import allocate_blocks
from semlink.tasks.image.adaptive.block_plans import build_block_plans
from semlink.tasks.image.adaptive.decoder import MessageDecoder
from semlink.tasks.image.adaptive.encoder import encode_message
from semlink.tasks.image.adaptive.lapped_dct import DC_COUNT
from semlink.tasks.image.adaptive.layout import LEVELS, build_adaptive_layout
from semlink.tasks.image.fast_task import compute_symbol_budget
from semlink.tasks.image.level_code import build_interleaver
from semlink.tasks.image.level_trellis import LevelTrellis
from semlink.tasks.image.message_spec import MessageSpec
from tests.helpers.inputs import COFFEE


@given(st.integers(64, 700), st.integers(64, 700), st.floats(1 / 48, 1 / 3), st.integers(-6, 18))
def test_the_blocks_use_each_symbol_of_their_section_once(height, width, rate, tuned_snr_db):
    spec = MessageSpec((height, width), compute_symbol_budget(rate, (height, width)), tuned_snr_db)
    assume(spec.block_count >= 144 and spec.block_energy >= 100)
    layout = build_adaptive_layout(spec)
    scores = torch.randn(1, spec.block_count, len(LEVELS), generator=torch.Generator().manual_seed(0)).double()
    choices = LevelTrellis(spec.block_count, layout.mean_level, LEVELS).find_best_choices(scores)
    levels = choices[0, build_interleaver(spec.block_count).argsort()]
    counts = layout.count_block_symbols()[levels]
    positions = torch.arange(counts.max()).expand(spec.block_count, -1)
    offsets = layout.compute_extra_offsets(levels)
    indices = layout.compute_symbol_indices(torch.arange(spec.block_count), offsets, positions)
    assert indices[positions < counts[:, None]].sort().values.equal(torch.arange(layout.section_sizes[-1]))
    assert sum(layout.section_sizes) == spec.symbol_count


class Transmission:
    """The closed-form path for one photo, tuned to 10 dB at the rate 1/16."""

    def __init__(self, task):
        codec = task.adaptive_codec
        batch = collate(task.preprocess([Sample(image=decode_image(COFFEE.read_bytes()))], None))
        shape = task.get_shape(batch)
        self.class_bases = codec.class_bases
        self.layout = build_adaptive_layout(MessageSpec(shape, compute_symbol_budget(1 / 16, shape), 10))
        self.plans = build_block_plans(codec.class_bases, codec.class_code, self.layout)
        coefficients = codec.compute_coefficients(batch["pixels"])[0]
        self.symbols = encode_message(coefficients, codec.class_bases, self.plans, self.layout)
        self.coefficients = coefficients.flatten(0, 1)
        self.allocation = allocate_blocks(self.coefficients[:, DC_COUNT:], codec.class_bases, self.plans, self.layout)

    def estimate_blocks(self, snr_db):
        (received,) = Received(*Channel(snr_db=snr_db)(self.symbols[None], seed=0)).unbind()
        decoder = MessageDecoder(received, self.class_bases, self.plans, self.layout)
        return decoder.estimate_blocks(torch.arange(self.layout.spec.block_count))


@pytest.fixture(scope="module")
def transmission(link):
    return Transmission(link.model.get_task("image"))


@pytest.mark.parametrize(("snr_db", "min_fraction"), [(10, 0.995), (4, 0.95)])
def test_classes_arrive_down_to_6_db_below_the_tuned_snr(transmission, snr_db, min_fraction):
    is_right = transmission.estimate_blocks(snr_db).classes == transmission.allocation.classes
    assert is_right.float().mean() >= min_fraction
    assert len(transmission.allocation.classes.unique()) > 50


@pytest.mark.parametrize("snr_db", [10, 4, -2])
def test_the_expected_error_is_within_3_db_of_the_actual_one(transmission, snr_db):
    estimates = transmission.estimate_blocks(snr_db)
    actual = (estimates.coefficients - transmission.coefficients).square().mean()
    assert 0.5 < estimates.error.square().mean() / actual < 2
