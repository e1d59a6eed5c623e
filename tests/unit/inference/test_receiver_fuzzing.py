"""The receiver decodes any frame to valid JSON, or raises `InputError`."""

import json
import math
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from semlink.errors import InputError
from semlink.radio.signal import Received
from semlink.schemas.frames import FrameHeader


def decode_constant_frame(link, task, rate, shape, tuned_snr_db, value, snr):
    """Decode a frame of equal symbols. It has the length that its header implies, if the header is valid."""
    symbol_count = 16
    digest = link.model.digest
    with suppress(Exception):
        digest = link.model.get_task_digest(task)
        budget = link.model.get_task(task).count_symbols(rate, tuple(shape) if math.prod(shape) < 10**4 else None)
        symbol_count = np.clip(sum(budget), 0, 5000)
    received = Received(torch.full((symbol_count,), complex(value, 1)), torch.full((symbol_count,), snr))
    header = FrameHeader(task=task, rate=rate, shape=tuple(shape), model=digest, tuned_snr_db=tuned_snr_db)
    return link.receiver.decode(header, received).result


@pytest.mark.parametrize(
    ("task", "rate", "shape", "tuned_snr_db", "expected_field"),
    [
        ("sentiment", 8, [], None, "label"),
        ("text", 8, [3], None, "text"),
        ("image", 1 / 6, [16, 20], 12, "image"),
        ("scene", 144, [16, 20], None, "mask"),
    ],
)
def test_valid_frame_is_decoded(link, task, rate, shape, tuned_snr_db, expected_field):
    assert expected_field in decode_constant_frame(link, task, rate, shape, tuned_snr_db, value=0.5, snr=10.0)


@settings(max_examples=200)
@given(
    task=st.sampled_from(["image", "text", "sentiment", "scene", "retrieval", "unknown"]),
    rate=st.floats() | st.sampled_from([1 / 6, 8, 16, 144]),
    shape=st.lists(st.integers(0, 20) | st.integers(0, 2**32 - 1), max_size=3),
    tuned_snr_db=st.none() | st.integers(-(2**31), 2**31 - 1),
    value=st.floats(width=32),
    snr=st.floats(width=32),
)
def test_random_frame_is_decoded_or_rejected(link, task, rate, shape, tuned_snr_db, value, snr):
    try:
        result = decode_constant_frame(link, task, rate, shape, tuned_snr_db, value, snr)
    except InputError:
        return
    json.dumps(result, allow_nan=False)
