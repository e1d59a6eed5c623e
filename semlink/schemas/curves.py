"""A task's measured quality by rate and SNR."""

from typing import TypedDict


class Curves(TypedDict):
    """`values[i][j]` is the main metric at `rates[i]` and `snr_db[j]`, on AWGN, on a validation set.

    `size` is the typical product of the header's shape in that set, such as the pixel count.
    """

    metric: str
    size: int
    rates: list[float]
    snr_db: list[float]
    values: list[list[float]]
