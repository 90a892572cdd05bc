"""What every request must pass, before any of it is parsed."""

import asyncio
import hmac
import ipaddress
import time
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.options import ServeOptions
from headway.server.metrics import Metrics
from headway.server.replies import reply_to_error

_SECONDS_TO_UPLOAD = 30
_HUNG_UP = 499


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        public: set[str],
        limits: ServeOptions,
        metrics: Metrics,
    ) -> None:
        self.app, self.key, self.public = app, key, public
        self.limits, self.metrics, self.open = limits, metrics, 0
        metrics.open.set_function(lambda: self.open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status = time.perf_counter(), 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_caller(scope["path"], headers := Headers(scope=scope))
            if scope["method"] == "POST":
                await self._post(scope, headers, receive, noting_status)
            else:
                await self.app(scope, receive, noting_status)
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            refusal = reply_to_error(error, scope["path"])
            if not status:
                await refusal(scope, receive, noting_status)
        route = getattr(scope.get("route"), "path", "none")  # never a path that a client made up
        self.metrics.requests.labels(route, status).inc()
        return self.metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _check_caller(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if "origin" in headers and headers["origin"].lower().partition("://")[2] != host:
            raise HTTPException(403, "Pages from other origins may not call this server.")
        if self.key is None:
            # Another site can point its own name at this machine, and so become the same origin.
            with suppress(ValueError):
                if is_loopback(urlsplit(f"//{host}").hostname or ""):
                    return
            raise HTTPException(403, "Without an API key, this server answers only as localhost.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode())
        if not (right and scheme.lower() == "bearer") and path not in self.public:
            message = "Send the API key, as Authorization: Bearer KEY."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def _post(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        self._check_size(int(headers.get("content-length", 0)))
        if self.open >= self.limits.max_requests:
            message = f"The server is full, with {self.open:,} requests. Try again shortly."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.open += 1
        try:
            body = await self._body(Request(scope, receive))
            await self._until_hung_up(scope, body, receive, send)
        finally:
            self.open -= 1

    def _check_size(self, size: int) -> None:
        if size > (most := self.limits.max_body):
            raise HTTPException(413, f"A request may have at most {most:,} bytes.")

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_TO_UPLOAD):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            raise HTTPException(
                408, f"The body must arrive within {_SECONDS_TO_UPLOAD} s."
            ) from None
        return bytes(body)

    async def _until_hung_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Once the body has been read, all that a client can still do is to hang up."""
        replay = asyncio.Queue[Message]()
        replay.put_nowait({"type": "http.request", "body": body})
        patience, answered = asyncio.timeout(None), False

        async def noting_end(message: Message) -> None:
            nonlocal answered
            answered = "status" not in message and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await receive()
            if not answered:
                patience.reschedule(0)

        try:
            async with patience:
                watcher = asyncio.create_task(watch())
                await self.app(scope, replay.get, noting_end)
        except TimeoutError:
            raise ClientDisconnect from None
        finally:
            watcher.cancel()
