"""Test signals and channel settings for the tests of the physical layer."""

import math

import numpy as np
import torch

from semlink import Channel
from semlink.radio.apply_file import apply_channel_to_file

FILE_SEED = 5
MIMO = {"tx_antennas": 2, "rx_antennas": 2}
MIMO_FADING = {"channel": "rician", "coherence": 9, "tx_antennas": 3, "rx_antennas": 3, "csi": "pilots", "snr_db": 9}
CHANNEL_CASES = [
    {"channel": "awgn"},
    {"channel": "rayleigh", "csi": "pilots"},
    {"channel": "rayleigh", "coherence": 1, "tx_antennas": 3, "rx_antennas": 4, "equalizer": "zf"},
    {"channel": "rician", "coherence": 7, "csi": "pilots", **MIMO},
    {"channel": "rayleigh", "doppler_hz": 200, "csi": "pilots"},
    {"channel": "fixed", "h": [[1, "0.5j"], [0.2, -1]]},
    {"channel": "trace", "trace_snr_db": [0, 20, 5], "coherence": 5},
    {"channel": "trace", "trace_snr_db": [15, 25], "coherence": 3, "csi": "pilots"},
    {"channel": "tdl-c", "subcarriers": 12, "doppler_hz": 100, "csi": "pilots", "pilot_spacing": 4, **MIMO},
]


def generate_qpsk(*shape, seed=0):
    signs = torch.randint(2, (*shape, 2), generator=torch.Generator().manual_seed(seed)) * 2.0 - 1
    return torch.view_as_complex(signs) / math.sqrt(2)


def generate_gaussian(*shape):
    """Return a complex64 array of mean power 2."""
    return np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32).view(np.complex64)[..., 0]


def apply_channel(input_path, output_path, *, normalize=False, raw=False, **settings):
    return apply_channel_to_file(input_path, output_path, Channel(**settings), FILE_SEED, normalize=normalize, raw=raw)
