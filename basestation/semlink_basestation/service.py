"""The base station's process: its HTTP app, and its gRPC server for subscriptions."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import fastapi
from starlette.concurrency import run_in_threadpool

from semlink.auth import get_or_create_token
from semlink.inference.transmitter import Transmitter
from semlink.models.loading import load_compiled_backbones, load_compiled_model
from semlink.protos import basestation_pb2, basestation_pb2_grpc
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.serving.grpc.server import start_server
from semlink.serving.http.app import create_app
from semlink.serving.lifecycle import serve_http
from semlink.serving.telemetry import set_model_info_metric
from semlink.serving.warmup import build_graphs
from semlink.settings import Settings
from semlink_basestation import routes
from semlink_basestation.station import BaseStationService


@asynccontextmanager
async def _manage_lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
    app.state.service.start()
    try:
        yield
    finally:
        await run_in_threadpool(app.state.service.close)


def build_app(service: BaseStationService) -> fastapi.FastAPI:
    app = create_app("base station", service.settings, service.channel.get_defaults, _manage_lifespan)
    app.state.service = service
    for router in (routes.public_router, routes.admin_router, routes.gallery_router):
        app.include_router(router)
    return app


def serve(settings: Settings) -> None:
    get_or_create_token(settings)
    encoder = Transmitter(load_compiled_model(settings), load_compiled_backbones(settings))
    build_graphs(settings, encoder.model, "transmitter")
    service = BaseStationService(settings, encoder, ChannelClient(settings))
    set_model_info_metric(encoder.model.digest)
    subscription_server = start_server(
        service.receivers,
        basestation_pb2_grpc.add_BaseStationServicer_to_server,
        basestation_pb2.DESCRIPTOR,
        settings,
        settings.subscription_port,
        service.channel.get_defaults,
        replicated=False,
    )
    try:
        serve_http(build_app(service), settings, settings.basestation_port)
    finally:
        subscription_server.stop(None).wait()
