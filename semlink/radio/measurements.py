"""The measurements that a channel reports."""

from typing import TypedDict


class PowerMeasurements(TypedDict):
    """Mean powers, and ratios in dB, measured from the samples. A ratio is None if either of its terms is zero.

    `input_power` is before quantization and clipping, and `transmit_power` after them.
    """

    input_power: float
    transmit_power: float
    papr_db: float | None
    noise_power: float
    snr_db: float | None
