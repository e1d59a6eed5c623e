"""The transmitter's HTTP API. Route names are released: they determine the OpenAPI operation ids.

Each route serializes its own response, so `response_model` documents it without validating it on every request.
"""

import time

import fastapi
from fastapi.responses import Response
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from semlink.radio.settings import ChannelOptions, ChannelSettingsDict
from semlink.schemas.requests import DigitalRequest, Request
from semlink.schemas.responses import DigitalResponse, InferResponse, TaskInfo
from semlink.serving.http.app import TOKEN
from semlink.serving.http.request_body import describe_request_body, read_fields
from semlink_transmitter.inference_service import InferenceService
from semlink_transmitter.metrics import record_response

router = fastapi.APIRouter(prefix="/v1")


@router.post("/infer/{task}", response_model=InferResponse, openapi_extra=describe_request_body(Request, form=True))
async def infer(task: str, http_request: fastapi.Request) -> Response:
    """Send one message through the channel, and return the receiver's result with the message's symbol counts."""
    service = _get_service(http_request)
    request = await read_fields(http_request, Request, check_admission=service.batcher.check_admission)
    start_time = time.perf_counter()
    response = await service.infer(task, request, http_request.scope["request_id"], http_request.receive)
    http_request.scope["logged"] = record_response(response, time.perf_counter() - start_time)
    return _serialize_response(response)


@router.post(
    "/digital/{task}", response_model=DigitalResponse, openapi_extra=describe_request_body(DigitalRequest, form=True)
)
async def send_digitally(task: str, http_request: fastapi.Request) -> Response:
    """Send the message with a source codec and LDPC in the same symbol count, and run the task on what is received."""
    service = _get_service(http_request)
    request = await read_fields(
        http_request, DigitalRequest, check_admission=lambda _: service.digital_baseline.check_idle()
    )
    response = await service.infer_digital(task, request, http_request.scope["request_id"], http_request.receive)
    return _serialize_response(response)


@router.get("/tasks", name="tasks", response_model=list[TaskInfo])
def list_tasks(http_request: fastapi.Request, receiver: str = "") -> Response:
    """List the tasks that a receiver offers."""
    return _serialize_response(_get_service(http_request).list_tasks(receiver))


@router.get("/channel", name="defaults", response_model=ChannelSettingsDict)
def get_channel_defaults(http_request: fastapi.Request) -> Response:
    """Return the channel service's defaults."""
    return _serialize_response(_get_service(http_request).get_channel_defaults())


@router.patch(
    "/channel",
    name="change_defaults",
    response_model=ChannelSettingsDict,
    dependencies=[TOKEN],
    openapi_extra=describe_request_body(ChannelOptions),
)
async def update_channel_defaults(http_request: fastapi.Request) -> Response:
    """Change the channel service's defaults until it restarts. It requires that service's token. Null clears one."""
    options = await read_fields(http_request, ChannelOptions, unset_values=())
    authorization = http_request.headers.get("authorization", "")
    defaults = await run_in_threadpool(_get_service(http_request).update_channel_defaults, options, authorization)
    return _serialize_response(defaults)


def _get_service(http_request: fastapi.Request) -> InferenceService:
    service: InferenceService = http_request.app.state.service
    return service


def _serialize_response(payload: object) -> Response:
    return Response(to_json(payload), media_type="application/json")
