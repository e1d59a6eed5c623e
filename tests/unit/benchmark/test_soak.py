"""The soak test's failover depends on the error's code, not on its message."""

from unittest.mock import create_autospec

import pytest

from semlink import Client
from semlink.benchmark.soak import _infer_with_failover
from semlink.errors import UnavailableError

ARGUMENTS = {"task": "text", "text": "a"}


def create_failing_client(error):
    client = create_autospec(Client, instance=True)
    client.infer.side_effect = error
    return client


def test_connection_failure_is_retried_on_the_fallback_client():
    client = create_failing_client(UnavailableError("any message", code="connection_failed"))
    fallback_client = create_autospec(Client, instance=True)
    assert _infer_with_failover(client, fallback_client, ARGUMENTS) is fallback_client.infer.return_value


def test_unavailable_upstream_is_not_retried():
    client = create_failing_client(UnavailableError("cannot reach the transmitter"))
    with pytest.raises(UnavailableError):
        _infer_with_failover(client, create_autospec(Client, instance=True), ARGUMENTS)
