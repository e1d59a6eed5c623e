"""Tokens, the API key, other origins and TLS, against real processes."""

import datetime
import ipaddress
import ssl
from operator import methodcaller

import grpc
import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from semlink import Client
from semlink.auth import check_token, get_or_create_token
from semlink.errors import InputError, UnauthorizedError, UnavailableError
from semlink.protos.basestation_pb2 import Status
from semlink.protos.basestation_pb2_grpc import BaseStationStub
from semlink.serving.grpc.channel_client import ChannelClient
from semlink.serving.launcher import find_free_ports, launch_services
from semlink.serving.lifecycle import run_service
from semlink.settings import Settings, read_settings
from tests.helpers.inputs import CAT
from tests.helpers.processes import open_grpc_channel, run_cli


def create_certificate(directory):
    """Return the TLS settings for a new self-signed certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    margin = datetime.timedelta(days=1)
    name = x509.Name.from_rfc4514_string("CN=semlink")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - margin, now + margin).add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    directory.mkdir()
    certificate_path = directory / "cert"
    key_path = directory / "key"
    certificate_path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    key_path.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"tls_ca": str(certificate_path), "tls_cert": str(certificate_path), "tls_key": str(key_path)}


def test_each_state_directory_gets_its_own_token(tmp_path):
    first, repeated, other = (get_or_create_token(Settings(state=tmp_path / name)) for name in "aab")
    assert first == repeated != other


def test_token_file_is_private(tmp_path):
    get_or_create_token(Settings(state=tmp_path))
    assert (tmp_path / "token").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("service", ["basestation", "receiver"])
def test_a_service_with_unwritable_state_exits_with_one_line(service, tmp_path, monkeypatch):
    """A path below a regular file is unwritable for root too."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("SEMLINK_STATE", str(tmp_path / "file" / "state"))
    with pytest.raises(SystemExit, match=rf"^{service}: cannot use {tmp_path}/file/state.*SEMLINK_STATE[^\n]*$"):
        run_service(service, lambda settings: None)


def test_an_unwritable_token_file_is_named_with_its_variable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"file/token.*SEMLINK_TOKEN_FILE"):
        get_or_create_token(Settings(token_file=tmp_path / "file" / "token"))


def test_a_service_without_a_token_authorizes_no_caller(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UnauthorizedError):
        check_token(Settings(state=tmp_path / "file"), "Bearer ")


@pytest.fixture(scope="module")
def receiver_token(deployment):
    return run_cli("token", "--receiver").stdout.strip()


def get_subscription_status(deployment, token):
    """Subscribe without a receiver name, and return the status code of the rejection."""
    stub = BaseStationStub(open_grpc_channel(deployment.common_settings["subscription_address"]))
    with pytest.raises(grpc.RpcError) as error:
        next(stub.Subscribe(iter([Status()]), metadata=[("authorization", f"Bearer {token}")]))
    return error.value.code()


def test_subscription_rejects_a_wrong_token(deployment):
    assert get_subscription_status(deployment, "wrong") == grpc.StatusCode.UNAUTHENTICATED


def test_subscription_authenticates_the_receiver_token(deployment, receiver_token):
    assert get_subscription_status(deployment, receiver_token) == grpc.StatusCode.INVALID_ARGUMENT


def test_receiver_token_cannot_roll_back(deployment, receiver_token):
    with Client(deployment.url, deployment.basestation_url, receiver_token) as client, pytest.raises(UnauthorizedError):
        client.rollback()


@pytest.mark.parametrize("headers", [{"Origin": "http://example.org"}, {"Sec-Fetch-Site": "same-site"}])
@pytest.mark.parametrize(
    ("method", "url_template"),
    [
        ("DELETE", "{basestation}/v1/galleries/samples"),
        ("OPTIONS", "{basestation}/v1/pushes"),
        ("PATCH", "{transmitter}/v1/channel"),
        ("POST", "{transmitter}/station/v1/rollbacks"),
    ],
)
def test_cross_origin_request_is_forbidden_even_with_the_token(deployment, client, headers, method, url_template):
    url = url_template.format(basestation=deployment.basestation_url, transmitter=deployment.url)
    headers = headers | {"Authorization": f"Bearer {get_or_create_token(read_settings())}"}
    response = httpx.request(method, url, headers=headers, json={})
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers
    assert client.photo_ids("samples")


class TestTlsAndApiKey:
    @pytest.fixture(scope="class")
    @staticmethod
    def tls(tmp_path_factory):
        settings = create_certificate(tmp_path_factory.mktemp("tls") / "trusted")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (settings | {"https": "1"}).items():
                patch.setenv(f"SEMLINK_{name.upper()}", value)
            yield settings

    @pytest.fixture(scope="class")
    @staticmethod
    def services(tls, tmp_path_factory):
        state = str(tmp_path_factory.mktemp("state"))
        with launch_services(*find_free_ports(2), state=state, token="secret", api_key="key") as services:
            yield services

    @staticmethod
    def get_channel_defaults(services, **settings):
        return ChannelClient(Settings(channel_address=services.channel_address, **settings)).get_defaults()

    def test_key_holder_can_push_and_infer(self, services):
        with Client(services.url, services.basestation_url, "secret", api_key="key") as client:
            assert client.push("classes-60", channel="ideal")["state"] == "served"
            assert client.infer("retrieval", image=CAT)["result"]["matches"][0]["id"] == "cat.jpg"

    @pytest.mark.parametrize("call", [methodcaller("infer", "text", "a"), *map(methodcaller, ["tasks", "receivers"])])
    def test_wrong_key_is_unauthorized(self, services, call):
        with Client(services.url, services.basestation_url, api_key="wrong") as client:
            with pytest.raises(UnauthorizedError, match="API key"):
                call(client)
            client.check_ready()  # Health checks need no key.

    @pytest.mark.parametrize(("key", "status"), [("key", 200), ("k", 401)])
    def test_basestation_proxy_requires_the_key(self, services, tls, key, status):
        context = ssl.create_default_context(cafile=tls["tls_ca"])
        response = httpx.get(f"{services.url}/station/v1/receivers", headers={"X-API-Key": key}, verify=context)
        assert response.status_code == status

    def test_grpc_accepts_the_certificate_and_key(self, services, tls):
        assert self.get_channel_defaults(services, **tls, api_key="key").snr_db == 12

    def test_grpc_requires_the_key(self, services, tls):
        with pytest.raises(UnauthorizedError, match="API key"):
            self.get_channel_defaults(services, **tls)

    def test_grpc_rejects_plaintext(self, services):
        with pytest.raises(UnavailableError, match="channel service"):
            self.get_channel_defaults(services, api_key="key")

    def test_grpc_rejects_an_untrusted_certificate(self, services, tls, tmp_path):
        settings = create_certificate(tmp_path / "untrusted") | {"tls_ca": tls["tls_ca"]}
        with pytest.raises(UnavailableError, match="channel service"):
            self.get_channel_defaults(services, **settings, api_key="key")
