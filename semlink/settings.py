"""Settings from the environment. Each has a `SEMLINK_` variable and a safe default."""

import os
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import platformdirs
from pydantic import BaseModel, Field, FilePath, field_validator, model_validator

from semlink.errors import InputError
from semlink.utils.validation import NAME_PATTERN, AnyCase, Decibels, validate_model

PREFIX = "SEMLINK_"
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Secret = Annotated[str | None, Field(pattern=r"^[!-~]+$", repr=False)]


class TlsFiles(NamedTuple):
    """The certificate authority's certificate, and this service's private key and certificate."""

    ca: Path
    key: Path
    cert: Path


class Settings(BaseModel):
    state: Path = platformdirs.user_state_path("semlink")
    cache: Path = platformdirs.user_cache_path("semlink")
    model: Path | None = None
    backbones: Path | None = None
    engine: Literal["auto", "openvino", "cuda", "torch"] = "auto"
    plugins: tuple[str, ...] = ()

    token: Secret = None
    token_file: Path | None = None
    receiver_token: Secret = None
    api_key: Secret = None
    tls_ca: FilePath | None = None
    tls_key: FilePath | None = None
    tls_cert: FilePath | None = None
    https: bool = False

    deadline_s: float = Field(30, ge=2, le=86_400)
    log_level: Annotated[Literal["info", "warning", "error"], AnyCase] = "info"
    metrics_port: int | None = Field(None, ge=1, le=65535)

    host: str = "127.0.0.1"
    grpc_host: str = "127.0.0.1"
    transmitter_port: int = Field(8000, ge=1, le=65535)
    basestation_port: int = Field(8001, ge=1, le=65535)
    channel_port: int = Field(50051, ge=1, le=65535)
    receiver_port: int = Field(50052, ge=1, le=65535)
    subscription_port: int = Field(50053, ge=1, le=65535)

    channel_address: str = "127.0.0.1:50051"
    subscription_address: str = "127.0.0.1:50053"
    basestation_url: str | None = Field(None, pattern=r"^https?://[^/]")
    receiver_name: str = Field("edge-1", pattern=NAME_PATTERN)
    receivers: dict[str, str] = Field({"edge-1": "127.0.0.1:50052"}, min_length=1)
    receiver_snr_db: dict[str, Decibels] = {}
    trusted_key: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    channel_defaults: str = "{}"
    fixed_defaults: bool = False
    exit_with_stdin: bool = False

    @field_validator("plugins", mode="before")
    @classmethod
    def _parse_list(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return [name.strip() for name in value.split(",") if name.strip()]

    @field_validator("receivers", "receiver_snr_db", mode="before")
    @classmethod
    def _parse_pairs(cls, value: object) -> object:
        """Parse NAME=VALUE,NAME=VALUE. The values of a repeated name, which are replicas, are joined with commas."""
        if not isinstance(value, str):
            return value
        values_by_name: dict[str, list[str]] = {}
        for entry in value.split(","):
            pair = entry.strip().split("=")
            if len(pair) != 2:
                raise ValueError("expected NAME=VALUE,NAME=VALUE")
            values_by_name.setdefault(pair[0], []).append(pair[1])
        return {name: ",".join(values) for name, values in values_by_name.items()}

    @model_validator(mode="after")
    def _check_tls_files(self) -> Self:
        if (self.tls_key or self.tls_cert or self.https) and not self.get_tls_files():
            raise ValueError("TLS needs all of TLS_CA, TLS_KEY and TLS_CERT")
        return self

    @property
    def grace_s(self) -> float:
        """The shutdown grace period for requests in flight."""
        return 2 * self.deadline_s

    def get_tls_files(self) -> TlsFiles | None:
        if self.tls_ca and self.tls_key and self.tls_cert:
            return TlsFiles(ca=self.tls_ca, key=self.tls_key, cert=self.tls_cert)
        return None

    def get_local_url(self, port: int) -> str:
        scheme = "https" if self.https else "http"
        return f"{scheme}://{format_local_address(self.host, port)}"


def read_settings() -> Settings:
    """Read the settings from the environment. An empty variable counts as unset."""
    variables = {name: os.environ.get(PREFIX + name.upper()) for name in Settings.model_fields}
    try:
        return validate_model(Settings, {name: value for name, value in variables.items() if value})
    except InputError as error:
        raise InputError(f"a {PREFIX} variable is invalid: {error}", code="invalid_setting") from None


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def format_local_address(host: str, port: int) -> str:
    """Return the address at which a local client reaches a server that listens on `host`."""
    return format_address(_LOOPBACK_BY_WILDCARD.get(host, host), port)
