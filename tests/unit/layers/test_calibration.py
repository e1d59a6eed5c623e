"""Temperature scaling."""

import pytest
import torch

from semlink.layers.calibration import compute_inverse_temperature, fit_calibration_weights
from semlink.radio.signal import Received


def test_calibration_inverts_a_known_overconfidence():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, 4, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    received = Received(logits.to(torch.complex64), torch.ones_like(logits))
    weights = fit_calibration_weights(lambda batch: 3 * batch.symbols.real, [(received, labels)])
    assert compute_inverse_temperature(received, weights).mean() == pytest.approx(1 / 3, rel=0.1)
