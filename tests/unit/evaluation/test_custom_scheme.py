"""The power constraint, the symbol budget and the validation of a custom scheme."""

import sys

import numpy as np
import pytest

from semlink.errors import InputError


class HighPowerScheme:
    """Repeats one antipodal symbol with amplitude 1,000."""

    def encode(self, header, text, image):
        return np.full(header.symbols, 1000j if "wonderful" in text or "delight" in text else -1000j)

    def decode(self, header, symbols, snr):
        return {"label": "positive" if symbols.imag.sum() > 0 else "negative"}


class OverBudgetScheme(HighPowerScheme):
    def encode(self, header, text, image):
        return np.repeat(super().encode(header, text, image), 2)


class RealValuedScheme(HighPowerScheme):
    def encode(self, header, text, image):
        return super().encode(header, text, image).imag


class VariableLengthScheme(HighPowerScheme):
    def encode(self, header, text, image):
        return super().encode(header, text, image)[: 2 if "wonderful" in text else 1]


class EmptyResultScheme(HighPowerScheme):
    def decode(self, header, symbols, snr):
        return {}


def test_signal_is_normalized_to_unit_power(run_experiment):
    (row,) = run_experiment("sentiment", "sst2", f"{__name__}:HighPowerScheme", [-6], draw_count=60)
    assert row["value"] == pytest.approx(0.842, abs=0.025)  # 1 − Q(√(2 · 2 · SNR))


def test_message_over_its_symbol_budget_is_lost(run_experiment):
    (row,) = run_experiment("sentiment", "sst2", f"{__name__}:OverBudgetScheme", [-6], draw_count=60)
    assert row["lost"] == 32
    assert row["value"] == 0.5


@pytest.mark.parametrize(
    ("class_name", "cause"),
    [
        ("RealValuedScheme", "complex vector"),
        ("VariableLengthScheme", "for the same header"),
        ("EmptyResultScheme", "did not return a result"),
        ("UndefinedScheme", "cannot import"),
    ],
)
def test_invalid_scheme_is_rejected_with_the_cause(run_experiment, class_name, cause):
    with pytest.raises(InputError, match=cause):
        run_experiment("sentiment", "sst2", f"{__name__}:{class_name}", [0])


def test_library_does_not_change_the_import_path(run_experiment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_experiment("sentiment", "sst2", f"{__name__}:HighPowerScheme", [0])
    assert str(tmp_path) not in sys.path
