"""Parsing multipart forms. Starlette alone accepts a truncated form, and decodes invalid UTF-8 as Latin-1."""

from contextlib import aclosing

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from semlink.errors import InputError
from semlink.schemas.requests import MAX_BODY_BYTES

MAX_FIELDS = 64
_MAX_FILES = 8


class _StrictParser(MultiPartParser):
    has_closing_boundary = False

    def on_part_end(self) -> None:
        part = self._current_part
        if part.file is not None:
            super().on_part_end()
            return
        try:
            self.items.append((part.field_name, part.data.decode("utf-8-sig")))
        except UnicodeDecodeError as error:
            raise InputError(
                f"the form field {part.field_name[:80]!r} is not valid UTF-8 at byte {error.start}: "
                "encode text as UTF-8, and send a binary file with a filename"
            ) from None

    def on_end(self) -> None:
        self.has_closing_boundary = True

    def close_files(self) -> None:
        for file in self._files_to_close_on_error:
            file.close()


async def read_multipart_form(request: Request) -> list[tuple[str, str | bytes]]:
    """Return each part's name, and its text or a file's bytes. A malformed form gets status 400."""
    async with aclosing(request.stream()) as stream:
        parser = _StrictParser(
            request.headers, stream, max_files=_MAX_FILES, max_fields=MAX_FIELDS, max_part_size=MAX_BODY_BYTES
        )
        try:
            parts = (await parser.parse()).multi_items()
            if not parser.has_closing_boundary:
                raise MultiPartException("the multipart form is truncated: it has no closing boundary")
            return [(name, await value.read() if isinstance(value, UploadFile) else value) for name, value in parts]
        except MultiPartException as error:
            raise HTTPException(400, error.message) from None
        finally:
            parser.close_files()
