"""The result rows of `semlink bench`."""

from typing import Literal, NotRequired, TypedDict

type Unit = Literal["ms", "s", "MB", "requests/s"]


class BenchmarkRow(TypedDict):
    """One measurement of semlink (`ours`) and of the baseline `peer` (`theirs`). A `speedup` above 1 favors semlink."""

    case: str
    peer: str
    speedup: float
    unit: Unit
    ours: float
    theirs: float
    p99_ms: NotRequired[float]
    peer_p99_ms: NotRequired[float]
    kernels_ms: NotRequired[float]
    peer_setting: NotRequired[str]
    requests: NotRequired[int]
    peer_requests: NotRequired[int]


def build_row(case: str, *, peer: str, unit: Unit, ours: float, theirs: float) -> BenchmarkRow:
    speedup = ours / theirs if unit == "requests/s" else theirs / ours
    return {"case": case, "peer": peer, "speedup": speedup, "unit": unit, "ours": ours, "theirs": theirs}
