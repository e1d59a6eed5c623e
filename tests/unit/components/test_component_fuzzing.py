"""A corrupt or inconsistent component file loads, or raises a `SemlinkError` with a client status."""

from contextlib import suppress

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from semlink.components.component import Component
from semlink.components.file_format import list_shipped_components, unpack_component
from semlink.errors import ConflictError, InputError
from semlink.io.tensor_file import pack_tensor_file
from tests.helpers.corruption import corrupt_bytes

COMPONENT_FILE = list_shipped_components()["classes-60"].read_bytes()
TASK_NAMES = st.sampled_from(["text", "scene", "detection", "sentiment", "x"])
METADATA_VALUES = {
    "reads": TASK_NAMES,
    "kind": TASK_NAMES,
    "provides": TASK_NAMES,
    "split": st.integers(0, 9),
    "rate": st.floats(),
    "rank": st.integers(1, 256),
    "labels": st.lists(st.text(max_size=2), min_size=1),
}


def test_repacked_component_loads(link):
    metadata, tensors, _ = unpack_component(COMPONENT_FILE)
    assert len(Component(pack_tensor_file(metadata, tensors), link.model).labels) == 60


@given(data=st.data())
def test_corrupt_file_is_loaded_or_rejected(link, data):
    with suppress(InputError):
        Component(data.draw(corrupt_bytes(COMPONENT_FILE)), link.model)


@settings(max_examples=60)
@given(data=st.data())
def test_inconsistent_file_with_a_valid_digest_is_loaded_or_rejected(link, data):
    metadata, tensors, _ = unpack_component(COMPONENT_FILE)
    field = data.draw(st.sampled_from([None, *METADATA_VALUES]))
    if field:
        setattr(metadata, field, data.draw(METADATA_VALUES[field]))
    else:
        shape = data.draw(st.lists(st.integers(0, 3), max_size=3))
        dtype = data.draw(st.sampled_from([torch.int8, torch.float32, torch.bool, torch.int64]))
        tensors[data.draw(st.sampled_from(sorted(tensors)))] = torch.ones(shape, dtype=dtype)
    with suppress(InputError, ConflictError):
        Component(pack_tensor_file(metadata, tensors), link.model)
