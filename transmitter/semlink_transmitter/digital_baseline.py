"""The digital baseline for one request, with the symbol count that the semantic link would use for it.

The modules of `semlink.baselines` are imported on first use, because Sionna takes seconds to load.
"""

import threading

from semlink.client.base import make_request
from semlink.errors import BusyError, TooLargeError
from semlink.inference.receiver import serialize_result
from semlink.inference.transmitter import ReceiverLookup, Transmitter
from semlink.io.images import count_pixels, decode_image
from semlink.radio.settings import ChannelSettings, resolve_seed
from semlink.radio.symbol_counts import count_symbols
from semlink.schemas.deadlines import estimate_fading_time_s
from semlink.schemas.requests import DigitalRequest, Request
from semlink.schemas.responses import DigitalResponse
from semlink.tasks.base import Sample
from semlink.utils.batching import unwrap_result
from semlink.utils.optional_dependencies import explain_missing_module

_MAX_FADING_TIME_S = 60
_MAX_DOPPLER_ANTENNA_PAIRS = 16  # Clarke's model takes about 50 MB for each pair across the probe's draws.
_BUSY_MESSAGE = "the digital baseline is busy with another message: retry shortly"


def check_fading_cost(symbol_count: int, settings: ChannelSettings) -> None:
    """Raise `TooLargeError` if link adaptation, which probes the channel many times, would take too long."""
    from semlink.baselines.coded_link import count_probe_symbols

    fading_time_s = estimate_fading_time_s(symbol_count + count_probe_symbols(symbol_count), settings)
    pair_count = settings.tx_antennas * settings.rx_antennas
    if fading_time_s > _MAX_FADING_TIME_S or (settings.doppler_hz and pair_count > _MAX_DOPPLER_ANTENNA_PAIRS):
        raise TooLargeError(
            f"the live digital baseline cannot simulate {symbol_count:,} symbols on {settings.channel} with "
            f"{settings.tx_antennas} × {settings.rx_antennas} antennas and time-varying fading within its limits: "
            "use fewer antennas, more subcarriers or a smaller input, or `semlink eval`"
        )


class DigitalBaseline:
    """Sends one message at a time, because each takes seconds."""

    def __init__(self, transmitter: Transmitter, lookup: ReceiverLookup) -> None:
        self._transmitter = transmitter
        self._lookup = lookup
        self._lock = threading.Lock()

    def check_idle(self) -> None:
        if self._lock.locked():
            raise BusyError(_BUSY_MESSAGE)

    def send_message(self, task_name: str, request: DigitalRequest) -> tuple[DigitalResponse, Request | None]:
        """Return the response. If its `result` needs the model, also return the noiseless request that computes it."""
        if not self._lock.acquire(blocking=False):
            raise BusyError(_BUSY_MESSAGE)
        try:
            return self._transmit_message(task_name, request)
        except ModuleNotFoundError as error:
            raise explain_missing_module(error) from None
        finally:
            self._lock.release()

    def _transmit_message(self, task_name: str, request: DigitalRequest) -> tuple[DigitalResponse, Request | None]:
        from semlink.baselines.coded_link import CodingConstraints
        from semlink.baselines.digital_link import check_message_size, transmit_sample
        from semlink.baselines.text_codecs import get_text_codec

        check_message_size(0, count_pixels(request.image or b""))
        frame = unwrap_result(self._transmitter.encode([(task_name, request)], self._lookup)[0])
        task = frame.task
        symbol_count = len(frame.symbols)
        seed = resolve_seed(request.seed)
        sample = Sample(
            text=request.text if request.text and "text" in task.inputs else "",
            image=decode_image(request.image) if request.image and "image" in task.inputs else None,
        )
        settings = self._lookup.get_channel_defaults(request.receiver or "").with_overrides(request.dump_overrides())
        check_fading_cost(symbol_count, settings)
        constraints = CodingConstraints(code="ldpc", modulation=request.modulation, code_rate=request.code_rate)
        text_codec = get_text_codec(self._transmitter.model)
        transmission = transmit_sample(sample, text_codec, symbol_count, settings, constraints, seed)
        response = DigitalResponse(
            task=frame.header.task,
            result=None,
            lost=transmission.loss_reason,
            bits=transmission.bit_count,
            coding=transmission.coding,
            link={**settings.dump_effective(), "seed": seed, "symbols": count_symbols(symbol_count, 0, settings)},
        )
        received_sample = transmission.sample
        if received_sample is None:
            return response, None
        results = task.metric.predict_from_source([received_sample])
        if results:
            response["result"] = serialize_result(results[0])
            return response, None
        noiseless_request = make_request(
            text=received_sample.text or None,
            image=received_sample.image,
            rate=task.rates.highest,
            channel="ideal",
            gallery=request.gallery,
            receiver=request.receiver,
        )
        return response, noiseless_request
