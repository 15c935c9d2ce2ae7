"""The routes, and the life of one request."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from . import responses
from .choice import Choice, Piece
from .driver import Driver, Job
from .errors import ApiError
from .intake import Intake
from .metrics import Metrics
from .protocol import Body, ChatRequest, CompletionRequest, parse

BODY_SECONDS = 60
_CLIENT_LEFT = 499  # as nginx logs it
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass(frozen=True)
class Settings:
    name: str
    context: int
    api_key: str | None
    max_body_bytes: int


class Service:
    def __init__(self, settings: Settings, intake: Intake, driver: Driver) -> None:
        self._settings, self._intake, self._driver = settings, intake, driver
        self._metrics = Metrics(lambda: driver.stats)
        self._created = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()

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
            raise ApiError("the client has left", status=_CLIENT_LEFT) from None

    def _close_when_left(self, request: Request, job: Job) -> None:
        """Once the body is read, the only message is that the connection or the response ended."""

        async def watch() -> None:
            await request.receive()
            job.close()

        task = asyncio.create_task(watch())
        self._watchers.add(task)
        task.add_done_callback(self._watchers.discard)

    async def _timed(self, job: Job, start: float) -> AsyncIterator[list[Piece]]:
        is_first = True
        async for pieces in job.pieces():
            if is_first:
                self._metrics.first_token.observe(time.monotonic() - start)
            is_first = False
            yield pieces
        if not all(choice.is_finished for choice in job.choices):
            raise ApiError("the client has left", status=_CLIENT_LEFT)
        self._metrics.duration.observe(time.monotonic() - start)

    async def _stream(
        self, job: Job, response: responses.Response, start: float
    ) -> AsyncIterator[str]:
        status = _CLIENT_LEFT
        try:
            async for pieces in self._timed(job, start):
                if chunks := response.chunks(pieces):
                    yield chunks
            status = 200
            yield response.last_chunks()
        except ApiError as error:
            status = error.status
            yield responses.event_of(error.body())
        finally:
            self._metrics.requests.labels(status).inc()

    async def _answer(
        self,
        request: Request,
        kind: type[Body],
        choices_of: Callable[[Body], list[Choice]],
        form: type[responses.Response],
    ) -> Response:
        start = time.monotonic()
        self._check_key(request)
        self._driver.check_room(1)
        data = await self._body(request)

        def prepare() -> tuple[Body, list[Choice]]:
            body = parse(kind, data)
            self._check_model(body.model)
            return body, choices_of(body)

        body, choices = await asyncio.to_thread(prepare)
        job = self._driver.submit(choices)
        self._close_when_left(request, job)
        response = form(self._settings.name, body, choices, self._intake.token_bytes)
        if body.stream:
            chunks = self._stream(job, response, start)
            return StreamingResponse(
                chunks, headers=_STREAM_HEADERS, media_type="text/event-stream"
            )
        pieces = [piece async for some in self._timed(job, start) for piece in some]
        self._metrics.requests.labels(200).inc()
        return JSONResponse(response.whole(pieces))

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest, self._intake.chat, responses.ChatCompletion)

    async def completions(self, request: Request) -> Response:
        choices_of = self._intake.completion
        return await self._answer(request, CompletionRequest, choices_of, responses.Completion)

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
        self._driver.check_room(0)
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
    app.add_route("/v1/models", service.models)
    app.add_route("/v1/models/{name:path}", service.model)
    app.add_route("/health", service.health)
    app.add_route("/metrics", service.metrics)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, service.refuse)
    return app
