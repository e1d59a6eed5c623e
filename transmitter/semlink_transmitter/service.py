"""The transmitter's process: it loads the model and serves the HTTP app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import fastapi

from semlink.inference.transmitter import Transmitter
from semlink.models.loading import load_compiled_backbones, load_compiled_model
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.serving.http.app import create_app
from semlink.serving.lifecycle import serve_http
from semlink.serving.telemetry import set_model_info_metric
from semlink.serving.warmup import build_graphs, warm_up_transmitter
from semlink.settings import Settings
from semlink_transmitter import basestation_proxy, console, routes
from semlink_transmitter.inference_service import InferenceService


@asynccontextmanager
async def _manage_lifespan(app: fastapi.FastAPI) -> AsyncIterator[None]:
    app.state.service.batcher.start()
    try:
        yield
    finally:
        app.state.service.batcher.close()
        await app.state.basestation_proxy.close()


def build_app(settings: Settings, transmitter: Transmitter, channel: ChannelClient) -> fastapi.FastAPI:
    service = InferenceService(settings, transmitter, channel)
    app = create_app("transmitter", settings, service.check_ready, _manage_lifespan)
    app.state.service = service
    app.state.basestation_proxy = basestation_proxy.BaseStationProxy(settings)
    for router in (routes.router, console.router, basestation_proxy.router):
        app.include_router(router)
    console.mount_static_files(app)
    return app


def serve(settings: Settings) -> None:
    transmitter = Transmitter(load_compiled_model(settings), load_compiled_backbones(settings))
    build_graphs(settings, transmitter.model, "transmitter")
    warm_up_transmitter(transmitter)
    set_model_info_metric(transmitter.model.digest)
    serve_http(build_app(settings, transmitter, ChannelClient(settings)), settings, settings.transmitter_port)
