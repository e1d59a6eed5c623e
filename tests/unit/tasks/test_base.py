"""What the base class derives for every task."""

import pytest
import torch
from PIL import Image

from semlink.errors import InputError
from semlink.radio.signal import Received
from semlink.runtime.compile import eager_mode
from semlink.tasks.base import Rates, Sample, collate, group_by_shape
from tests.helpers.inputs import INPUTS, SENTENCE

IMAGE = Image.linear_gradient("L").resize((48, 32)).convert("RGB")


@pytest.mark.parametrize("task_name", INPUTS)
def test_shared_modules_hold_exactly_the_shared_parameters_that_run(link, task_name):
    core = link.model.core
    task = link.model.get_task(task_name)
    called_modules = set()

    def record_call(module, arguments):
        called_modules.add(module)

    batch = collate(task.preprocess([Sample(text=SENTENCE, image=IMAGE)], link.transmitter.backbones))
    with torch.no_grad(), eager_mode(), torch.nn.modules.module.register_module_forward_pre_hook(record_call):
        symbols, _ = task.encode(core, batch, task.rates.default)
        # At a high SNR, `text` would skip the shared decoder.
        received = Received(symbols, torch.full_like(symbols.real, 0.1))
        task.decode(core, received, task.rates.default, task.get_shape(batch))
    candidates = [core.image, core.text, core.decoder.channel_decoder, *core.decoder.layers]
    assert set(task.get_shared_modules(core).values()) == called_modules.intersection(candidates)


def test_dense_examples_are_grouped_by_original_size(link):
    task = link.model.get_task("segmentation")
    samples = [Sample(image=IMAGE), Sample(image=IMAGE, original_size=(96, 64)), Sample(image=IMAGE)]
    examples = task.preprocess(samples, link.transmitter.backbones)
    assert group_by_shape(examples) == [[0, 2], [1]]
    assert task.get_shape(collate(examples[1:2])) == (64, 96)


@pytest.mark.parametrize("rate", [0, 2.5, 17, float("nan")])
def test_unsupported_rate_is_rejected(rate):
    with pytest.raises(InputError, match="from 1 to 16") as error:
        Rates("message", default=4, lowest=1, highest=16).resolve_rate(rate)
    assert error.value.code == "unsupported_rate"
