"""Downloading and verifying a backbone, against a local mock of the hub."""

import hashlib
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from semlink.errors import ConflictError, UnavailableError
from semlink.layers.backbone_files import BackbonePin, locate_backbone
from tests.helpers.cache_corruption import CORRUPTIONS, parametrize_corruptions

HUB_FILES = {"config.json": json.dumps({"width": 1}).encode(), "model.safetensors": bytes(range(256)) * 4}
PIN = BackbonePin("test/backbone", "a" * 40, hashlib.sha256(HUB_FILES["model.safetensors"]).hexdigest())


class HubHandler(BaseHTTPRequestHandler):
    """Serves `HUB_FILES`. The server's `failure` is None, "404" or "disconnect"."""

    def do_HEAD(self):
        self.server.request_count += 1
        content = HUB_FILES.get(self.path.rpartition("/")[2])
        if content is None or self.server.failure == "404":
            content = b""
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_response(200)
        self.send_header("X-Repo-Commit", PIN.revision)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if self.server.failure != "disconnect":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.failure = None
        server.request_count = 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # Skip the backoff between retries.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download_backbone():
    return {path.name: path.read_bytes() for path in locate_backbone(PIN).iterdir()}


@pytest.mark.parametrize("failure", ["404", "disconnect"])
def test_a_failed_download_is_reported_and_retried(hub, failure):
    hub.failure = failure
    with pytest.raises(UnavailableError, match="test/backbone is not cached and could not be downloaded"):
        download_backbone()
    hub.failure = None
    assert download_backbone() == HUB_FILES


def test_a_cached_backbone_needs_no_request(hub):
    download_backbone()
    hub.request_count = 0
    assert download_backbone() == HUB_FILES
    assert hub.request_count == 0


@pytest.mark.parametrize("name", HUB_FILES)
@parametrize_corruptions
def test_a_corrupt_hub_file_is_downloaded_again(hub, name, corrupt_file):
    corrupt_file((locate_backbone(PIN) / name).resolve())
    assert download_backbone() == HUB_FILES


def test_a_corrupt_hub_file_is_named_when_offline(hub, monkeypatch):
    CORRUPTIONS["half"](locate_backbone(PIN) / "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnavailableError, match=r"corrupt config\.json"):
        download_backbone()


def test_downloaded_weights_with_another_hash_are_rejected(hub):
    with pytest.raises(ConflictError, match="pinned"):
        locate_backbone(replace(PIN, sha256="0" * 64))
