"""What the base station signs: the manifest of a receiver's components, and a receiver's challenge."""

from collections.abc import Mapping

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, Field
from pydantic_core import from_json

from semlink.components.file_format import MAX_COMPONENT_BYTES
from semlink.components.metadata import ComponentMetadata
from semlink.errors import ConflictError
from semlink.io.tensor_file import VersionedMetadata
from semlink.models.unified import UnifiedModel
from semlink.utils.validation import validate_model

_SIGNATURE_BYTES = 64
# Domain separation: a manifest is JSON, so a subscriber cannot get one signed by sending it as a challenge.
_CHALLENGE_PREFIX = b"semlink.v1.Subscribe\0"


class AnalogDelivery(BaseModel):
    """Permits installing noisy weights. `scale` is the factor that the symbols were divided by."""

    scale: float
    min_snr_db: float


class ManifestEntry(BaseModel):
    """One component. `push` is the id of the push that added it, and `digest` and `size` describe its file."""

    push: str
    component: ComponentMetadata
    digest: str
    size: int = Field(gt=0, le=MAX_COMPONENT_BYTES)
    analog: AnalogDelivery | None = None


class Manifest(VersionedMetadata):
    """All components of one receiver, keyed by task. `sequence` must increase, which prevents replay.

    `base` records the digest of the signer's model file. Compatibility depends only on each entry's own `base`.
    """

    receiver: str
    sequence: int
    base: str
    entries: dict[str, ManifestEntry]

    def check_compatibility(self, model: UnifiedModel) -> None:
        """Raise ConflictError if an entry's component was built for a task that differs in `model`."""
        for entry in self.entries.values():
            entry.component.check_base_model(model)


def get_pushes_by_task(entries: Mapping[str, ManifestEntry]) -> dict[str, str]:
    return {task: entry.push for task, entry in entries.items()}


def sign_manifest(manifest: Manifest, key: Ed25519PrivateKey) -> bytes:
    """Return the Ed25519 signature, followed by the JSON that it signs."""
    payload = manifest.model_dump_json(exclude_none=True).encode()
    return key.sign(payload) + payload


def verify_manifest(signed_manifest: bytes, key: Ed25519PublicKey) -> Manifest:
    """Invert `sign_manifest`. Nothing is parsed before the signature is verified."""
    signature = signed_manifest[:_SIGNATURE_BYTES]
    payload = signed_manifest[_SIGNATURE_BYTES:]
    try:
        key.verify(signature, payload)
    except InvalidSignature:
        raise ConflictError(
            "the manifest is corrupt, or not signed with the key that this receiver pinned", code="invalid_signature"
        ) from None
    manifest = validate_model(Manifest, from_json(payload))
    supported_format = Manifest.get_latest_format()
    if manifest.format != supported_format:
        raise ConflictError(
            f"the manifest has format {manifest.format}, and this receiver reads {supported_format}: upgrade it",
            code="unsupported_format",
        )
    return manifest


def sign_challenge(challenge: bytes, key: Ed25519PrivateKey) -> bytes:
    return key.sign(_CHALLENGE_PREFIX + challenge)


def verify_challenge(challenge: bytes, signature: bytes, key: Ed25519PublicKey) -> None:
    try:
        key.verify(signature, _CHALLENGE_PREFIX + challenge)
    except InvalidSignature:
        raise ConflictError(
            f"the base station does not hold the key {key.public_bytes_raw().hex()} that this receiver trusts "
            "(SEMLINK_TRUSTED_KEY, or else basestation.pub in its state directory)"
        ) from None
