"""Tokens, the API key, and the state directory that stores the token. No secret has a default value."""

import hmac
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile

from semlink.errors import InputError, UnauthorizedError
from semlink.settings import Settings


def read_token(settings: Settings) -> str | None:
    """Return the token that authorizes state changes, or None if it is not set and has no file."""
    if settings.token:
        return settings.token
    path, variable = _locate_token_file(settings)
    with _report_os_error(path, variable):
        return _read_token_file(path) if path.exists() else None


def get_or_create_token(settings: Settings) -> str:
    """Return the token. If there is none, generate one and store it in a file that only this user can read."""
    if token := read_token(settings):
        return token
    path, variable = _locate_token_file(settings)
    with _report_os_error(path, variable):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=temporary_file, flush=True)
            os.fsync(temporary_file.fileno())
            os.link(temporary_file.name, path)  # Fails if a concurrent process created the file first.
        return _read_token_file(path)


def _locate_token_file(settings: Settings) -> tuple[Path, str]:
    """Return the token file's path, and the environment variable that determines it."""
    if settings.token_file:
        return settings.token_file, "SEMLINK_TOKEN_FILE"
    return settings.state / "token", "SEMLINK_STATE"


def _read_token_file(path: Path) -> str:
    token = path.read_text().strip()
    if not token:
        raise InputError(f"the token file {path} is empty: delete it to generate a new token", code="missing_token")
    return token


def check_state_writable(service: str, settings: Settings) -> None:
    """Raise `InputError` if `service` stores state, and cannot write to its directory under SEMLINK_STATE."""
    subdirectories = {"basestation": Path("basestation"), "receiver": Path("receivers", settings.receiver_name)}
    if service not in subdirectories:
        return
    directory = settings.state / subdirectories[service]
    with _report_os_error(directory, "SEMLINK_STATE"):
        settings.state.mkdir(parents=True, exist_ok=True, mode=0o700)
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        TemporaryFile(dir=directory).close()
    for database in directory.glob("*.sqlite"):  # Other files are replaced, not written in place.
        with _report_os_error(database, "SEMLINK_STATE"):
            database.open("rb+").close()


@contextmanager
def _report_os_error(path: Path, variable: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {path} ({error.strerror}): set {variable} to a writable location") from error


def get_receiver_token(settings: Settings) -> str:
    """Return the token that only authorizes a receiver's subscription. By default it is an HMAC of the main token."""
    if settings.receiver_token:
        return settings.receiver_token
    return hmac.new(get_or_create_token(settings).encode(), b"receiver", "sha256").hexdigest()


def matches_bearer_token(authorization: str | None, secret: str) -> bool:
    """Compare an `Authorization` header with `secret` in constant time."""
    scheme, _, credentials = (authorization or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(errors="replace"), secret.encode())


def _matches_main_token(authorization: str | None, settings: Settings) -> bool:
    """If the token is unavailable, no caller is authorized. The cause has a local path, so it is only logged."""
    try:
        return matches_bearer_token(authorization, get_or_create_token(settings))
    except InputError as error:
        logging.getLogger("semlink").error("the token is unavailable: %s", error)
        return False


def check_token(settings: Settings, authorization: str | None) -> None:
    if not _matches_main_token(authorization, settings):
        raise UnauthorizedError(
            "this call needs the service's token as 'Authorization: Bearer TOKEN': "
            "`semlink token` prints it where the service runs, and SEMLINK_TOKEN passes it to a client"
        )


def check_api_key(settings: Settings, authorization: str | None, key: str | None) -> None:
    """Check a call's `Authorization` and `X-API-Key` headers, if the service has a key. The token is also valid."""
    if not settings.api_key:
        return
    if any(matches_bearer_token(header, settings.api_key) for header in (authorization, f"Bearer {key or ''}")):
        return
    if not _matches_main_token(authorization, settings):
        raise UnauthorizedError(
            "this service needs its API key as 'X-API-Key: KEY': SEMLINK_API_KEY passes it to a client or a service"
        )
