"""The client of a running link's two HTTP services."""

import base64
import math
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import Any, Self, cast

import httpx

from semlink.auth import read_token
from semlink.client.base import Endpoint, ImageInput, check_string, parse_path, to_image_bytes
from semlink.client.transport import DEFAULT_TIMEOUT_S, DEFAULT_URL, ServiceTransport, parse_url
from semlink.errors import BusyError, InputError, restore_error
from semlink.io.files import read_file
from semlink.radio.settings import ChannelOptions, ChannelSettingsDict
from semlink.schemas.basestation import (
    ComponentRow,
    GalleryRow,
    PushJob,
    PushProgress,
    PushRequest,
    ReceiverRow,
    UpdateRequest,
)
from semlink.schemas.deadlines import estimate_request_time_s
from semlink.schemas.requests import Request
from semlink.schemas.responses import InferResponse, TaskInfo
from semlink.settings import Settings, read_settings
from semlink.utils.batching import map_with_errors
from semlink.utils.validation import validate_model

type ProgressCallback = Callable[[PushProgress], object]

_MAX_CONCURRENT_REQUESTS = 8
_LONG_TIMEOUT_S = 900
_MAX_SHORT_TEXT_CHARACTERS = 10_000
_MAX_UPLOAD_IMAGE_COUNT = 32
_MAX_UPLOAD_BYTES = 16 * 2**20
_JOB_POLL_INTERVAL_S = 0.05


