"""The requests and responses of the base station's HTTP API."""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field

from semlink.radio.settings import ChannelSettingsDict, LinkOptions
from semlink.radio.symbol_counts import SymbolCounts
from semlink.schemas.requests import File
from semlink.utils.validation import NAME_PATTERN, AnyCase, Decibels

_COMPONENT_PATTERN = NAME_PATTERN.removesuffix("$") + r"(@[0-9]{1,9})?$"


class UpdateRequest(LinkOptions):
    """The fields of `POST /v1/rollbacks`. Without a receiver, an update goes to all."""

    bandwidth_hz: float = Field(1e6, gt=0, description="Time slots a second, for the report's airtime.")


class PushRequest(UpdateRequest):
    """The fields of `POST /v1/pushes`."""

    component: str = Field(pattern=_COMPONENT_PATTERN, description="NAME for its latest version, or NAME@VERSION.")
    mode: Annotated[Literal["digital", "analog"], AnyCase] = "digital"
    min_snr_db: Decibels | None = Field(
        None, description="The lowest SNR for analog delivery. By default, the component's."
    )
    replace: bool = Field(False, description="Install it even if the receiver loses labels that it has now.")


class GalleryImage(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str = Field(max_length=1024, pattern=r"^[^\x00-\x1f]+$")
    image: File


class GalleryRequest(BaseModel):
    """The fields of `POST /v1/galleries/{name}`."""

    model_config = ConfigDict(extra="forbid")

    photos: list[GalleryImage] = Field(min_length=1, max_length=256)


class GalleryRow(TypedDict):
    """A gallery's name and its number of images."""

    name: str
    photos: int


class GalleryContents(GalleryRow):
    ids: list[str]


class PublicKeyResponse(TypedDict):
    """An Ed25519 public key, in hex."""

    public_key: str


class ComponentSummary(TypedDict):
    """A component's metadata, with its file's count of weight values, size and digest."""

    format: int
    name: str
    base: str
    reads: str
    provides: str
    kind: str
    rate: float
    split: int
    rank: int
    labels: list[str]
    min_snr_db: float
    calibration: list[float] | None
    values: int
    bytes: int
    digest: str


class ComponentRow(ComponentSummary):
    """One stored version of a component. `fits` says whether it is compatible with the base station's model."""

    version: int
    fits: bool


class ReceiverRow(TypedDict):
    """A connected replica of a receiver, or an offline receiver. `base` is the digest of its model file."""

    name: str
    desired: list[str]
    connected: bool
    base: str | None
    components: list[str]
    sequence: int | None
    synced: bool
    problem: str | None


class PushProgress(TypedDict):
    """`share` is the fraction of the part's transport blocks that the receiver has decoded."""

    receiver: str
    part: Literal["manifest", "component"]
    share: float


class CodingReport(TypedDict):
    bits_per_symbol: int
    code_rate: float
    repeats: int


class WholeModelCost(TypedDict):
    """The cost of sending the whole model file with the same MCS and no retransmission."""

    bytes: int
    symbols: int
    airtime_s: float


class DeliveryReport(TypedDict):
    """The update of one replica. `installed` maps each component's name to its digest."""

    receiver: str
    sequence: int
    installed: dict[str, str]
    link: ChannelSettingsDict
    coding: CodingReport
    digital_bytes: int
    symbols: SymbolCounts
    retransmissions: int
    airtime_s: float
    manifest_airtime_s: float
    whole_model: WholeModelCost


class AirtimeReport(TypedDict):
    one_by_one: float
    broadcast: float


class PushParameters(TypedDict):
    """A rollback has no `component`, `mode` or `bytes`."""

    component: NotRequired[str]
    mode: NotRequired[str]
    bytes: NotRequired[int]
    seed: int | None
    bandwidth_hz: float


class PushJob(PushParameters):
    """A push or a rollback. `away` names the offline receivers. A failed or waiting job has an error's fields."""

    id: str
    state: Literal["running", "served", "failed", "waiting"]
    progress: NotRequired[PushProgress]
    status: NotRequired[int]
    detail: NotRequired[str]
    code: NotRequired[str]
    parameter: NotRequired[str]
    deliveries: NotRequired[list[DeliveryReport]]
    away: NotRequired[list[str]]
    airtime_s: NotRequired[AirtimeReport]
