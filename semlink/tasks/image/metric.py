"""The metrics of image reconstruction."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from PIL import Image

from semlink.tasks.base import Result, Sample
from semlink.tasks.image.lapped_transform import QUANTIZATION_MSE
from semlink.tasks.metrics import Metric
from semlink.utils.math import compute_psnr_db

_MIN_MS_SSIM_SIDE = 161  # For its five scales.
_FALLBACK_SIDE = 32


class ImageMetric(Metric):
    """PSNR and MS-SSIM."""

    def compute_sample_statistics(self, result: Result, sample: Sample) -> list[float]:
        """Return the PSNR, the MSE, the MS-SSIM, and whether the image is large enough to have an MS-SSIM."""
        reconstruction = np.asarray(result["image"], np.float32)
        original = np.asarray(sample.image, np.float32)
        mse = max(float(np.square(reconstruction - original).mean(dtype=np.float64)) / 255**2, QUANTIZATION_MSE)
        if min(reconstruction.shape[:2]) < _MIN_MS_SSIM_SIDE:
            return [compute_psnr_db(mse), mse, 0, 0]
        from pytorch_msssim import ms_ssim  # It is in an extra.

        batches = (torch.from_numpy(pixels).permute(2, 0, 1)[None] for pixels in (reconstruction, original))
        return [compute_psnr_db(mse), mse, ms_ssim(*batches).item(), 1]

    def compute_metrics(self, mean_statistics: np.ndarray) -> dict[str, float]:
        psnr_db, mse, ms_ssim, ms_ssim_fraction = mean_statistics
        metrics = {"psnr": psnr_db, "psnr_of_mean_mse": compute_psnr_db(mse)}
        if ms_ssim_fraction:
            metrics["ms_ssim"] = ms_ssim / ms_ssim_fraction
        return metrics

    def fit_fallback_predictor(self, samples: Iterable[Sample]) -> Callable[[Sample], Result]:
        """Predict the mean image, or gray if `samples` is empty."""
        size = (_FALLBACK_SIDE, _FALLBACK_SIDE)
        thumbnails = [np.asarray(sample.get_image().resize(size)) for sample in samples]
        mean_pixels = np.mean(thumbnails or [np.full((*size, 3), 128)], 0)
        mean_image = Image.fromarray(mean_pixels.round().astype(np.uint8))
        return lambda sample: {"image": mean_image.resize(sample.get_image().size)}

    def predict_from_source(self, samples: list[Sample]) -> list[Result] | None:
        return [{"image": sample.image} for sample in samples]
