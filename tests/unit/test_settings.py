"""Parsing of the SEMLINK_ environment variables."""

import pytest

from semlink.errors import InputError
from semlink.settings import read_settings


def test_plugins_are_a_comma_separated_list(monkeypatch):
    monkeypatch.setenv("SEMLINK_PLUGINS", " first, second.module,,")
    assert read_settings().plugins == ("first", "second.module")


def test_repeated_receiver_names_are_replicas(monkeypatch):
    monkeypatch.setenv("SEMLINK_RECEIVERS", "a=127.0.0.1:1, b=127.0.0.1:2,a=127.0.0.1:3")
    assert read_settings().receivers == {"a": "127.0.0.1:1,127.0.0.1:3", "b": "127.0.0.1:2"}


def test_invalid_variable_is_named(monkeypatch):
    monkeypatch.setenv("SEMLINK_DEADLINE_S", "soon")
    with pytest.raises(InputError, match="deadline_s") as error:
        read_settings()
    assert error.value.code == "invalid_setting"
