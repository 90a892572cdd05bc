"""The routes: one for each task, and those that tell of the server."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

import headway
from headway.api import is_chat
from headway.errors import DataError
from headway.options import USE, ServeOptions
from headway.server import openai
from headway.server.bodies import AttentionBody, body_for
from headway.server.catalogue import Catalogue
from headway.server.guard import Guard
from headway.server.metrics import Metrics
from headway.server.replies import reply, reply_to_error
from headway.server.served import Served
from headway.server.worker import Worker
from headway.tasks.results import fields_of
from headway.views.files import ASSETS, render

_OWN = Path(__file__).parent / "assets"
_SHARED = "base.css", "attention.css", "elements.js", "attention.js"
_FILES = {f"/static/{x.name}": x for x in (*_OWN.glob("*.*s"), *(ASSETS / x for x in _SHARED))}
_FILES["/"] = _OWN / "index.html"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(served: list[Served], limits: ServeOptions, key: str | None = None) -> FastAPI:
    models, worker, metrics = Catalogue(served), Worker(), Metrics()
    for model in served:
        model.join(worker, limits, metrics)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker.running():
            yield

    async def refuse(request: Request, error: Exception) -> Response:
        return reply_to_error(error, request.scope["path"])

    app = FastAPI(
        title="Headway",
        version=headway.__version__,
        lifespan=lifespan,
        docs_url=None,  # its pages load scripts from another site
        redoc_url=None,
        exception_handlers=dict.fromkeys([HTTPException, RequestValidationError], refuse),
    )
    app.add_middleware(Guard, key, {"/health", *_FILES}, limits, metrics)
    for task in USE:
        app.post(f"/{task}", name=task)(_route_for(task, models))
    openai.add_routes(app, models)

    @app.post("/attention")
    async def attention(body: AttentionBody) -> Response:
        """Every head's weights, as the playground draws them."""
        return reply(await models.choose(body.model).drawn(body.inputs, body.pair, body.target))

    @app.get("/health")
    async def health() -> Response:
        return reply({"status": "ok", "needs_key": key is not None})

    @app.get("/metrics", name="metrics")
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(render("api.html", api=app.openapi()))

    for path, file in _FILES.items():
        app.get(path, include_in_schema=False)(_route_to(file))
    return app


def _route_for(task: str, models: Catalogue) -> Callable[..., Any]:
    async def route(body: body_for(task)) -> Response:  # type: ignore[valid-type]
        options = {name: value for name, value in vars(body).items() if value is not None}
        inputs, model = options.pop("inputs"), models.choose(options.pop("model", None), task)
        if isinstance(inputs, list) and not (task == "generate" and is_chat(inputs)):
            return reply(list(map(fields_of, await model.use(task, inputs, options))))
        (result,) = await model.use(task, [inputs], options)
        if result.error:
            raise DataError(f"There is nothing to {task}: {result.error}.")
        return reply(fields_of(result))

    route.__doc__ = f"A result, or a list of them, as `headway {task} --json` prints."
    return route


def _route_to(file: Path) -> Callable[..., Any]:
    content = file.read_bytes()

    async def route() -> Response:
        return Response(content, headers=_HEADERS, media_type=_TYPES[file.suffix])

    return route