class Client(Endpoint):
    """Calls the transmitter at `url`, and the base station at `basestation_url`, by default one port higher.

    Calls that change state use `token`, by default SEMLINK_TOKEN or the one in this machine's state directory.
    `api_key` is by default SEMLINK_API_KEY. Without `timeout_s`, the timeout is 90 s, or 900 s for an image or a long
    text, plus the time that the services allow for the message's size. `settings` replaces the environment.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        basestation_url: str | None = None,
        token: str | None = None,
        timeout_s: float | None = None,
        api_key: str | None = None,
        *,
        settings: Settings | None = None,
    ) -> None:
        if timeout_s is not None and not (isinstance(timeout_s, int | float) and 0 <= timeout_s < math.inf):
            raise InputError(f"timeout_s must be a positive, finite number of seconds, not {timeout_s!r:.40}")
        transmitter_address = parse_url(url)
        if basestation_url:
            basestation_address = parse_url(basestation_url)
        else:
            basestation_address = transmitter_address.copy_with(port=(transmitter_address.port or 80) + 1)
        self._token = token
        self._timeout_s = timeout_s
        self._settings = settings or read_settings()
        # Loading certificates takes longer than a request, so it is skipped for plain HTTP.
        verify: bool | ssl.SSLContext = "https" in (transmitter_address.scheme, basestation_address.scheme)
        if verify and self._settings.tls_ca:
            verify = ssl.create_default_context(cafile=self._settings.tls_ca)
        api_key = api_key or self._settings.api_key
        headers = {"X-API-Key": api_key} if api_key else None
        self._http_client = httpx.Client(headers=headers, trust_env=False, verify=verify)
        self._transmitter = ServiceTransport("transmitter", transmitter_address, self._http_client, timeout_s)
        self._basestation = ServiceTransport("base station", basestation_address, self._http_client, timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._http_client.close()

    def check_ready(self) -> None:
        """Raise the cause if the service at `url` is not ready."""
        self._transmitter.send_request("GET", "ready", root="health")

    def tasks(self, receiver: str | None = None) -> list[TaskInfo]:
        """Return the tasks that a receiver offers, with their inputs, rates, labels and limits."""
        return list(self._transmitter.send_request("GET", "tasks", params={"receiver": receiver or ""}))

    def channel_defaults(self, **settings: Any) -> ChannelSettingsDict:
        """Return the channel service's defaults, after applying `settings` to them if there are any."""
        if not settings:
            return cast(ChannelSettingsDict, self._transmitter.send_request("GET", "channel"))
        overrides = validate_model(ChannelOptions, settings).dump_overrides()
        defaults = self._request_with_token(self._transmitter, "PATCH", "channel", json=overrides)
        return cast(ChannelSettingsDict, defaults)

    def receivers(self) -> list[ReceiverRow]:
        """Return the receivers, with their installed and desired components."""
        return list(self._basestation.send_request("GET", "receivers"))

    def components(self) -> list[ComponentRow]:
        """Return the components that the base station can push."""
        return list(self._basestation.send_request("GET", "components"))

    def galleries(self) -> list[GalleryRow]:
        return list(self._basestation.send_request("GET", "galleries"))

    def photo_ids(self, gallery: str) -> list[str]:
        return list(self._request_with_token(self._basestation, "GET", "galleries", gallery)["ids"])

    def thumbnail(self, gallery: str, id_: str) -> bytes:
        """Return a small JPEG of a gallery's image."""
        return bytes(self._request_with_token(self._basestation, "GET", "galleries", gallery, "thumbnails", id_))

    def add_gallery(self, name: str, folder: str | PathLike[str], progress: Callable[[Any], Any] = iter) -> GalleryRow:
        """Add the images under the directory `folder` to a gallery, and wait until the receivers can search them.

        If any image cannot be decoded, none is added. `progress` wraps each pass over the files, as `tqdm` does.
        """
        from semlink.io.images import decode_image, find_images  # It loads NumPy and Pillow.

        paths_by_id = find_images(parse_path(folder, "folder"))
        for image_id, path in progress(paths_by_id.items()):
            decode_image(read_file(path), image_id)
        return self.add_photos(name, ((image_id, read_file(path)) for image_id, path in progress(paths_by_id.items())))

    def add_photos(self, name: str, photos: Iterable[tuple[str, ImageInput]] | Mapping[str, ImageInput]) -> GalleryRow:
        """Add (id, image) pairs to a gallery. An existing image with the same id is replaced."""
        if not isinstance(photos, Iterable):
            raise InputError(f"photos must be an iterable of (id, image) pairs, not {type(photos).__name__}")
        batch: list[dict[str, str]] = []
        for pair in photos.items() if isinstance(photos, Mapping) else photos:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError(f"each item of photos must be an (id, image) pair, not {pair!r:.40}")
            image_id = check_string(pair[0], "an image's id")
            file = to_image_bytes(pair[1])
            if len(batch) == _MAX_UPLOAD_IMAGE_COUNT or sum(len(item["image"]) for item in batch) > _MAX_UPLOAD_BYTES:
                self._upload_images(name, batch)
                batch = []
            batch.append({"id": image_id, "image": base64.b64encode(file).decode()})
        return self._upload_images(name, batch)

    def delete_gallery(self, name: str) -> None:
        self._request_with_token(self._basestation, "DELETE", "galleries", name)

    def delete_photo(self, gallery: str, id_: str) -> None:
        self._request_with_token(self._basestation, "DELETE", "galleries", gallery, "photos", id_)

    def push(self, component: str | PathLike[str], progress: ProgressCallback | None = None, **options: Any) -> PushJob:
        """Push a component, by name or as a file, and wait until it is served.

        `options` are the fields of `POST /v1/pushes`. `progress` is called with the running job's `progress`.
        """
        path = parse_path(component, "component")
        if path.is_file() or path.suffix == ".smc" or path.name != str(component):
            row = self._request_with_token(self._basestation, "POST", "components", content=read_file(path))
            component = f"{row['name']}@{row['version']}"
        return self._run_job("pushes", PushRequest, options | {"component": str(component)}, progress)

    def rollback(self, **options: Any) -> PushJob:
        """Undo the last push, and wait until that is served. `options` are the fields of `POST /v1/rollbacks`."""
        return self._run_job("rollbacks", UpdateRequest, options, None)

    def _upload_images(self, gallery: str, batch: list[dict[str, str]]) -> GalleryRow:
        row = self._request_with_token(
            self._basestation, "POST", "galleries", gallery, json={"photos": batch}, default_timeout_s=_LONG_TIMEOUT_S
        )
        return cast(GalleryRow, row)

    def _run_job(
        self,
        route: str,
        request_class: type[UpdateRequest],
        options: Mapping[str, object],
        on_progress: ProgressCallback | None,
    ) -> PushJob:
        request = validate_model(request_class, {name: value for name, value in options.items() if value is not None})
        body = request.model_dump(mode="json", exclude_unset=True)
        job: PushJob = self._request_with_token(self._basestation, "POST", route, json=body)
        while job["state"] == "running":
            if on_progress and "progress" in job:
                on_progress(job["progress"])
            time.sleep(_JOB_POLL_INTERVAL_S)
            job = self._basestation.send_request("GET", "pushes", job["id"])
        if job["state"] != "served":
            raise restore_error(job["status"], job["detail"], job.get("code"), job.get("parameter"))
        return job

    def _send_requests(self, task: str, requests: list[Request]) -> list[InferResponse | Exception]:
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            futures = [executor.submit(self._post_with_retry, task, request) for request in requests]
            return map_with_errors(Future.result, futures)

    def _post_with_retry(self, task: str, request: Request) -> InferResponse:
        """Retry after status 429, because a batch's own requests may fill the queue."""
        deadline = time.monotonic() + (self._timeout_s or _LONG_TIMEOUT_S)
        while True:
            try:
                return self._send_request(task, request)
            except BusyError as error:
                if time.monotonic() + error.retry_after_s > deadline:
                    raise
                time.sleep(error.retry_after_s)

    def _send_request(self, task: str, request: Request) -> InferResponse:
        body = request.model_dump(mode="json", exclude_unset=True, exclude={"image"})
        if request.image is not None:
            body["image"] = base64.b64encode(request.image).decode()
        is_large = request.image is not None or len(request.text or "") > _MAX_SHORT_TEXT_CHARACTERS
        timeout_s = (_LONG_TIMEOUT_S if is_large else DEFAULT_TIMEOUT_S) + estimate_request_time_s(request)
        response = self._transmitter.send_request("POST", "infer", task, json=body, default_timeout_s=timeout_s)
        return cast(InferResponse, response)

    def _request_with_token(self, service: ServiceTransport, method: str, *path: str, **options: Any) -> Any:
        token = self._token or read_token(self._settings)
        headers = {"Authorization": f"Bearer {token}"} if token else None
        return service.send_request(method, *path, headers=headers, **options)
