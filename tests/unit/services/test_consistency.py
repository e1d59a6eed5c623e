"""A receiver never answers from outdated components, or from the data of a base station that it does not trust."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from semlink.components.component import create_adapter
from semlink.components.file_format import pack_component
from semlink.components.manifest import sign_challenge, verify_manifest
from semlink.components.metadata import ComponentMetadata
from semlink.errors import ConflictError, InputError, SemlinkError, UnavailableError
from semlink.inference.receiver import Receiver
from semlink.models.checkpoint import load_model
from semlink.protos.basestation_pb2 import Burst, DesiredState, GalleryChunk, Identity, Synced, Update
from semlink.protos.wire_pb2 import Offer
from semlink.radio.signal import Received
from semlink.schemas.frames import FrameHeader
from semlink_basestation import component_registry
from semlink_basestation.store import ImageRecord
from semlink_receiver import consistency
from semlink_receiver.consistency import SubscriptionState
from semlink_receiver.installer import Installer
from semlink_receiver.update_handler import UpdateHandler
from tests.helpers.inputs import CAT
from tests.helpers.processes import wait_until
from tests.helpers.station_harness import LocalNetwork

TRUSTED_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
TRUSTED_PUBLIC_KEY = TRUSTED_KEY.public_key().public_bytes_raw().hex()
UNUSABLE_SNR_DB = -28
STALE_MESSAGE = "has not installed the latest push or rollback for the task sentiment"


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture(scope="module")
def component_file(model):
    """Adds the label neutral to sentiment, and always predicts it."""
    task = model.get_task("sentiment")
    metadata = ComponentMetadata(
        name="neutral",
        base=model.digest,
        reads="sentiment",
        provides="sentiment",
        rate=task.rates.default,
        split=len(task.build_stages(model.core)) - 1,
        rank=1,
        labels=[*task.labels, "neutral"],
    )
    weights = create_adapter(model, metadata).create_initial_weights(1)
    weights["head.bias"][-1] = 99
    return pack_component(metadata, weights)


@pytest.fixture
def network(model, component_file, tmp_path, monkeypatch):
    monkeypatch.setattr(component_registry, "list_shipped_components", dict)
    monkeypatch.setattr(consistency, "SYNC_TIMEOUT_S", 120)  # No result below depends on the machine's speed.
    task = model.get_task("retrieval")
    with torch.inference_mode():
        embedding = task.decode(
            model.core, Received.from_noiseless(make_symbols(task)[None]), task.rates.default, ()
        ).numpy()
    encoder = SimpleNamespace(
        model=model, backbones=torch.nn.Module(), embed_images=lambda images: np.repeat(embedding, len(images), 0)
    )
    with LocalNetwork(encoder, tmp_path) as network:
        network.start_station()
        network.station.components.add_component(component_file)
        yield network


def make_symbols(task):
    return torch.ones(int(task.rates.default), dtype=torch.complex64)


def decode_task(receiver, task_name, gallery=""):
    model = receiver.receiver.model
    task = model.get_task(task_name)
    return receiver.decode(
        FrameHeader(task_name, task.rates.default, (), model.digest, gallery, None),
        Received.from_noiseless(make_symbols(task)),
    )


def predicts_neutral(receiver):
    return decode_task(receiver, "sentiment")["label"] == "neutral"


def search_gallery(receiver, gallery):
    return [match["id"] for match in decode_task(receiver, "retrieval", gallery)["matches"]]


def push_while_offline(network):
    network.disconnect_receiver(network.connect_receiver())
    assert network.push_component("neutral")["state"] == "waiting"


@pytest.fixture
def stale_receiver(network):
    """It missed a push, and its default channel cannot deliver it."""
    push_while_offline(network)
    network.set_default_snr(UNUSABLE_SNR_DB)
    return network.connect_receiver()


@pytest.fixture
def delivery_allowed(network, monkeypatch):
    """An event that blocks the base station's transmissions until it is set."""
    event = threading.Event()
    apply_channel = network.station.channel.apply_channel

    def apply_when_allowed(*arguments):
        event.wait()
        return apply_channel(*arguments)

    monkeypatch.setattr(network.station.channel, "apply_channel", apply_when_allowed)
    yield event
    event.set()


def test_missed_push_rejects_its_task_with_the_cause(stale_receiver):
    with pytest.raises(UnavailableError, match=f"{STALE_MESSAGE}: the channel is too poor"):
        predicts_neutral(stale_receiver)


def test_missed_push_leaves_other_tasks_available(stale_receiver):
    assert len(search_gallery(stale_receiver, "samples")) == 5


def test_reconciliation_is_retried_when_the_channel_recovers(network, stale_receiver):
    network.set_default_snr(30)
    assert wait_until(lambda: [predicts_neutral(stale_receiver)]) == [True]
    wait_until(lambda: network.list_replicas()[0]["problem"] is None)


