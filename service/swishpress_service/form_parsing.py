"""Parse a form with a limit on the total size of its text fields, which are held in memory. Files go to disk."""

from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

# The total for all text fields. It allows 100,000 column names of 80 characters.
MAX_TEXT_BYTES = 2**23
_MAX_FILE_COUNT = 2048
_MAX_FIELD_COUNT = 20_000
# A URL-encoded form has no files, so it is bounded by a field count and a field size whose product is MAX_TEXT_BYTES.
_MAX_URL_ENCODED_FIELD_COUNT = 1024


class _TextLimitedParser(MultiPartParser):
    """Starlette limits each field and the number of fields, but not their total size."""

    _text_length = 0

    def on_part_end(self) -> None:
        super().on_part_end()
        name, value = self.items[-1]
        self._text_length += len(name)
        if isinstance(value, str):
            self._text_length += len(value.encode())
        if self._text_length > MAX_TEXT_BYTES:
            raise MultiPartException(f"The form's text fields exceed {MAX_TEXT_BYTES:,} bytes in total.")


class _TextLimitedRequest(Request):
    async def _get_form(self, **_: Any) -> FormData:
        content_type, _parameters = parse_options_header(self.headers.get("content-type"))
        if self._form is None and content_type == b"multipart/form-data":
            self._form = await self._parse_multipart()
        return await super()._get_form(
            max_fields=_MAX_URL_ENCODED_FIELD_COUNT, max_part_size=MAX_TEXT_BYTES // _MAX_URL_ENCODED_FIELD_COUNT
        )

    async def _parse_multipart(self) -> FormData:
        async with aclosing(self.stream()) as stream:
            parser = _TextLimitedParser(
                self.headers,
                stream,
                max_files=_MAX_FILE_COUNT,
                max_fields=_MAX_FIELD_COUNT,
                max_part_size=MAX_TEXT_BYTES,
            )
            try:
                return await parser.parse()
            except MultiPartException as error:
                raise HTTPException(400, error.message) from error


class FormRoute(APIRoute):
    """The route class for every endpoint that takes a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            return await handler(_TextLimitedRequest(request.scope, request.receive))

        return handle_request
