"""Replies in JSON, and the one shape that all errors have."""

import json
import logging
import re
import traceback
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from headway.errors import HeadwayError, LimitError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}
_A_TYPE = re.compile(r"\[|^(constrained-)?str$")  # in the place of a fault
# A command that a message suggests is matched whole, and so keeps its flags.
_FLAG = re.compile(r"(?<=: )headway .*|(?<![\w-])--([a-z]+(?:-[a-z]+)*)")


def encoded(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def reply(value: Any) -> Response:
    return Response(encoded(value), media_type="application/json")


def refusal(status: int, message: str, headers: Any = None, param: str | None = None) -> Response:
    kind, code = _TYPES.get(status, "invalid_request_error"), HTTPStatus(status).name.lower()
    error = {"message": message[:600], "type": kind, "param": param, "code": code}
    return Response(json.dumps({"error": error}), status, headers, "application/json")


def reply_to_error(error: Exception, path: str) -> Response:
    mistaken = 400 if path.startswith("/v1/") else 422  # as OpenAI's clients expect
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, error.headers)
    if isinstance(error, HeadwayError):
        message = _FLAG.sub(_as_field, str(error))
        return refusal(422 if isinstance(error, LimitError) else mistaken, message)
    if isinstance(error, RequestValidationError):
        return _malformed(error, mistaken)
    # Its message is left out, as that may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("headway").error("%s in a request:\n%s", type(error).__name__, frames)
    return refusal(500, "The server failed. Its log says where.")


def _as_field(found: re.Match[str]) -> str:
    return found[1].replace("-", "_") if found[1] else found[0]


def _malformed(error: RequestValidationError, status: int) -> Response:
    fault = max(error.errors(), key=lambda each: len(each["loc"]))  # a union's nearest miss
    if fault["type"] == "json_invalid":
        return refusal(400, f"The body is not JSON: {fault['ctx']['error']}.")
    if not (place := fault["loc"][1:]):
        return refusal(status, "Send a JSON object, with Content-Type: application/json.")
    name = ".".join(str(part)[:60] for part in place if not _A_TYPE.search(str(part)))
    problem = "This is not supported." if fault["type"] == "extra_forbidden" else f"{fault['msg']}."
    return refusal(status, f"{name}: {problem}", param=str(place[0])[:60])
