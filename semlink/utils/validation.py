"""Pydantic validation that raises `InputError`, and field types that several packages share."""

import re
from difflib import get_close_matches
from functools import cache
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from semlink.errors import InputError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
_MAX_REPORTED_ERRORS = 5
_MAX_REPORTED_LENGTH = 80

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Decibels = Annotated[float, Field(ge=-100, le=100)]


def validate_model[Model: BaseModel](model_class: type[Model], fields: object) -> Model:
    """Build `model_class` from `fields`, or raise a one-line `InputError`.

    The message omits the values, which may be private, very large or NaN.
    """
    try:
        return model_class.model_validate(fields)
    except ValidationError as error:
        messages = []
        code = None
        # The context holds a validator's exception, whose traceback would keep `fields` in a reference cycle.
        for detail in error.errors(include_context=False, include_input=False)[:_MAX_REPORTED_ERRORS]:
            location = ".".join(map(str, detail["loc"]))[:_MAX_REPORTED_LENGTH]
            reason = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "extra_forbidden":
                code = "unknown_field"
                reason = _describe_unknown_field(model_class, str(detail["loc"][-1])[:_MAX_REPORTED_LENGTH])
            messages.append(f"{location}: {reason}" if location else reason)
        raise InputError("; ".join(messages), code=code) from None


def check_name(name: str, noun: str) -> None:
    """Raise `InputError` unless `name` matches `NAME_PATTERN`. `noun` is the type of object, such as "gallery"."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"a {noun}'s name must be up to 64 letters, digits, dots, hyphens and underscores, "
            f"got {name[:_MAX_REPORTED_LENGTH]!r}",
            code="invalid_name",
        )


def _describe_unknown_field(model_class: type[BaseModel], name: str) -> str:
    suggestions = get_close_matches(name.lower(), _collect_field_names(model_class) - {name}, 1)
    return f"unknown field (did you mean {suggestions[0]}?)" if suggestions else "unknown field"


@cache
def _collect_field_names(model_class: type[BaseModel]) -> set[str]:
    """Return the field names of `model_class` and of its nested models."""
    definitions = model_class.model_json_schema().get("$defs", {}).values()
    nested_names = (name for definition in definitions for name in definition.get("properties", ()))
    return {*model_class.model_fields, *nested_names}
