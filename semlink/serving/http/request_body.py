"""Reading an HTTP request's body, within the limits, and describing it for OpenAPI."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl

import fastapi
from pydantic import BaseModel
from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.types import Message

from semlink.errors import InputError, TooLargeError
from semlink.schemas import deadlines
from semlink.schemas.requests import MAX_BODY_BYTES
from semlink.serving.http.forms import MAX_FIELDS, read_multipart_form
from semlink.utils.validation import validate_model

_MULTIPART = "multipart/form-data"
_MAX_VALUES = 500_000
_MAX_FORM_BYTES = 2**24
_MAX_INLINE_PARSE_BYTES = 2**16  # Parsing a shorter body takes less time than waking a worker thread.


type AdmissionCheck = Callable[[int], None]


def limit_body(
    request: fastapi.Request, limit: int = MAX_BODY_BYTES, check_admission: AdmissionCheck | None = None
) -> fastapi.Request:
    """Return the request, which now fails as soon as its body is known to exceed `limit` bytes, or stalls.

    `check_admission` may raise to reject the request. It is called with a lower bound on the body's size in bytes,
    before the first read and, for a body without Content-Length, before each later one.
    """
    declared_size = int(request.headers.get("content-length", 0))
    read_size = 0

    async def receive() -> Message:
        nonlocal read_size
        if declared_size <= limit:
            if check_admission and not (declared_size and read_size):
                check_admission(declared_size or read_size)
            try:
                async with asyncio.timeout(deadlines.STALL_TIMEOUT_S):
                    message = await request.receive()
            except TimeoutError:
                raise InputError(f"the request's body stopped arriving for {deadlines.STALL_TIMEOUT_S:g} s") from None
            read_size += len(message.get("body", b""))
            if read_size <= limit:
                return message
        raise TooLargeError(f"the request's body is larger than the limit of {limit:,} bytes")

    return fastapi.Request(request.scope, receive)


async def read_fields[Model: BaseModel](
    request: fastapi.Request,
    model: type[Model],
    unset_values: tuple[object, ...] = (None, ""),
    check_admission: AdmissionCheck | None = None,
) -> Model:
    """Read a JSON object or a form into `model`. A field whose value is one of `unset_values` is treated as unset."""
    if request.query_params:
        raise InputError(f"send {next(iter(request.query_params))[:80]!r} in the body, not in the URL's query")
    request = limit_body(request, check_admission=check_admission)
    content_type = request.headers.get("content-type", "").lower()
    if content_type.startswith(_MULTIPART):
        return await run_in_threadpool(
            _validate_fields, model, _collect_unique_fields(await read_multipart_form(request)), unset_values
        )
    body = await request.body()

    def parse_fields() -> Model:
        return _validate_fields(model, _parse_body(body, content_type), unset_values)

    return parse_fields() if len(body) < _MAX_INLINE_PARSE_BYTES else await run_in_threadpool(parse_fields)


def describe_request_body(model: type[BaseModel], *, form: bool = False) -> dict[str, Any]:
    """Return the OpenAPI description of a body that `read_fields` reads."""
    schema = model.model_json_schema()
    for name, definition in schema.pop("$defs", {}).items():
        for field in schema["properties"].values():
            if field.get("items") == {"$ref": f"#/$defs/{name}"}:
                field["items"] = definition
    content_types = ["application/json", _MULTIPART] if form else ["application/json"]
    return {
        "requestBody": {
            "required": True,
            "content": {content_type: {"schema": schema} for content_type in content_types},
        }
    }


def _validate_fields[Model: BaseModel](
    model: type[Model], fields: dict[str, Any], unset_values: tuple[object, ...]
) -> Model:
    return validate_model(model, {name: value for name, value in fields.items() if value not in unset_values})


def _collect_unique_fields(fields: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in fields).items():
        if count > 1:
            raise InputError(f"the form has {name[:80]!r} {count} times: send one message in each request")
    return dict(fields)


def _parse_body(body: bytes, content_type: str) -> dict[str, Any]:
    # Parsed, a body of many tiny values would take thirty times its size.
    if len(body) > _MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise TooLargeError(f"the body holds more than the limit of {_MAX_VALUES:,} values")
    try:
        text = body.decode("utf-8-sig")
        # `curl -d` labels JSON as a form, so the body decides.
        if content_type.startswith("application/x-www-form-urlencoded") and not text.lstrip().startswith("{"):
            if len(body) > _MAX_FORM_BYTES:
                raise TooLargeError(f"a plain form may have {_MAX_FORM_BYTES:,} bytes: send JSON or a multipart form")
            return _collect_unique_fields(
                parse_qsl(text, strict_parsing=True, errors="strict", max_num_fields=MAX_FIELDS)
            )
        fields = from_json(text or "{}")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the body is not valid JSON or a form, in UTF-8: {str(error)[:200]}") from None
    if not isinstance(fields, dict):
        raise InputError("the body must be a JSON object")
    return fields
