"""The decoder-depth limit of the exit-depth experiment."""

import pytest
import torch

from examples.udeepsc_paper.ablations import limit_decoder_depth
from semlink.layers.shared import DecoderAdapter
from semlink.models.checkpoint import load_model


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.mark.parametrize("depth", [0, 2])
def test_depth_limit_equals_exiting_after_that_many_layers(model, depth):
    decoder = model.core.decoder
    adapter = DecoderAdapter(model.architecture.width, exit_layer=4, input_size=6, initial_gate=1.0)
    inputs = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.Sequential(*decoder.build_stages(adapter, None)[: 1 + depth])(inputs)
    with limit_decoder_depth(model, depth):
        actual = torch.nn.Sequential(*decoder.build_stages(adapter, None))(inputs)
    assert torch.equal(actual, expected)


def test_depth_limit_restores_the_layers(model):
    tensor_names = list(model.state_dict())
    with limit_decoder_depth(model, 0):
        assert list(model.state_dict()) != tensor_names
    assert list(model.state_dict()) == tensor_names
