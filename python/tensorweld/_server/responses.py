"""The pieces of a request's choices as OpenAI's objects, whole or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from .choice import Choice, Piece, Scored
from .protocol import Common, StreamOptions
from .replies import Delta

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_UNFINISHED = {"logprobs": None, "finish_reason": None}


def event_of(value: Json) -> str:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _merged(deltas: list[Delta]) -> Delta:
    """Texts follow each other, and so do the arguments of calls that have one index."""
    merged: Delta = {}
    for key in ("content", "reasoning_content"):
        if texts := [delta[key] for delta in deltas if key in delta]:
            merged[key] = "".join(texts)
    calls: dict[int, Json] = {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if calls.setdefault(call["index"], call) is not call:
            calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
    return merged | ({"tool_calls": list(calls.values())} if calls else {})


class Response(ABC):
    kinds: tuple[str, str, str]  # the start of its id, its object, and that of a chunk

    def __init__(
        self, model: str, body: Common, choices: list[Choice], token_bytes: Callable[[int], bytes]
    ) -> None:
        self._choices, self._n, self._token_bytes = choices, body.n, token_bytes
        self._options = body.stream_options or StreamOptions()
        self._has_logprobs = choices[0].work.top_logprobs is not None
        identity = f"{self.kinds[0]}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}

    @abstractmethod
    def _logprobs(self, scored: list[Scored]) -> Json: ...

    @abstractmethod
    def _body(self, delta: Delta, *, is_whole: bool) -> Json: ...

    def _text_of(self, token: int) -> str:
        data = self._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _choice(self, piece: Piece, *, is_whole: bool) -> Json:
        has_logprobs = self._has_logprobs and (is_whole or piece.scored)
        return self._body(_merged(piece.deltas), is_whole=is_whole) | {
            "index": piece.index,
            "logprobs": self._logprobs(piece.scored) if has_logprobs else None,
            "finish_reason": piece.finish_reason,
        }

    def usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._choices[:: self._n]
        prompt = sum(len(each.work.prompt) for each in firsts)
        answer = sum(each.new_tokens for each in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }

    def whole(self, pieces: list[Piece]) -> Json:
        joined = [Piece(choice.index) for choice in self._choices]
        for piece in pieces:
            joined[piece.index].deltas += piece.deltas
            joined[piece.index].scored += piece.scored
            joined[piece.index].finish_reason = piece.finish_reason
        choices = [self._choice(each, is_whole=True) for each in joined]
        return self._head | {"object": self.kinds[1], "choices": choices, "usage": self.usage()}

    def _chunk(self, choices: list[Json], *, has_usage: bool) -> str:
        usage = (
            {"usage": self.usage() if has_usage else None} if self._options.include_usage else {}
        )
        return event_of(self._head | {"object": self.kinds[2], "choices": choices} | usage)

    def chunks(self, pieces: list[Piece]) -> str:
        has_usage = self._options.continuous_usage_stats
        return "".join(
            self._chunk([self._choice(each, is_whole=False)], has_usage=has_usage)
            for each in pieces
            if each.deltas or each.finish_reason or (each.scored and self._has_logprobs)
        )

    def last_chunks(self) -> str:
        usage = self._chunk([], has_usage=True) if self._options.include_usage else ""
        return usage + "data: [DONE]\n\n"


class Completion(Response):
    kinds = "cmpl", "text_completion", "text_completion"

    def _body(self, delta: Delta, *, is_whole: bool) -> Json:
        return {"text": delta.get("content", "")}

    def _top(self, each: Scored) -> Json | None:
        """The chosen token is always among them. Of two with one text, the likelier counts."""
        if each.logprob is None:
            return None
        top: Json = {}
        for token, logprob in [*(each.top or ()), (each.token, each.logprob)]:
            top.setdefault(self._text_of(token), _finite(logprob))
        return top

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._text_of(each.token) for each in scored],
            "token_logprobs": [each.logprob and _finite(each.logprob) for each in scored],
            "top_logprobs": list(map(self._top, scored)),
            "text_offset": [each.offset for each in scored],
        }


class ChatCompletion(Response):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._begun: set[int] = set()

    def chunks(self, pieces: list[Piece]) -> str:
        """A choice begins with its role alone, or OpenAI's client would count its first token's log
        probability twice."""
        new = sorted({each.index for each in pieces} - self._begun)
        self._begun.update(new)
        roles = [{"index": index, "delta": {"role": "assistant"}} | _UNFINISHED for index in new]
        opening = "".join(self._chunk([each], has_usage=False) for each in roles)
        return opening + super().chunks(pieces)

    def _body(self, delta: Delta, *, is_whole: bool) -> Json:
        if not is_whole:
            return {"delta": delta}
        for call in delta.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in delta else ""
        return {"message": {"role": "assistant", "content": content, "refusal": None} | delta}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._token_bytes(token))
        return {"token": self._text_of(token), "logprob": _finite(logprob), "bytes": data}

    def _logprobs(self, scored: list[Scored]) -> Json:
        entries = [
            self._entry(each.token, each.logprob or 0.0)
            | {"top_logprobs": [self._entry(*pair) for pair in each.top or ()]}
            for each in scored
        ]
        return {"content": entries, "refusal": None}
