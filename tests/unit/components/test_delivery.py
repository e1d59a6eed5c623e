"""Delivery of components to a receiver: digital and analog modes, signatures, and crashes."""

import errno
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import example, given, settings
from hypothesis import strategies as st

from semlink import Channel
from semlink.components.analog_delivery import modulate_weights
from semlink.components.component import Component
from semlink.components.digital_delivery import HarqBuffer, TransportBlockEncoder
from semlink.components.file_format import describe_component, list_shipped_components, pack_component
from semlink.components.manifest import AnalogDelivery, Manifest, ManifestEntry, sign_manifest, verify_manifest
from semlink.errors import ConflictError, SemlinkError
from semlink.inference.receiver import Receiver
from semlink.radio.link_adaptation import MCS_THRESHOLDS_DB, select_mcs_by_threshold
from semlink.radio.settings import ChannelSettings
from semlink.radio.signal import compute_energy
from semlink_receiver.installer import Installer

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
PUBLIC_KEY = KEY.public_key().public_bytes_raw().hex()


@pytest.fixture(scope="module")
def component(link):
    return Component(list_shipped_components()["classes-60"].read_bytes(), link.model)


@pytest.fixture
def receiver(link):
    return Receiver(link.model)


@pytest.fixture
def installer(receiver, tmp_path):
    return Installer("edge-1", receiver, tmp_path, PUBLIC_KEY)


@pytest.fixture
def provisioned_installer(installer, component):
    """It has installed `component` with sequence 1."""
    installer.begin_update(create_manifest(component))
    installer.install_component_file("push-1", component.file)
    return installer


def create_manifest(component, sequence=1, analog=None, key=KEY, digest=None, base=None, **overrides):
    entry = ManifestEntry(
        push=f"push-{sequence}",
        component=component.metadata.model_copy(update={"base": base or component.metadata.base}),
        digest=digest or component.digest,
        size=len(component.file),
        analog=analog,
    )
    manifest = Manifest(
        receiver="edge-1", sequence=sequence, base=component.metadata.base, entries={"classification": entry}
    )
    return sign_manifest(manifest.model_copy(update=overrides), key)


def get_digests(receiver):
    return [component.digest for component in receiver.components.values()]


@dataclass(frozen=True)
class RestoredState:
    sequence: int
    digests: tuple[str, ...] = ()


def restore_state(model, directory):
    """Return the state of a receiver that starts from `directory`."""
    receiver = Receiver(model)
    installer = Installer("edge-1", receiver, directory, PUBLIC_KEY)
    return RestoredState(installer.manifest.sequence, tuple(get_digests(receiver)))


def flip_bit(data):
    return data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]


def assert_unchanged(installer, receiver, component, directory):
    assert installer.manifest.sequence == 1
    assert get_digests(receiver) == [component.digest]
    assert restore_state(receiver.model, directory) == RestoredState(1, (component.digest,))


@settings(max_examples=10)
@example(b"a", 20, "awgn")
@given(st.binary(min_size=1, max_size=600), st.sampled_from([-8, 6, 20]), st.sampled_from(["awgn", "rayleigh"]))
def test_digital_delivery_is_exact(file, snr_db, channel_name):
    channel = Channel(channel=channel_name, snr_db=snr_db)
    mcs, repetition_count = select_mcs_by_threshold(channel.settings)
    encoder = TransportBlockEncoder(len(file), mcs)
    buffer = HarqBuffer(len(file), mcs)
    pending_indices = list(range(encoder.block_count))
    seeds = iter(range(16 * repetition_count))
    while pending_indices:
        assert buffer.assemble_file() is None
        signal = encoder.modulate_blocks(file, pending_indices)
        for _ in range(repetition_count):
            buffer.add_transmission(pending_indices, channel(signal, seed=next(seeds)))
        pending_indices = buffer.decode_blocks(pending_indices)
    assert buffer.assemble_file() == file


@pytest.mark.parametrize(("mcs", "threshold_db"), MCS_THRESHOLDS_DB.items(), ids=str)
def test_each_mcs_is_selected_at_its_threshold(mcs, threshold_db):
    selected_mcs, repetition_count = select_mcs_by_threshold(ChannelSettings(snr_db=threshold_db))
    assert selected_mcs == mcs
    assert repetition_count == 1


@pytest.mark.parametrize("mcs", MCS_THRESHOLDS_DB, ids=str)
def test_each_mcs_decodes_at_its_threshold_and_fails_3_db_below(mcs):
    file = np.random.default_rng(0).bytes(4 * 474)
    block_indices = [0, 1, 2, 3]
    signal = TransportBlockEncoder(len(file), mcs).modulate_blocks(file, block_indices)
    assert compute_energy(signal).mean() == pytest.approx(1, abs=0.05)

    def find_failed_blocks(snr_db):
        buffer = HarqBuffer(len(file), mcs)
        buffer.add_transmission(block_indices, Channel(snr_db=snr_db)(signal, seed=1))
        return buffer.decode_blocks(block_indices)

    assert find_failed_blocks(MCS_THRESHOLDS_DB[mcs]) == []
    assert find_failed_blocks(MCS_THRESHOLDS_DB[mcs] - 3) == block_indices


def test_manifest_of_another_checkpoint_is_accepted_if_its_components_are_compatible(installer, receiver, component):
    manifest = verify_manifest(create_manifest(component), KEY.public_key())
    installer.begin_update(sign_manifest(manifest.model_copy(update={"base": "sha256:0"}), KEY))
    installer.install_component_file("push-1", component.file)
    assert get_digests(receiver) == [component.digest]


