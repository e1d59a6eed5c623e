"""The channel as a differentiable `torch.nn.Module`, for training, evaluation and the command line."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from semlink.errors import InputError
from semlink.radio.impairments import quantize_and_clip
from semlink.radio.power_meter import PowerMeter
from semlink.radio.realization import ChannelRealization
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import Received
from semlink.radio.simulator import ChannelSimulator
from semlink.utils.validation import validate_model


class Channel(nn.Module):
    """A channel and its equalizer, differentiable in the signal. It never rescales the signal.

    >>> symbols, snr = Channel(channel="rayleigh", snr_db=10)(torch.randn(32, 128, dtype=torch.complex64))
    """

    def __init__(self, settings: ChannelSettings | None = None, **overrides: Any) -> None:
        super().__init__()
        if settings is None:
            self.settings = validate_model(ChannelSettings, overrides)
        elif isinstance(settings, ChannelSettings):
            self.settings = settings.with_overrides(overrides)
        else:
            raise InputError('pass the settings by name, as in Channel(channel="rayleigh", snr_db=10)')
        self.simulator = ChannelSimulator(self.settings)

    def forward(
        self,
        signal: Tensor,
        snr_db: Tensor | None = None,
        *,
        seed: int | None = None,
        offset: int = 0,
        meter: PowerMeter | None = None,
    ) -> Received:
        """Transmit complex `signal`, [symbols] or [batch, symbols], and return it equalized, with each symbol's SNR.

        Each row has independent fading and noise, at `snr_db` ([batch]) if that is set. The default `seed` is drawn
        from torch's generator. `offset` is the time slot of the first symbol, for a signal that arrives in chunks.
        """
        samples, realization = self._prepare_transmission(signal, snr_db, seed, offset, meter)
        equalized, equalized_snr = realization.propagate_and_equalize(samples, meter)
        if signal.ndim == 1:
            equalized = equalized[0]
            equalized_snr = equalized_snr[0]
        symbols = torch.from_numpy(equalized)
        snr = torch.from_numpy(equalized_snr)
        if not signal.is_cpu:
            symbols = symbols.to(signal.device)
            snr = snr.to(signal.device)
        if signal.requires_grad:
            symbols = _ChannelGradient.apply(
                quantize_and_clip(signal, self.settings),
                symbols,
                lambda probe: realization.propagate_and_equalize(probe, add_noise=False)[0],
                self.settings.tx_antennas,
            )
        return Received(symbols, snr)

    def propagate(
        self, signal: Tensor, *, seed: int | None = None, offset: int = 0, meter: PowerMeter | None = None
    ) -> Tensor:
        """Return the received signal y, [..., slots, rx antennas], with no equalizer and no gradient."""
        samples, realization = self._prepare_transmission(signal, None, seed, offset, meter)
        blocks = [block.y for block in realization.propagate(samples, meter)]
        y = torch.from_numpy(np.concatenate(blocks, -1)).movedim(0, -1)
        return (y if signal.ndim == 2 else y[0]).to(signal.device)

    def _prepare_transmission(
        self, signal: Tensor, snr_db: Tensor | None, seed: int | None, offset: int, meter: PowerMeter | None
    ) -> tuple[np.ndarray, ChannelRealization]:
        """Return the transmitted samples, [batch, symbols], and their channel realization."""
        if not isinstance(signal, Tensor) or not signal.is_complex() or signal.ndim not in (1, 2):
            raise InputError(
                "signal must be a complex tensor, [symbols] or [batch, symbols]: see torch.view_as_complex"
            )
        samples = self.simulator.apply_tx_impairments(_to_numpy_batch(signal), meter)
        row_snr_db = None
        if snr_db is not None:
            row_snr_db = torch.as_tensor(snr_db).float().numpy(force=True)
            if row_snr_db.size not in (1, len(samples)) or not (np.abs(row_snr_db) <= 100).all():
                raise InputError("snr_db must be between -100 and 100, with one value or one for each row")
        if seed is None:
            seed = int(torch.randint(2**62, ()))
        return samples, self.simulator.create_realization(seed, offset, row_snr_db)


class _ChannelGradient(torch.autograd.Function):
    """Attaches a gradient to `output`. In each slot it is Mx + w, and the noiseless response to unit vectors is M."""

    @staticmethod
    def forward(
        ctx: Any,
        transmitted: Tensor,
        output: Tensor,
        compute_response: Callable[[np.ndarray], np.ndarray],
        stream_count: int,
    ) -> Tensor:
        ctx.compute_response = compute_response
        ctx.stream_count = stream_count
        return output.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        output_gradient = _to_numpy_batch(gradient)
        input_gradient = np.empty_like(output_gradient)
        slot_starts = np.arange(0, output_gradient.shape[1], ctx.stream_count)
        for stream in range(ctx.stream_count):
            probe = np.zeros_like(output_gradient)
            probe[:, stream :: ctx.stream_count] = 1
            slot_sums = np.add.reduceat(ctx.compute_response(probe).conj() * output_gradient, slot_starts, 1)
            stream_gradient = input_gradient[:, stream :: ctx.stream_count]
            stream_gradient[:] = slot_sums[:, : stream_gradient.shape[1]]
        return torch.from_numpy(input_gradient).reshape(gradient.shape).to(gradient.device), None, None, None


def _to_numpy_batch(signal: Tensor) -> np.ndarray:
    array = np.ascontiguousarray(signal.numpy(force=True), np.complex64)
    return array[None] if array.ndim == 1 else array
