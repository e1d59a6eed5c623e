"""A service's telemetry: JSON logs on standard error, and Prometheus metrics."""

import logging
import re
import secrets

from prometheus_client import Counter, Info
from pythonjsonlogger.json import JsonFormatter

from semlink import __version__
from semlink.settings import Settings

LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,64}")
_MODEL_INFO = Info("semlink_model", "The base model's hash, and semlink's version.")
_FRAMES = Counter("semlink_frames", "Frames that this replica has handled.", ["status"])
_logger = logging.getLogger("semlink")


def start_logging(service: str, settings: Settings) -> None:
    handler = logging.StreamHandler()
    fields = {"service": service}
    if service == "receiver":
        fields["receiver"] = settings.receiver_name
    field_names = {"levelname": "level", "process": "pid"}
    handler.setFormatter(
        JsonFormatter(
            "%(levelname)s %(process)d %(message)s", rename_fields=field_names, static_fields=fields, timestamp=True
        )
    )
    logging.basicConfig(handlers=[handler])
    _logger.setLevel(settings.log_level.upper())


def set_model_info_metric(model_digest: str) -> None:
    _MODEL_INFO.info({"base": model_digest, "version": __version__})


def resolve_request_id(client_id: str) -> str:
    """Return the client's request id if it is safe to log, or else a new one."""
    return client_id if _REQUEST_ID.fullmatch(client_id) else secrets.token_hex(8)


def log_event(event: str, request_id: str, status: int, **fields: object) -> None:
    """Log one request. An error's message is omitted, since it may quote the input."""
    _logger.log(
        logging.WARNING if status >= 500 else logging.INFO,
        event,
        extra={"request_id": request_id, "status": status} | fields,
    )


def log_frame(request_id: str, status: int, **fields: object) -> None:
    _FRAMES.labels(status).inc()
    log_event("frame", resolve_request_id(request_id), status, **fields)
