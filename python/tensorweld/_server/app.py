"""The life of one request to a decoder."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from . import responses
from .choice import Choice, Piece
from .driver import Driver, Job
from .errors import ApiError
from .intake import Intake
from .metrics import Metrics
from .protocol import Body, ChatRequest, CompletionRequest, parse
from .service import CLIENT_LEFT, Service, Settings

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class DecoderService(Service):
    def __init__(self, settings: Settings, intake: Intake, driver: Driver) -> None:
        super().__init__(settings, Metrics(lambda: driver.stats))
        self._intake, self._driver = intake, driver
        self._watchers: set[asyncio.Task[None]] = set()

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
            raise ApiError("the client has left", status=CLIENT_LEFT)
        self._metrics.duration.observe(time.monotonic() - start)

    async def _stream(
        self, job: Job, response: responses.Response, start: float
    ) -> AsyncIterator[str]:
        status = CLIENT_LEFT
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

    async def health(self, request: Request) -> Response:
        self._driver.check_room(0)
        return await super().health(request)
