"""Installs updates on a receiver: verify the manifest, collect and test the components, store them, then swap."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, ValidationError

from semlink.components.analog_delivery import demodulate_weights
from semlink.components.component import Component, create_adapter
from semlink.components.file_format import pack_component
from semlink.components.manifest import Manifest, ManifestEntry, get_pushes_by_task, verify_challenge, verify_manifest
from semlink.errors import ConflictError, InputError, SemlinkError
from semlink.inference.receiver import Receiver
from semlink.io.files import read_file, write_atomically
from semlink.io.tensor_file import pack_tensor_file, read_tensor_file
from semlink.radio.signal import Received

_logger = logging.getLogger(__name__)


class _StaleRecord(BaseModel):
    """The tasks that are stale while the manifest with this `sequence` is installed."""

    sequence: int
    tasks: frozenset[str]


class Installer:
    """Stores a receiver's manifest and components in one file, so that a crash leaves the old set or the new one.

    It trusts `trusted_key`, an Ed25519 public key in hex, or else pins the first key that authenticates.
    `prepare` is called with each component before it serves. `stale_tasks` are the tasks for which the installed
    component, or its absence, is known to differ from the desired state. They persist across restarts.
    """

    def __init__(
        self,
        name: str,
        receiver: Receiver,
        directory: Path,
        trusted_key: str | None = None,
        prepare: Callable[[Component], None] = lambda component: None,
    ) -> None:
        self._receiver = receiver
        self._trusted_key = trusted_key
        self._prepare = prepare
        self._state_path = directory / "installed.safetensors"
        self._key_path = directory / "basestation.pub"
        self._stale_path = directory / "stale.json"
        self.manifest = Manifest(receiver=name, sequence=0, base=receiver.model.digest, entries={})
        self.stale_tasks = frozenset[str]()
        self._pending_manifest = self.manifest
        self._components_by_push: dict[str, Component] = {}  # Of the installed and the pending manifest.
        if self._state_path.exists():
            self._restore_components()
        if self._stale_path.exists():
            self._restore_stale_tasks()

    def authenticate_station(self, public_key: str, challenge: bytes, signature: bytes) -> None:
        """Raise unless the base station signed `challenge` with the trusted key. With none yet, pin `public_key`."""
        if self._trusted_key or self._key_path.exists():
            verify_challenge(challenge, signature, self._load_trusted_key())
        else:
            verify_challenge(challenge, signature, _parse_key(public_key, "the base station's key"))
            _write_state(self._key_path, public_key.encode())

    def set_desired_state(self, desired_pushes: Mapping[str, str]) -> None:
        """Update `stale_tasks` from the push id that each task should have."""
        installed_pushes = get_pushes_by_task(self.manifest.entries)
        stale_tasks = frozenset(task for task, _ in installed_pushes.items() ^ dict(desired_pushes).items())
        if stale_tasks != self.stale_tasks:
            self.stale_tasks = stale_tasks  # First, so that it applies even if the write fails.
            record = _StaleRecord(sequence=self.manifest.sequence, tasks=stale_tasks)
            _write_state(self._stale_path, record.model_dump_json().encode())

    def begin_update(self, signed_manifest: bytes) -> None:
        """Accept a manifest. If it needs no new component, this also installs it."""
        manifest = verify_manifest(signed_manifest, self._load_trusted_key())
        installed = self.manifest
        if manifest.receiver != installed.receiver:
            raise ConflictError(f"the manifest is for the receiver {manifest.receiver}, not {installed.receiver}")
        if manifest.sequence <= installed.sequence:
            raise ConflictError(
                f"manifest sequence {manifest.sequence} must be greater than installed sequence {installed.sequence}"
            )
        manifest.check_compatibility(self._receiver.model)
        self._pending_manifest = manifest
        self._release_unused_components()
        self._commit_if_complete()

    def get_missing_entries(self) -> dict[str, ManifestEntry]:
        """Return the pending manifest's entries whose components have not arrived, keyed by push id."""
        entries = self._pending_manifest.entries.values()
        return {entry.push: entry for entry in entries if entry.push not in self._components_by_push}

    def get_missing_entry(self, push_id: str) -> ManifestEntry:
        entry = self.get_missing_entries().get(push_id)
        if entry is None:
            raise ConflictError(f"no pending manifest expects a component for the push {push_id[:80]!r}")
        return entry

    def install_component_file(self, push_id: str, file: bytes) -> None:
        entry = self.get_missing_entry(push_id)
        component = Component(file, self._receiver.model)
        if component.digest != entry.digest:
            raise ConflictError(f"the component's digest is {component.digest}, but the manifest signs {entry.digest}")
        self._components_by_push[push_id] = component
        self._commit_if_complete()

    def install_analog_component(self, push_id: str, received: Received) -> None:
        """Install weights that arrived as analog symbols. They are noisy, so their digest is not checked."""
        entry = self.get_missing_entry(push_id)
        if entry.analog is None:
            raise ConflictError("the manifest does not allow analog delivery of this component")
        model = self._receiver.model
        shapes = create_adapter(model, entry.component).get_weight_shapes(entry.component.rank)
        weights = demodulate_weights(received, entry.analog.scale, shapes, entry.analog.min_snr_db)
        self._components_by_push[push_id] = Component(pack_component(entry.component, weights), model)
        self._commit_if_complete()

    def _commit_if_complete(self) -> None:
        if self.get_missing_entries():
            return
        manifest = self._pending_manifest
        self._pending_manifest = self.manifest  # A failure below abandons the update.
        components = self._prepare_components(manifest)
        files = {
            entry.push: torch.frombuffer(bytearray(components[task].file), dtype=torch.uint8)
            for task, entry in manifest.entries.items()
        }
        _write_state(self._state_path, pack_tensor_file(manifest, files))
        self._activate_components(manifest, components)
        with suppress(OSError):  # A leftover record has an earlier sequence, and is ignored.
            self._stale_path.unlink()

    def _prepare_components(self, manifest: Manifest) -> dict[str, Component]:
        components = {task: self._components_by_push[entry.push] for task, entry in manifest.entries.items()}
        for component in components.values():
            self._prepare(component)
        return components

    def _activate_components(self, manifest: Manifest, components: dict[str, Component]) -> None:
        self._receiver.components = components
        self.manifest = manifest
        self._pending_manifest = manifest
        self.stale_tasks = frozenset()
        self._release_unused_components()

    def _release_unused_components(self) -> None:
        push_ids = get_pushes_by_task(self.manifest.entries).values()
        self._components_by_push = {push_id: self._components_by_push[push_id] for push_id in push_ids}

    def _restore_components(self) -> None:
        model = self._receiver.model
        try:
            manifest, files, _ = read_tensor_file(self._state_path, Manifest)
        except (InputError, ConflictError) as error:
            self._mark_all_stale(error)
            return
        self.manifest.sequence = manifest.sequence
        # A component whose base task has changed is no longer desired, so its task is not stale.
        entries = {task: entry for task, entry in manifest.entries.items() if entry.component.is_compatible_with(model)}
        for task in manifest.entries.keys() - entries.keys():
            _logger.warning(
                "not restoring %s, which was built for another model", manifest.entries[task].component.name
            )
        try:
            self._components_by_push = {
                entry.push: Component(files[entry.push].numpy().tobytes(), model) for entry in entries.values()
            }
        except (InputError, ConflictError) as error:
            _logger.warning("starting with no components, because %s", error)
            self.stale_tasks = frozenset(entries)
            return
        manifest = manifest.model_copy(update={"entries": entries})
        self._activate_components(manifest, self._prepare_components(manifest))

    def _restore_stale_tasks(self) -> None:
        try:
            record = _StaleRecord.model_validate_json(read_file(self._stale_path))
        except InputError, ValidationError:
            self._mark_all_stale(InputError(f"{self._stale_path} is corrupt or unreadable"))
            return
        if record.sequence == self.manifest.sequence:
            self.stale_tasks |= record.tasks

    def _mark_all_stale(self, cause: SemlinkError) -> None:
        _logger.warning("every task is unavailable until the base station sends the desired state, because %s", cause)
        self.stale_tasks = frozenset([*self._receiver.model.tasks, *self.manifest.entries])

    def _load_trusted_key(self) -> Ed25519PublicKey:
        if self._trusted_key:
            return _parse_key(self._trusted_key, "SEMLINK_TRUSTED_KEY")
        return _parse_key(read_file(self._key_path).decode(errors="replace"), f"the pinned {self._key_path.name}")


def _parse_key(hex_key: str, source: str) -> Ed25519PublicKey:
    try:
        return Ed25519PublicKey.from_public_bytes(bytes.fromhex(hex_key))
    except ValueError as error:
        raise ConflictError(f"{source} is not an Ed25519 public key in hex: {error}") from error


def _write_state(path: Path, data: bytes) -> None:
    try:
        write_atomically(path, data)
    except OSError as error:
        raise SemlinkError(f"cannot write {path.name}: {error.strerror}") from error
