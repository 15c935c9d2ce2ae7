"""The life of one request to an encoder."""

import asyncio
import base64
import math
import time
from collections.abc import Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response

from .._files.encoder import ExportedEncoder
from .errors import ApiError
from .metrics import Metrics
from .protocol import EmbeddingRequest, parse
from .service import CLIENT_LEFT, Service, Settings

MOST_INPUTS, MOST_TOKENS = 2048, 300_000  # as OpenAI has them
_TURN_INPUTS = 64  # after which other requests get the model


class EncoderService(Service):
    def __init__(self, settings: Settings, model: ExportedEncoder, max_queue: int) -> None:
        super().__init__(settings, Metrics())
        self._model, self._room = model, max_queue
        self._turn = asyncio.Lock()

    def _tokens_of(self, given: Any, number: int, truncate: bool) -> Sequence[int]:
        if not given:
            raise ApiError(f"input {number} is empty", "input")
        try:
            return self._model._tokens_of(given, self._settings.context if truncate else 0)
        except ValueError as error:
            raise ApiError(str(error), "input") from None

    def _prepare(self, data: bytes) -> tuple[EmbeddingRequest, list[Sequence[int]]]:
        body, most = parse(EmbeddingRequest, data), self._settings.context
        self._check_model(body.model)
        if body.dimensions not in (None, self._model.width):
            raise ApiError(
                f"this model's embeddings have {self._model.width} dimensions", "dimensions"
            )
        is_one = not body.input or isinstance(body.input, str) or isinstance(body.input[0], int)
        inputs: Sequence[Any] = [body.input] if is_one else body.input
        if len(inputs) > MOST_INPUTS:
            raise ApiError(f"a request may have {MOST_INPUTS} inputs at most", "input")
        rows, total = [], 0
        for number, given in enumerate(inputs):
            rows.append(row := self._tokens_of(given, number, body.truncate))
            if len(row) > most:
                message = f"input {number} has {len(row)} tokens, and the model takes {most}"
                raise ApiError(
                    f"{message}: shorten it, or set truncate",
                    "input",
                    code="context_length_exceeded",
                )
            if (total := total + len(row)) > MOST_TOKENS:
                raise ApiError(f"a request may have {MOST_TOKENS} tokens at most", "input")
        return body, rows

    async def _embed(self, request: Request, rows: list[Sequence[int]]) -> list[Any]:
        """In the order of their lengths, since equal ones run together."""
        order = sorted(range(len(rows)), key=lambda number: len(rows[number]))
        found: dict[int, Any] = {}
        for start in range(0, len(order), _TURN_INPUTS):
            some = order[start : start + _TURN_INPUTS]
            async with self._turn:
                if await request.is_disconnected():
                    raise ApiError("the client has left", status=CLIENT_LEFT)
                try:
                    made = await asyncio.to_thread(self._model._run, [rows[each] for each in some])
                except (IndexError, ValueError) as error:
                    raise ApiError(
                        f"the model cannot take these tokens: {error}", "input"
                    ) from None
            found.update(zip(some, made, strict=True))
        return [found[number] for number in range(len(rows))]

    async def embeddings(self, request: Request) -> Response:
        start = time.monotonic()
        self._check_key(request)
        if self._room == 0:
            raise ApiError("the queue is full", status=429)
        self._room -= 1
        try:
            body, rows = await asyncio.to_thread(self._prepare, await self._body(request))
            embeddings = await self._embed(request, rows)
        finally:
            self._room += 1
        if not all(math.isfinite(sum(each)) for each in embeddings):
            raise ApiError("the model gave numbers that are not finite", status=500)
        is_packed, tokens = body.encoding_format == "base64", sum(map(len, rows))
        spelt = (
            base64.b64encode(each).decode() if is_packed else each.tolist() for each in embeddings
        )
        data = [
            {"object": "embedding", "index": i, "embedding": each} for i, each in enumerate(spelt)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        self._metrics.requests.labels(200).inc()
        self._metrics.duration.observe(time.monotonic() - start)
        return JSONResponse(
            {"object": "list", "data": data, "model": self._settings.name, "usage": usage}
        )
