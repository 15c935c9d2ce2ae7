"""What the servers of decoders and of encoders share: keys, bodies, errors and routes."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .errors import ApiError
from .metrics import Metrics

BODY_SECONDS = 60
CLIENT_LEFT = 499  # as nginx logs it


@dataclass(frozen=True)
class Settings:
    name: str
    context: int
    api_key: str | None
    max_body_bytes: int


class Service:
    """It refuses the work that a subclass does not take."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._created = int(time.time())

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = self._settings.api_key
        if key is None:
            return
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._settings.name):
            message = f"this server has the model {self._settings.name}, not {name}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    async def _read(self, request: Request) -> bytes:
        most, body = self._settings.max_body_bytes, bytearray()
        refusal = ApiError(f"a body may have {most} bytes at most", status=413)
        if int(request.headers.get("content-length", 0)) > most:
            raise refusal
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise refusal
        return bytes(body)

    async def _body(self, request: Request) -> bytes:
        try:
            return await asyncio.wait_for(self._read(request), BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(f"the body took more than {BODY_SECONDS} s", status=408) from None
        except ClientDisconnect:
            raise ApiError("the client has left", status=CLIENT_LEFT) from None

    async def chat(self, request: Request) -> Response:
        self._check_key(request)
        raise ApiError(f"{self._settings.name} gives only embeddings", "model")

    async def completions(self, request: Request) -> Response:
        return await Service.chat(self, request)

    async def embeddings(self, request: Request) -> Response:
        self._check_key(request)
        raise ApiError(f"{self._settings.name} is a decoder, and gives no embeddings", "model")

    def _card(self) -> dict[str, Any]:
        card = {"id": self._settings.name, "object": "model", "created": self._created}
        return card | {"owned_by": "tensorweld", "max_model_len": self._settings.context}

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        self._check_model(request.path_params["name"])
        return JSONResponse(self._card())

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            what = f"{error.detail}: {request.method} {request.url.path}"
            error = ApiError(what, status=error.status_code)
        if not isinstance(error, ApiError):  # uvicorn logs it
            error = ApiError("the server failed on this request", status=500)
        self._metrics.requests.labels(error.status).inc()
        return error.response()


def make_app(service: Service, on_start: Callable[[], None]) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        on_start()
        yield

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.add_route("/v1/chat/completions", service.chat, ["POST"])
    app.add_route("/v1/completions", service.completions, ["POST"])
    app.add_route("/v1/embeddings", service.embeddings, ["POST"])
    app.add_route("/v1/models", service.models)
    app.add_route("/v1/models/{name:path}", service.model)
    app.add_route("/health", service.health)
    app.add_route("/metrics", service.metrics)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, service.refuse)
    return app
