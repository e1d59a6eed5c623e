"""Training steps for image reconstruction."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semlink.layers.shared import Core, Encoded
from semlink.radio.settings import TRAINING_SNR_RANGE_DB
from semlink.radio.signal import Received
from semlink.tasks.base import Example, Rates
from semlink.tasks.image.analog_code import BLOCK_SYMBOL_COUNT, CODED_COUNT, build_conditioning
from semlink.tasks.image.codec import BlockCodec
from semlink.tasks.image.filters import MatrixConvolution
from semlink.tasks.image.lapped_transform import BLOCK_SAMPLE_COUNT, QUANTIZATION_MSE, center_blocks, split_into_blocks
from semlink.tasks.training import TaskTraining

if TYPE_CHECKING:
    from semlink.tasks.image.fast_task import FastImageTask  # noqa: F401 (a base class's type argument)

_MAX_PRETRAINING_CROP_COUNT = 6000
_PRETRAINING_CROP_SIDE = 32
_PRETRAINING_BATCH_SIZE = 32
_BASIS_REFIT_STEPS = (0, 30, 60, 90)


class FastImageTraining(TaskTraining["FastImageTask"]):
    """Maximizes the mean PSNR. Only `initialize_from_data` depends on the codec's structure."""

    def initialize_from_data(self, examples: list[Example], rng: np.random.Generator) -> None:
        indices = rng.choice(len(examples), min(len(examples), _MAX_PRETRAINING_CROP_COUNT), replace=False)
        crops = [self.augment_example(examples[index], _PRETRAINING_CROP_SIDE, rng)["pixels"] for index in indices]
        pixels = torch.stack([crop for crop in crops if crop.shape == crops[0].shape])
        _pretrain_analog_path(self.task.codec, pixels, self.task.rates, rng)

    def get_hidden_matrices(self) -> list[Tensor]:
        return [module.weight for module in self.task.modules() if isinstance(module, MatrixConvolution)]

    def augment_example(self, example: Example, crop_side: int | None, rng: np.random.Generator) -> Example:
        """Crop at a random position, then randomly transpose (a square image only) and mirror."""
        pixels = example["pixels"]
        if crop_side is not None:
            top, left = (rng.integers(max(1, side - crop_side + 1)) for side in pixels.shape[:2])
            pixels = pixels[top : top + crop_side, left : left + crop_side]
        should_mirror, should_transpose = rng.random(2) < (0.5, 0.25)
        if should_transpose and pixels.shape[0] == pixels.shape[1]:
            pixels = pixels.transpose(0, 1)
        return {"pixels": pixels.flip(1) if should_mirror else pixels}

    def compute_loss(self, core: Core, batch: Example, encoded: Encoded, received: Received, rate: float) -> Tensor:
        reconstruction = self.task.decode(core, received, rate, self.task.get_shape(batch))
        return compute_log_mse(reconstruction / 255, batch["pixels"] / 255)


def compute_log_mse(reconstruction: Tensor, original: Tensor) -> Tensor:
    """Return the mean of ln MSE, which is the mean PSNR up to sign and scale. Samples have a range of 1."""
    return ((reconstruction - original).square().mean((1, 2, 3)) + 10 * QUANTIZATION_MSE).log().mean()


def _pretrain_analog_path(codec: BlockCodec, pixels: Tensor, rates: Rates, rng: np.random.Generator) -> None:
    """Train the transform and the analog code without the networks, over all rates and training SNRs."""
    transform = codec.transform
    analog_code = codec.analog_code
    step_count = max(1, len(pixels) // 6)
    planes = center_blocks(split_into_blocks(pixels))
    conditioning_weights = analog_code.conditioning_weights
    code_parameters = [parameter for parameter in analog_code.parameters() if parameter is not conditioning_weights]
    optimizer = torch.optim.Adam(
        [
            {"params": code_parameters, "lr": 0.03},
            {"params": [conditioning_weights], "lr": 0.001},
            {"params": list(transform.parameters()), "lr": 0.006},
        ]
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    for step in range(step_count):
        if step in _BASIS_REFIT_STEPS:
            transform.fit_basis(planes)
            analog_code.initialize_power_allocation(transform.std)
        batch = planes[torch.randint(len(planes), (_PRETRAINING_BATCH_SIZE,))]
        symbols_per_block = round(BLOCK_SAMPLE_COUNT * rates.sample_training_rate(rng))
        snr_db = rng.uniform(*TRAINING_SNR_RANGE_DB)
        with torch.enable_grad():
            _compute_analog_loss(codec, batch, symbols_per_block, snr_db).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    transform.synthesis_filter.copy_(transform.analysis_filter.inverse())


def _compute_analog_loss(codec: BlockCodec, planes: Tensor, symbols_per_block: int, snr_db: float) -> Tensor:
    """Return the loss of sending `planes` over an AWGN channel with the transform and the analog code alone."""
    transform = codec.transform
    analog_code = codec.analog_code
    conditioning = build_conditioning(symbols_per_block, snr_db, has_rate_map=False)
    coefficients = transform.couple_blocks(transform.analyze_planes(planes))
    values = analog_code.encode(coefficients[..., :CODED_COUNT], conditioning)

    power = 2 * values[..., : 2 * symbols_per_block].square().mean((1, 2, 3), keepdim=True)
    precision = 10 ** (snr_db / 10) / power
    noisy_values = values + torch.randn_like(values) * (2 * precision).rsqrt()
    is_sent = torch.arange(BLOCK_SYMBOL_COUNT) < symbols_per_block
    precision = (precision * is_sent).expand(*noisy_values.shape[:3], -1)

    evidence = analog_code.compute_evidence(noisy_values, precision, conditioning)
    estimate, _ = analog_code.estimate_coefficients(evidence)
    estimate = transform.uncouple_blocks(F.pad(estimate, (0, BLOCK_SAMPLE_COUNT - CODED_COUNT)))
    reconstruction = transform.synthesize_planes(estimate, transform.analysis_filter.inverse())
    # The distortion is invariant to the power here, so the second term keeps it in the range of the scale code.
    return compute_log_mse(reconstruction, planes) + 0.1 * power.log().mean().square()
