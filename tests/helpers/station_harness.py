"""A base station, a channel and receivers in one process, connected by real gRPC on loopback."""

import time
from contextlib import ExitStack

from fastapi.testclient import TestClient

from semlink.inference.receiver import Receiver
from semlink.protos import basestation_pb2, basestation_pb2_grpc, channel_pb2, channel_pb2_grpc
from semlink.protos.receiver_pb2 import ReceivedBatch, ReceivedChunk
from semlink.schemas.basestation import PushRequest, UpdateRequest
from semlink.serving.grpc import serde
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.serving.grpc.server import start_server
from semlink.serving.launcher import find_free_ports
from semlink.settings import Settings
from semlink_basestation.service import build_app
from semlink_basestation.station import BaseStationService
from semlink_channel.service import ChannelService
from semlink_receiver.consistency import ConsistencyGuard
from semlink_receiver.installer import Installer
from semlink_receiver.service import ReceiverService
from semlink_receiver.subscription import SubscriptionClient
from semlink_receiver.update_handler import UpdateHandler
from tests.helpers.processes import wait_until


class LocalReceiver:
    def __init__(self, model, settings, name, state):
        self.receiver = Receiver(model)
        self.installer = Installer(name, self.receiver, state / "receivers" / name, settings.trusted_key)
        handler = UpdateHandler(self.receiver, self.installer)
        self.guard = ConsistencyGuard(handler)
        self.subscription = SubscriptionClient(handler, self.guard, settings)
        self._service = ReceiverService(handler, self.guard)

    def decode(self, header, received):
        """Return the result of one frame, or raise the error that the gRPC service reports."""
        (signal,) = serde.serialize_equalized(received.symbols.numpy(), received.snr.numpy())
        batch = ReceivedBatch(frames=[ReceivedChunk(header=serde.serialize_header(header), signal=signal)])
        (answers,) = self._service.ReceiveBatches(iter([batch]), None)
        serde.raise_failure(answers.outcomes[0].failure)
        return serde.deserialize_answer([answers.outcomes[0].answer]).result


class LocalNetwork(ExitStack):
    """Stops everything that it started on exit."""

    def __init__(self, encoder, state):
        super().__init__()
        channel_port, subscription_port = find_free_ports(2)
        self.settings = Settings(
            state=state,
            token="secret",
            channel_address=f"127.0.0.1:{channel_port}",
            subscription_address=f"127.0.0.1:{subscription_port}",
            subscription_port=subscription_port,
            channel_defaults='{"snr_db": 30}',
        )
        self._encoder = encoder
        self._station_stack = self.enter_context(ExitStack())
        register = channel_pb2_grpc.add_ChannelServicer_to_server
        channel = ChannelService(self.settings)
        server = start_server(channel, register, channel_pb2.DESCRIPTOR, self.settings, channel_port, lambda: None)
        self.callback(lambda: server.stop(None).wait())

    def start_station(self, **overrides):
        settings = self.settings.model_copy(update=overrides)
        self.station = BaseStationService(settings, self._encoder, ChannelClient(settings))
        self.http = self._station_stack.enter_context(
            TestClient(build_app(self.station), headers={"Authorization": "Bearer secret"})
        )
        server = start_server(
            self.station.receivers,
            basestation_pb2_grpc.add_BaseStationServicer_to_server,
            basestation_pb2.DESCRIPTOR,
            settings,
            settings.subscription_port,
            lambda: None,
            replicated=False,
        )
        self._station_stack.callback(lambda: server.stop(None).wait())

    def stop_station(self):
        self._station_stack.close()

    def start_receiver(self, name="edge-1", **overrides):
        settings = self.settings.model_copy(update=overrides)
        receiver = LocalReceiver(self._encoder.model, settings, name, settings.state)
        receiver.subscription.start()
        self.callback(receiver.subscription.close)
        return receiver

    def connect_receiver(self, name="edge-1", **overrides):
        """Start a receiver, and wait until the base station lists it as synchronized or failed."""
        replica_count = len(self.station.receivers.list_sessions(name))
        receiver = self.start_receiver(name, **overrides)
        wait_until(lambda: len(self.station.receivers.list_sessions(name)) > replica_count)
        wait_until(lambda: all(row["synced"] or row["problem"] for row in self.list_replicas(name)))
        return receiver

    def disconnect_receiver(self, receiver):
        replica_count = len(self.station.receivers.list_sessions())
        receiver.subscription.close()
        wait_until(lambda: len(self.station.receivers.list_sessions()) < replica_count)

    def list_replicas(self, name="edge-1"):
        return [row for row in self.station.list_receivers() if row["name"] == name]

    def set_default_snr(self, snr_db):
        self.station.channel.update_defaults({"snr_db": snr_db}, "Bearer secret")

    def push_component(self, component, **fields):
        return self._wait_for_job(self.station.submit_push(PushRequest(component=component, **fields), "test"))

    def roll_back(self, **fields):
        return self._wait_for_job(self.station.submit_rollback(UpdateRequest(**fields), "test"))

    def _wait_for_job(self, job):
        while job["state"] == "running":
            time.sleep(0.01)
            job = self.station.jobs.get_job(job["id"])
        return job
