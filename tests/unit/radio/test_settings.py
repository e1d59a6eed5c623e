"""Validation, overrides and serialization of channel settings."""

import math
from typing import get_type_hints

import pytest
from pydantic import TypeAdapter

from semlink import Channel
from semlink.errors import InputError
from semlink.radio.settings import ChannelOptions, ChannelSettings, ChannelSettingsDict
from tests.helpers.signals import CHANNEL_CASES


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"snr_db": math.nan}, "snr_db.*finite"),
        ({"channel": "fixed", "h": [[1, 2], [3]]}, "shape 2 × 2"),
        ({"channel": "fixed", "h": [[1, 2]], "rx_antennas": 2}, "shape 2 × 2"),
        ({"channel": "fixed"}, "needs h"),
        ({"channel": "fixed", "h": [[math.inf]]}, "finite"),
        ({"channel": "fixed", "h": [[1, 2], [2, 4]], "equalizer": "zf"}, "singular"),
        ({"channel": "rayleigh", "tx_antennas": 2, "equalizer": "zf"}, "as many receive"),
        ({"channel": "trace"}, "trace_snr_db or trace_gain"),
        ({"trace_snr_db": [1], "snr_db": 3}, "which sets the SNR"),
        ({"k_factor": 9}, "does not apply to the awgn"),
        ({"channel": "rayleigh", "coherence": 4, "doppler_hz": 9}, "coherence and doppler_hz"),
        ({"snr": 3}, "did you mean snr_db"),
        ({"qam": 32}, "qam must be"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        Channel(**settings)


@pytest.fixture
def defaults():
    return ChannelSettings(channel="rayleigh", snr_db=3, coherence=4, csi="pilots", pilots=4, qam=16)


def test_with_overrides_drops_inapplicable_defaults(defaults):
    settings = defaults.with_overrides({"csi": "perfect", "doppler_hz": 5, "qam": None})
    assert settings.dump_effective() == ChannelSettings(channel="rayleigh", snr_db=3, doppler_hz=5).dump_effective()


def test_snr_trace_replaces_the_default_snr(defaults):
    assert "snr_db" not in defaults.with_overrides({"trace_snr_db": [1]}).dump_effective()


@pytest.mark.parametrize("settings", CHANNEL_CASES, ids=str)
def test_effective_settings_reconstruct_the_channel(settings):
    original = ChannelSettings(**settings)
    assert ChannelSettings(**original.dump_effective()).model_dump() == original.model_dump()


def test_typed_dict_declares_every_setting():
    assert get_type_hints(ChannelSettingsDict).keys() == ChannelOptions.model_fields.keys()


@pytest.mark.parametrize("settings", [*CHANNEL_CASES, {"trace_gain": [1, 2j], "qam": 4, "clip_db": 3}], ids=str)
def test_effective_settings_match_the_typed_dict(settings):
    effective = ChannelSettings(**settings).dump_effective()
    assert TypeAdapter(ChannelSettingsDict).validate_python(effective, strict=True) == effective
