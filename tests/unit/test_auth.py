"""Reading the token has no side effect."""

from semlink.auth import get_or_create_token, read_token
from semlink.settings import Settings


def test_read_token_creates_no_file(tmp_path):
    assert read_token(Settings(state=tmp_path / "state")) is None
    assert list(tmp_path.iterdir()) == []


def test_read_token_returns_the_stored_token(tmp_path):
    settings = Settings(state=tmp_path)
    expected = get_or_create_token(settings)
    assert read_token(settings) == expected
