"""3GPP TR 38.901's tapped delay lines over OFDM, drawn by Sionna."""

import copy

import numpy as np
import torch
from torch import Tensor

from semlink.radio.draws import FADING
from semlink.radio.fading import Fading, Prior
from semlink.radio.settings import ChannelSettings

with torch.random.fork_rng():  # Importing Sionna reseeds torch's global generator, which belongs to the caller.
    from sionna.phy import SPEED_OF_LIGHT
    from sionna.phy.channel import subcarrier_frequencies
    from sionna.phy.channel.tr38901 import TDL

OFDM_SYMBOLS_PER_DRAW = 140
_CARRIER_HZ = 3.5e9  # It only converts the Doppler shift to the speed that Sionna asks for.


class _SeededTdl(TDL):
    """Sionna's model, with its own generator in place of the global one."""

    torch_rng: torch.Generator | None = None


class TappedDelayLine(Fading):
    """H(f, t) = Σ a_l(t) exp(−j 2π f τ_l). Slots fill one OFDM symbol's subcarriers, then the next one's."""

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self._model = _SeededTdl(
            settings.channel[-1].upper(),
            settings.delay_spread_s,
            _CARRIER_HZ,
            min_speed=settings.doppler_hz * SPEED_OF_LIGHT / _CARRIER_HZ,
            num_rx_ant=settings.rx_antennas,
            num_tx_ant=settings.tx_antennas,
            precision="single",
            device="cpu",
        )
        frequencies = subcarrier_frequencies(settings.subcarriers, settings.subcarrier_spacing_hz, "single", "cpu")
        self._steering = self._phases(frequencies)

    def gains(self, seed: int, batch: int, start: int, count: int) -> np.ndarray:
        width = self.settings.subcarriers
        first, stop = start // width, -(-(start + count) // width)
        model = copy.copy(self._model)  # Threads share `_model`, so each call sets the generator on its own copy.
        taps = []
        for draw in range(first // OFDM_SYMBOLS_PER_DRAW, -(-stop // OFDM_SYMBOLS_PER_DRAW)):
            origin = draw * OFDM_SYMBOLS_PER_DRAW
            key = np.random.SeedSequence([seed, FADING, draw]).generate_state(1)
            model.torch_rng = torch.Generator().manual_seed(int(key[0]))
            steps = min(OFDM_SYMBOLS_PER_DRAW, stop - origin)
            drawn, _ = model(batch, steps, self.settings.subcarrier_spacing_hz)
            taps.append(drawn[:, 0, :, 0, :, :, max(0, first - origin) :])  # [batch, rx, tx, taps, OFDM symbols]
        response = torch.cat(taps, -1).permute(1, 2, 0, 4, 3) @ self._steering
        return response.flatten(-2)[..., start % width : start % width + count].numpy()

    def correlation(self, lags: np.ndarray) -> np.ndarray:
        powers = self._model.mean_powers.to(torch.complex64)
        return (powers @ self._phases(torch.from_numpy(lags * self.settings.subcarrier_spacing_hz).float())).numpy()

    def get_prior(self) -> Prior:
        """A line-of-sight tap has a random phase, which all antenna pairs share."""
        return Prior(0.0, np.ones((1, 1), np.float32), is_exact=not self._model.los)

    def _phases(self, frequencies: Tensor) -> Tensor:
        return (-2j * torch.pi * self._model.delays[:, None] * frequencies).exp()
