"""The transmitter's Prometheus metrics: each message's symbol counts, and its time in each hop."""

from typing import cast

from prometheus_client import Counter, Histogram

from semlink.schemas.responses import InferResponse
from semlink.serving.telemetry import LATENCY_BUCKETS_S

_HOP_SECONDS = Histogram(
    "semlink_hop_seconds", "A message's time in each hop.", ["task", "hop"], buckets=LATENCY_BUCKETS_S
)
_SENT_SYMBOLS = Counter("semlink_symbols", "Symbols sent, as payload, pilots and side information.", ["task", "part"])


def record_response(response: InferResponse, total_time_s: float) -> dict[str, str | int]:
    """Update the metrics, and return the fields for the request log. The hop `total` includes queues and networks."""
    task_name = response["task"]
    symbol_counts = response["link"]["symbols"]
    for hop, time_ms in cast(dict[str, float], response["timing_ms"]).items():
        _HOP_SECONDS.labels(task_name, hop).observe(time_ms / 1000)
    _HOP_SECONDS.labels(task_name, "total").observe(total_time_s)
    for part in ("payload", "pilots", "side"):
        _SENT_SYMBOLS.labels(task_name, part).inc(symbol_counts[part])
    return {"task": task_name, "receiver": response["receiver"], "symbols": symbol_counts["total"]}
