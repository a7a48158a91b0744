"""The HTTP application."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from specdec.serve import limits
from specdec.serve.counters import Counters
from specdec.serve.desk import Desk
from specdec.serve.errors import Failure, json_response
from specdec.serve.model import Model
from specdec.serve.replies import Reply
from specdec.serve.worker import Update

_JSON = "application/json"


def application(model: Model, desk: Desk, counters: Counters) -> Starlette:
    async def health(request: Request) -> Response:
        return Response()

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [model.card]})

    async def one_model(request: Request) -> Response:
        model.check_name(request.path_params["name"])
        return json_response(model.card)

    async def metrics(request: Request) -> Response:
        text = prometheus_client.generate_latest(counters)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return Failure.of(error).response()

    routes = [
        Route("/v1/chat/completions", _Answering(model.chat, desk), methods=["POST"]),
        Route("/v1/completions", _Answering(model.completion, desk), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse, Failure: refuse})


@dataclass(frozen=True)
class _Answering:
    """A route that generates. What takes time for a large request runs in a thread of the pool."""

    prepare: Callable[[bytes], Reply]
    desk: Desk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read(Request(scope, receive))
            with self.desk.room_for(1):
                reply = await asyncio.to_thread(self.prepare, data)
            async with self.desk.placed(reply.order, receive) as updates:
                if reply.order.stream:
                    await _stream(reply, updates).stream_response(send)
                    return
                finished = [update async for update in updates]
            response = await asyncio.to_thread(lambda: json_response(reply.whole(finished)))
        except ClientDisconnect:
            return
        except Exception as error:
            response = Failure.of(error).response()
        await response(scope, receive, send)


async def _read(request: Request) -> bytes:
    # A page can post text or a form without the server's leave, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise Failure(415, f"the Content-Type must be {_JSON}")
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for part in request.stream():
                data += part
                _check_size(len(data))
    except TimeoutError:
        raise Failure(408, f"the body took over {limits.BODY_SECONDS} seconds to come") from None
    return bytes(data)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        cause = f"the body is larger than the limit of {limits.BODY_BYTES >> 20} MiB"
        raise Failure(413, cause, code="request_too_large")


def _stream(reply: Reply, updates: AsyncIterator[Update]) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        try:
            async for update in updates:
                if update.prompt_scores and update.prompt_scores[0]:  # a row a prompt token
                    yield _event(await asyncio.to_thread(reply.chunk, update))
                elif chunk := reply.chunk(update):
                    yield _event(chunk)
            if reply.streams_usage:
                yield _event(reply.usage())
        except ClientDisconnect:
            raise
        except Exception as error:
            yield _event(Failure.of(error).body)
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"
