"""The transmitter's readiness check and its cache of channel defaults, with a mock channel service."""

import json
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from semlink.errors import UnavailableError
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.settings import Settings
from semlink_transmitter.channel_defaults import ChannelDefaultsCache
from semlink_transmitter.inference_service import InferenceService
from tests.helpers.inputs import INPUTS


@pytest.fixture
def channel():
    mock_channel = create_autospec(ChannelClient, instance=True)
    mock_channel.describe_receiver.return_value.receiver = "edge-1"
    return mock_channel


def create_service(link, channel, *, changed_tasks=(), is_synced=True):
    """Return a service whose receiver has another checkpoint, which differs in `changed_tasks`."""
    task_infos = [
        task_info | {"digest": "sha256:changed"} if task_info["name"] in changed_tasks else task_info
        for task_info in link.receiver.describe_tasks()
    ]
    channel.describe_receiver.return_value = SimpleNamespace(
        receiver="edge-1", model="sha256:other", synced=is_synced, tasks_json=json.dumps(task_infos)
    )
    return InferenceService(Settings(), link.transmitter, channel)


def test_ready_if_only_some_tasks_differ(link, channel):
    create_service(link, channel, changed_tasks={"sentiment", "image"}).check_ready()
    channel.describe_receiver.assert_called_once_with("")


def test_not_ready_if_every_task_differs(link, channel):
    with pytest.raises(UnavailableError, match="sha256:other") as raised:
        create_service(link, channel, changed_tasks=INPUTS.keys()).check_ready()
    assert raised.value.code == "model_mismatch"


def test_not_ready_before_the_receiver_synchronizes(link, channel):
    with pytest.raises(UnavailableError, match="base station"):
        create_service(link, channel, is_synced=False).check_ready()


@pytest.mark.parametrize(("ttl_s", "expected_call_count"), [(1000, 1), (0, 2)])
def test_defaults_are_cached_until_they_expire(channel, ttl_s, expected_call_count):
    cache = ChannelDefaultsCache(channel, ttl_s)
    cache.get_defaults("edge-2")
    cache.get_defaults("edge-2")
    assert channel.get_defaults.call_count == expected_call_count


def test_clear_discards_cached_defaults(channel):
    channel.get_defaults.side_effect = ["old defaults", "new defaults"]
    cache = ChannelDefaultsCache(channel, ttl_s=1000)
    cache.get_defaults("edge-2")
    cache.clear()
    assert cache.get_defaults("edge-2") == "new defaults"


def test_empty_name_queries_the_first_receiver_by_name(channel):
    ChannelDefaultsCache(channel).get_defaults("")
    channel.get_defaults.assert_called_once_with("edge-1")