def test_analog_weights_are_installed_with_the_channel_noise(installer, receiver, component, tmp_path):
    signal, scale = modulate_weights(component.weights)
    assert compute_energy(signal).mean() == pytest.approx(1)
    installer.begin_update(create_manifest(component, analog=AnalogDelivery(scale=scale, min_snr_db=0)))
    installer.install_analog_component("push-1", Channel(snr_db=10)(signal, seed=1))
    installed = receiver.components["classification"]
    noisy_signal, noisy_scale = modulate_weights(installed.weights)
    assert compute_energy(noisy_signal * noisy_scale / scale - signal).mean() == pytest.approx(0.1, rel=0.05)
    assert restore_state(receiver.model, tmp_path) == RestoredState(1, (installed.digest,))


@pytest.mark.parametrize(
    ("delivery", "message"),
    [(None, "does not allow analog"), (AnalogDelivery(scale=1, min_snr_db=0), "min_snr_db of 0 dB")],
)
def test_analog_weights_that_the_manifest_disallows_are_rejected(installer, component, delivery, message):
    signal, _ = modulate_weights(component.weights)
    installer.begin_update(create_manifest(component, analog=delivery))
    with pytest.raises(ConflictError, match=message):
        installer.install_analog_component("push-1", Channel(snr_db=-1)(signal))


@pytest.mark.parametrize(
    ("build_manifest", "message"),
    [
        (lambda component: flip_bit(create_manifest(component, 2)), "corrupt"),
        (lambda component: create_manifest(component, 2, key=Ed25519PrivateKey.generate()), "not signed with the key"),
        (lambda component: create_manifest(component, 1), "greater than installed sequence 1"),
        (lambda component: create_manifest(component, 2, base="sha256:0"), "sha256:0"),
        (lambda component: create_manifest(component, 2, receiver="edge-2"), "for the receiver edge-2"),
    ],
)
def test_invalid_manifest_is_rejected(provisioned_installer, receiver, component, tmp_path, build_manifest, message):
    with pytest.raises(ConflictError, match=message):
        provisioned_installer.begin_update(build_manifest(component))
    assert_unchanged(provisioned_installer, receiver, component, tmp_path)


@pytest.mark.parametrize(
    ("build_file", "code"),
    [
        (lambda component: flip_bit(component.file), "corrupt_file"),
        (lambda component: component.file[:-9], "corrupt_file"),
        (
            lambda component: pack_component(component.metadata, component.weights | {"head.bias": torch.ones(60)}),
            "conflict",
        ),
    ],
)
def test_invalid_file_is_rejected(provisioned_installer, receiver, component, tmp_path, build_file, code):
    provisioned_installer.begin_update(create_manifest(component, 2))
    with pytest.raises(SemlinkError) as error_info:
        provisioned_installer.install_component_file("push-2", build_file(component))
    assert error_info.value.code == code
    assert_unchanged(provisioned_installer, receiver, component, tmp_path)


def test_signed_file_with_nan_weights_is_rejected(provisioned_installer, receiver, component, tmp_path):
    file = pack_component(component.metadata, component.weights | {"head.bias": torch.full((60,), torch.nan)})
    provisioned_installer.begin_update(create_manifest(component, 2, digest=describe_component(file)["digest"]))
    with pytest.raises(SemlinkError, match="NaN"):
        provisioned_installer.install_component_file("push-2", file)
    assert_unchanged(provisioned_installer, receiver, component, tmp_path)


def test_full_disk_changes_nothing(provisioned_installer, receiver, component, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    provisioned_installer.begin_update(create_manifest(component, 2))
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(SemlinkError, match="No space left"):
        provisioned_installer.install_component_file("push-2", component.file)
    assert_unchanged(provisioned_installer, receiver, component, tmp_path)


def test_component_that_fails_to_compile_is_not_stored(receiver, component, tmp_path):
    def fail_compilation(component):
        raise RuntimeError("compilation failed")

    installer = Installer("edge-1", receiver, tmp_path, PUBLIC_KEY, fail_compilation)
    installer.begin_update(create_manifest(component))
    with pytest.raises(RuntimeError, match="compilation failed"):
        installer.install_component_file("push-1", component.file)
    assert restore_state(receiver.model, tmp_path) == RestoredState(0)


CRASH_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
import torch
torch.set_num_threads(1)
from semlink_receiver.installer import Installer
from semlink.models.checkpoint import load_model
from semlink.inference.receiver import Receiver

root = Path(sys.argv[1])
model = load_model()
for step in itertools.count():
    if not os.fork():
        installer = Installer("edge-1", Receiver(model), root / f"step-{step}", sys.argv[2])
        installer.begin_update((root / "1").read_bytes())
        installer.begin_update((root / "2").read_bytes())
        file = (root / "file").read_bytes()
        call_indices = itertools.count()
        def kill_at_step(frame, event, function):
            if event == "c_return" and function.__name__ in ("open", "write", "fsync", "replace", "mkdir", "rmdir"):
                if next(call_indices) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(kill_at_step)
        installer.install_component_file("push-2", file)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_kill_after_any_file_operation_leaves_the_old_state_or_the_new(link, component, tmp_path):
    (tmp_path / "file").write_bytes(component.file)
    (tmp_path / "1").write_bytes(create_manifest(component, entries={}))
    (tmp_path / "2").write_bytes(create_manifest(component, 2))
    subprocess.run([sys.executable, "-c", CRASH_SCRIPT, tmp_path, PUBLIC_KEY], check=True, timeout=120)
    states = {restore_state(link.model, directory) for directory in tmp_path.glob("step-*")}
    assert states == {RestoredState(1), RestoredState(2, (component.digest,))}
