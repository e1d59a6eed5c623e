"""The gRPC API of a running channel service."""

import base64
import json
import subprocess

import grpc
import numpy as np
import pytest
import torch

from semlink import Channel
from semlink.errors import ConflictError, InputError
from semlink.protos.channel_pb2 import ReceiverName, SentChunk
from semlink.protos.channel_pb2_grpc import ChannelStub
from semlink.radio.settings import LinkOptions
from semlink.schemas.frames import FrameHeader
from semlink.serving.grpc import serde
from semlink.serving.grpc.channel_client import ChannelClient, OutgoingFrame
from semlink.settings import Settings
from tests.helpers.processes import open_grpc_channel


@pytest.fixture
def stub(deployment):
    with open_grpc_channel(deployment.channel_address) as channel:
        yield ChannelStub(channel)


def build_frame(digest, symbol=1):
    return OutgoingFrame(FrameHeader("sentiment", 2, (), digest), np.full(2, symbol, np.complex64), LinkOptions(), "")


def test_get_defaults_reflects_a_change_over_http(stub, client):
    try:
        client.channel_defaults(channel="rician", k_factor=9)
        assert serde.deserialize_struct(stub.GetDefaults(ReceiverName()))["k_factor"] == 9
    finally:
        client.channel_defaults(channel="awgn")


def test_rejected_frames_do_not_fail_their_batch(deployment, link):
    digest = link.model.get_task_digest("sentiment")
    frames = [build_frame(digest), build_frame("sha256:other"), build_frame(digest), build_frame(digest, np.nan)]
    channel = ChannelClient(Settings(channel_address=deployment.channel_address))
    first, mismatch_error, third, nan_error = channel.transmit_frames(frames)
    assert isinstance(mismatch_error, ConflictError)
    assert mismatch_error.code == "model_mismatch"
    assert "sha256:other" in str(mismatch_error)
    assert type(nan_error) is InputError
    assert "label" in first.decode_result.result
    assert "label" in third.decode_result.result


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(b"", "empty"), (b"123", "whole number|multiple of"), (np.complex64("nan").tobytes(), "NaN|finite")],
)
def test_invalid_signal_is_an_invalid_argument(stub, samples, cause):
    with pytest.raises(grpc.RpcError, match=cause) as raised:
        list(stub.Apply(iter([SentChunk(samples=samples)])))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.requires_program("grpcurl")
def test_grpcurl_applies_the_channel_through_reflection(deployment):
    sent = np.array([1, 1j, -1, 2, 3], np.complex64)
    settings = {"channel": "rayleigh", "tx_antennas": 2, "rx_antennas": 2}
    chunks = [{"samples": base64.b64encode(part).decode()} for part in (sent[:3], sent[3:])]
    chunks[0] |= {"settings": settings, "seed": 1}
    data = "".join(map(json.dumps, chunks))
    command = ["grpcurl", "-plaintext", "-d", data, deployment.channel_address, "semlink.v1.Channel/Apply"]
    output = subprocess.check_output(command, text=True)
    *replies, last_reply = json.loads("[" + output.replace("}\n{", "},{") + "]")
    received = np.frombuffer(b"".join(base64.b64decode(reply["signal"]["samples"]) for reply in replies), np.complex64)
    np.testing.assert_allclose(received, Channel(**settings)(torch.from_numpy(sent), seed=1).symbols, rtol=1e-4)
    assert last_reply["report"]["measured"]["input_power"] == pytest.approx(16 / 5)
