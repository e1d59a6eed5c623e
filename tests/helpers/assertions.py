import base64

import numpy as np

from semlink.benchmark.equivalence import are_results_equivalent
from semlink.io.images import decode_image


def decode_result_image(result):
    return np.asarray(decode_image(base64.b64decode(result["image"])), float)


def compute_psnr(first, second):
    return 10 * np.log10(255**2 / np.square(np.asarray(first, float) - np.asarray(second, float)).mean())


def assert_same_result(first, second):
    assert are_results_equivalent(first, second), (str(first)[:500], str(second)[:500])
