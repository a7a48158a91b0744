"""Failures, in the shape that OpenAI's clients read."""

import json
import logging
import traceback
from http import HTTPStatus
from typing import Any, Self

from starlette.exceptions import HTTPException
from starlette.responses import Response

from specdec.errors import SpecdecError

_LONGEST = 500
"""A message may quote the request."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Failure(Exception):
    """What a client is told instead of an answer. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str = ""):
        super().__init__(message[:_LONGEST])
        self.status, self.param, self.code = status, param, code or HTTPStatus(status).name.lower()

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Logs an error that is not the client's, without its message: that may hold a prompt."""
        match error:
            case cls():
                return error
            case SpecdecError():
                return cls(400, str(error))
            case HTTPException():
                return cls(error.status_code, error.detail)
        frames, name = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
        logging.getLogger("specdec.serve").error("A request failed:\n%s%s", frames, name)
        return cls(500, f"the server failed on this request ({name})")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        own = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": own}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can quote even half a surrogate pair."""
    return Response(json.dumps(value), status, headers, "application/json")
