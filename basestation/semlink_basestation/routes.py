"""The base station's HTTP routes. Function names are part of the OpenAPI operation ids, so they are stable."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool

from semlink.auth import check_token
from semlink.components.file_format import MAX_COMPONENT_BYTES
from semlink.schemas.basestation import (
    ComponentRow,
    GalleryContents,
    GalleryRequest,
    GalleryRow,
    PublicKeyResponse,
    PushJob,
    PushRequest,
    ReceiverRow,
    UpdateRequest,
)
from semlink.schemas.requests import SAMPLE_GALLERY
from semlink.serving.http.app import TOKEN
from semlink.serving.http.request_body import describe_request_body, limit_body, read_fields
from semlink_basestation.station import BaseStationService


async def _get_service(request: Request) -> BaseStationService:
    return request.app.state.service


Service = Annotated[BaseStationService, Depends(_get_service)]


def _require_token(service: Service, request: Request) -> None:
    check_token(service.settings, request.headers.get("authorization"))


def _require_gallery_access(service: Service, name: str, request: Request) -> None:
    if name != SAMPLE_GALLERY:
        _require_token(service, request)


public_router = APIRouter(prefix="/v1")
admin_router = APIRouter(prefix="/v1", dependencies=[TOKEN, Depends(_require_token)])
gallery_router = APIRouter(prefix="/v1", dependencies=[TOKEN, Depends(_require_gallery_access)])


@public_router.get("/receivers")
def list_receivers(service: Service) -> list[ReceiverRow]:
    """List every receiver that has ever connected, with its installed and its desired components."""
    return service.list_receivers()


@public_router.get("/key")
def public_key(service: Service) -> PublicKeyResponse:
    """Return the Ed25519 key that signs manifests, for SEMLINK_TRUSTED_KEY."""
    return {"public_key": service.store.public_key}


@public_router.get("/components")
def list_components(service: Service) -> list[ComponentRow]:
    """List every version of the shipped and the uploaded components."""
    return service.components.list_components()


@admin_router.post("/components", status_code=201)
async def upload_component(service: Service, request: Request) -> ComponentRow:
    """Store the component whose file is the body, as the next version of its name."""
    file = await limit_body(request, MAX_COMPONENT_BYTES).body()
    return await run_in_threadpool(service.components.add_component, file)


@admin_router.post("/pushes", status_code=202, openapi_extra=describe_request_body(PushRequest))
async def start_push(service: Service, request: Request) -> PushJob:
    """Start sending a component through the channel, and return a job to poll."""
    push_request = await read_fields(request, PushRequest)
    return await run_in_threadpool(service.submit_push, push_request, request.scope["request_id"])


@admin_router.post("/rollbacks", status_code=202, openapi_extra=describe_request_body(UpdateRequest))
async def start_rollback(service: Service, request: Request) -> PushJob:
    """Start undoing the last push, and return a job to poll like a push."""
    rollback_request = await read_fields(request, UpdateRequest)
    return await run_in_threadpool(service.submit_rollback, rollback_request, request.scope["request_id"])


@public_router.get("/pushes/{id}")
def follow_push(service: Service, id: str) -> PushJob:
    """Return a push or a rollback. Its state is running, served, failed, or waiting for offline receivers."""
    return service.jobs.get_job(id)


@public_router.get("/galleries")
def list_galleries(service: Service) -> list[GalleryRow]:
    return [{"name": name, "photos": count} for name, count in service.store.count_images_by_gallery().items()]


@admin_router.post("/galleries/{name}", openapi_extra=describe_request_body(GalleryRequest))
async def add_photos(service: Service, name: str, request: Request) -> GalleryRow:
    """Add photos to a gallery, which is created if it is new. A photo with the same id is replaced."""
    gallery_request = await read_fields(request, GalleryRequest)
    images_by_id = {entry.id: entry.image for entry in gallery_request.photos}
    return await run_in_threadpool(service.galleries.add_images, name, images_by_id)


@admin_router.delete("/galleries/{name}")
def delete_gallery(service: Service, name: str) -> GalleryRow:
    return service.galleries.delete_images(name)


@admin_router.delete("/galleries/{name}/photos/{id:path}")
def delete_photo(service: Service, name: str, id: str) -> GalleryRow:
    return service.galleries.delete_images(name, id)


@gallery_router.get("/galleries/{name}")
def list_photos(service: Service, name: str) -> GalleryContents:
    """List a gallery's photo ids. Only the gallery samples is readable without the token."""
    image_ids = service.galleries.list_image_ids(name)
    return {"name": name, "photos": len(image_ids), "ids": image_ids}


@gallery_router.get("/galleries/{name}/thumbnails/{id:path}", response_class=Response)
def show_thumbnail(service: Service, name: str, id: str) -> Response:
    """Return a JPEG of at most 192 pixels a side."""
    headers = {"Cache-Control": "no-store"}  # A cached copy would outlive the photo's deletion.
    return Response(service.galleries.render_thumbnail(name, id), headers=headers, media_type="image/jpeg")
