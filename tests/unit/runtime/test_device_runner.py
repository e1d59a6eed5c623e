"""The runner that the CUDA backend uses, with the CPU as its device."""

import torch
from PIL import Image

from semlink.models.checkpoint import load_model
from semlink.radio.signal import Received
from semlink.runtime.backends import DeviceRunner
from semlink.runtime.compile import attach_runners, eager_mode
from semlink.tasks.base import Sample, collate
from tests.helpers.inputs import CAT

RATE = 1 / 6


@torch.no_grad()
def test_device_runner_matches_eager_mode():
    model = load_model()
    attach_runners(model, lambda _, module: DeviceRunner(module, torch.device("cpu")))
    task = model.get_task("image")
    batch = collate(task.preprocess([Sample(image=Image.open(CAT).resize((24, 16)))], None))

    def reconstruct_image():
        symbols, _ = task.encode(model.core, batch, RATE)
        return task.decode(model.core, Received.from_noiseless(symbols), RATE, (16, 24))

    with eager_mode():
        expected = reconstruct_image()
    torch.testing.assert_close(reconstruct_image(), expected)