def test_rolling_back_a_missed_push_restores_its_task(network, stale_receiver):
    assert network.roll_back(snr_db=30)["state"] == "served"
    assert not predicts_neutral(stale_receiver)


def test_missed_push_is_remembered_after_a_restart_without_the_base_station(network, stale_receiver):
    network.disconnect_receiver(stale_receiver)
    network.stop_station()
    with pytest.raises(UnavailableError, match=f"{STALE_MESSAGE}: the base station is down"):
        predicts_neutral(network.start_receiver())


def test_missed_rollback_rejects_its_task(network):
    receiver = network.connect_receiver()
    network.push_component("neutral")
    network.disconnect_receiver(receiver)
    network.roll_back()
    network.set_default_snr(UNUSABLE_SNR_DB)
    with pytest.raises(UnavailableError, match=STALE_MESSAGE):
        predicts_neutral(network.start_receiver())


def test_request_waits_for_reconciliation(network, delivery_allowed):
    push_while_offline(network)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(predicts_neutral, network.start_receiver())
        wait_until(lambda: network.station.receivers.list_sessions())
        delivery_allowed.set()
    assert future.result()


def test_request_is_rejected_when_reconciliation_exceeds_the_timeout(network, delivery_allowed, monkeypatch):
    push_while_offline(network)
    monkeypatch.setattr(consistency, "SYNC_TIMEOUT_S", 0.1)
    receiver = network.start_receiver()
    wait_until(lambda: receiver.guard.state is SubscriptionState.ONLINE)
    with pytest.raises(UnavailableError, match=f"{STALE_MESSAGE}: the update is in progress"):
        predicts_neutral(receiver)


def test_replica_that_fails_a_push_rejects_its_task(network, tmp_path, monkeypatch):
    def fail_update(signed_manifest):
        raise SemlinkError("the disk is full")

    healthy_replica = network.connect_receiver()
    failing_replica = network.connect_receiver(state=tmp_path / "replica")
    monkeypatch.setattr(failing_replica.installer, "begin_update", fail_update)
    assert network.push_component("neutral")["state"] == "failed"
    wait_until(lambda: network.list_replicas()[1]["problem"])
    assert predicts_neutral(healthy_replica)
    with pytest.raises(UnavailableError, match=f"{STALE_MESSAGE}.*the disk is full"):
        predicts_neutral(failing_replica)


def test_new_receiver_inherits_a_push_to_all(network):
    push_while_offline(network)
    assert predicts_neutral(network.start_receiver("edge-2"))


def test_receiver_that_first_subscribes_during_a_push_gets_it(network, delivery_allowed):
    network.connect_receiver()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(network.push_component, "neutral")
        late_receiver = network.connect_receiver("edge-2")
        delivery_allowed.set()
    assert [delivery["receiver"] for delivery in future.result()["deliveries"]] == ["edge-1", "edge-2"]
    assert predicts_neutral(late_receiver)


def test_current_receiver_answers_without_the_base_station(network):
    receiver = network.connect_receiver()
    network.push_component("neutral")
    network.stop_station()
    wait_until(lambda: receiver.guard.state is SubscriptionState.OFFLINE)
    assert predicts_neutral(receiver)


@pytest.mark.parametrize("filename", ["installed.safetensors", "stale.json"])
def test_corrupt_state_rejects_tasks_until_the_base_station_is_back(network, tmp_path, filename):
    network.disconnect_receiver(network.connect_receiver())
    network.stop_station()
    (tmp_path / "receivers" / "edge-1" / filename).write_bytes(b"corrupt")
    receiver = network.start_receiver()
    with pytest.raises(UnavailableError, match=STALE_MESSAGE):
        predicts_neutral(receiver)
    network.start_station()
    assert wait_until(lambda: [predicts_neutral(receiver)]) == [False]


def test_missed_deletion_is_applied_before_a_search(network):
    network.station.galleries.add_images("mine", {"kept": b"", "deleted": b""})
    receiver = network.connect_receiver()
    network.stop_station()
    network.start_station(subscription_port=0)
    network.station.galleries.delete_images("mine", "deleted")
    network.stop_station()
    network.start_station()
    wait_until(
        lambda: network.station.receivers.list_sessions() and receiver.guard.state is not SubscriptionState.OFFLINE
    )
    assert search_gallery(receiver, "mine") == ["kept"]


def test_untrusted_station_provides_no_gallery(network):
    receiver = network.connect_receiver(trusted_key=TRUSTED_PUBLIC_KEY)
    network.station.galleries.add_images("foreign", {"photo": b""})
    with pytest.raises(UnavailableError, match=f"does not hold the key {TRUSTED_PUBLIC_KEY}"):
        search_gallery(receiver, "foreign")
    assert receiver.receiver.galleries == {}


def test_station_lists_a_receiver_that_rejects_its_key(network):
    network.connect_receiver(trusted_key=TRUSTED_PUBLIC_KEY)
    (row,) = network.http.get("/v1/receivers").json()
    assert not row["synced"]
    assert "does not hold the key" in row["problem"]


