"""An error keeps its class, code and parameter when it crosses a process boundary."""

import pytest

from semlink import errors

ERROR_CLASSES = [value for value in vars(errors).values() if isinstance(value, type) and issubclass(value, Exception)]


def test_default_codes_are_unique():
    assert len({error_class.code for error_class in ERROR_CLASSES}) == len(ERROR_CLASSES)


@pytest.mark.parametrize("error_class", ERROR_CLASSES)
def test_restore_error_inverts_to_payload(error_class):
    payload = error_class("message", code="labels_lost", parameter="replace").to_payload()
    assert payload == {"detail": "message", "code": "labels_lost", "parameter": "replace"}
    restored = errors.restore_error(error_class.status, payload["detail"], payload["code"], payload["parameter"])
    assert type(restored) is error_class
    assert restored.to_payload() == payload


def test_empty_protobuf_fields_restore_the_defaults():
    assert errors.restore_error(404, "message", "", "").to_payload() == {"detail": "message", "code": "not_found"}


def test_with_message_keeps_the_attributes():
    error = errors.BusyError("old", 7, parameter="rate").with_message("new")
    assert error.to_payload() == {"detail": "new", "code": "busy", "parameter": "rate"}
    assert error.retry_after_s == 7