def test_station_with_another_key_than_the_pinned_one_changes_nothing(network, tmp_path):
    receiver = network.connect_receiver()
    network.station.galleries.add_images("mine", {"trusted": b""})
    network.push_component("neutral")
    network.stop_station()
    network.start_station(state=tmp_path / "other")
    wait_until(lambda: network.station.receivers.list_sessions())
    network.station.galleries.add_images("mine", {"untrusted": b""})
    assert search_gallery(receiver, "mine") == ["trusted"]
    assert predicts_neutral(receiver)


def test_thumbnails_are_not_cacheable(network):
    network.station.galleries.add_images("mine", {"cat": CAT.read_bytes()})
    assert network.http.get("/v1/galleries/mine/thumbnails/cat").headers["cache-control"] == "no-store"


def test_close_joins_the_background_threads(network):
    receiver = network.connect_receiver()
    names = {"reconciler", "subscription"}
    assert names <= {thread.name for thread in threading.enumerate()}
    receiver.subscription.close()
    network.stop_station()
    assert not names & {thread.name for thread in threading.enumerate()}


def make_handler(model, directory, trusted_key):
    receiver = Receiver(model)
    return UpdateHandler(receiver, Installer("edge-1", receiver, directory, trusted_key))


def make_identity(challenge, key=TRUSTED_KEY):
    return Update(identity=Identity(public_key=TRUSTED_PUBLIC_KEY, signature=sign_challenge(challenge, key)))


@pytest.mark.parametrize("trusted_key", [TRUSTED_PUBLIC_KEY, None])
def test_public_key_without_its_private_key_is_rejected(model, tmp_path, trusted_key):
    handler = make_handler(model, tmp_path, trusted_key)
    with pytest.raises(ConflictError, match="does not hold the key"):
        handler.apply_update(make_identity(handler.begin_subscription(), Ed25519PrivateKey.generate()))
    assert not (tmp_path / "basestation.pub").exists()


def test_signature_of_an_earlier_subscription_is_rejected(model, tmp_path):
    handler = make_handler(model, tmp_path, TRUSTED_PUBLIC_KEY)
    identity = make_identity(handler.begin_subscription())
    handler.apply_update(identity)
    handler.begin_subscription()
    with pytest.raises(ConflictError, match="does not hold the key"):
        handler.apply_update(identity)


@pytest.mark.parametrize(
    "update",
    [
        Update(gallery=GalleryChunk(name="mine", ids=["photo"], embeddings=bytes(4))),
        Update(drop_gallery="mine"),
        Update(drop_photos=GalleryChunk(name="mine", ids=["photo"])),
        Update(synced=Synced()),
        Update(desired=DesiredState(pushes={"sentiment": "push-1"})),
        Update(burst=Burst(transfer="transfer-1")),
    ],
    ids=lambda update: update.WhichOneof("content"),
)
def test_update_before_authentication_is_rejected(model, tmp_path, update):
    handler = make_handler(model, tmp_path, TRUSTED_PUBLIC_KEY)
    handler.begin_subscription()
    with pytest.raises(ConflictError, match="has not proved"):
        handler.apply_update(update)


def test_signed_challenge_is_not_a_signed_manifest():
    payload = b'{"format":1,"receiver":"edge-1","sequence":1,"base":"","entries":{}}'
    with pytest.raises(ConflictError, match="not signed"):
        verify_manifest(sign_challenge(payload, TRUSTED_KEY) + payload, TRUSTED_KEY.public_key())


def build_offer_with_changed_task(model, task_name):
    task_infos = [
        info | {"digest": "sha256:0"} if info["name"] == task_name else info
        for info in Receiver(model).describe_tasks()
    ]
    return Offer(receiver="edge-1", model="sha256:1", tasks_json=json.dumps(task_infos))


@pytest.mark.parametrize("task_name", ["retrieval", "classification"])
def test_receiver_with_another_gallery_or_component_task_cannot_subscribe(network, model, task_name):
    network.station.receivers._check_model_compatibility(build_offer_with_changed_task(model, "image"))  # The control.
    with pytest.raises(ConflictError, match=task_name):
        network.station.receivers._check_model_compatibility(build_offer_with_changed_task(model, task_name))


def test_stored_image_that_cannot_be_reencoded_is_retained_and_not_searched(network, monkeypatch):
    def reject_images(images_by_id):
        raise InputError("its ICC profile is invalid")

    station = network.station
    station.galleries.add_images("mine", {"current": b""})
    station.store.add_images("mine", "sha256:0", [ImageRecord("stale", b"", b"original")])
    monkeypatch.setattr(station.galleries._encoder, "embed_images", reject_images)
    station.galleries.prepare_galleries()
    assert search_gallery(network.connect_receiver(), "mine") == ["current"]
    assert station.store.read_image("mine", "stale") == b"original"
