"""One answer of an exported model, as it comes."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .generation_config import Generation
from .generator import NO_TOKEN, Ticket
from .tokenizer import Tokenizer


class Request:
    """An iterator over an answer: pieces of text for a prompt of text, and else token ids.

    Reading any of a model's requests advances them all, as one batch. One that is dropped is
    cancelled.
    """

    def __init__(
        self,
        ticket: Ticket,
        prompt: list[int],
        generation: Generation,
        tokenizer: Callable[[], Tokenizer],
        *,
        is_text: bool,
    ) -> None:
        self.tokens: list[int] = []  # those that were read so far
        self.cached_tokens = 0  # of the prompt, known from the first token on
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self._ticket, self._prompt, self._generation = ticket, prompt, generation
        self._tokenizer = tokenizer
        self._text = tokenizer().text_stream() if is_text else None
        self._deadline = time.monotonic() + generation.max_time

    def _next_token(self) -> int:
        """NO_TOKEN after the last. It notes a stop string, but does not stop for it."""
        event = self._ticket.wait()
        if event is None:
            return NO_TOKEN
        self.cached_tokens = event.cached_tokens
        self.finish_reason = self.finish_reason or event.finish_reason
        if event.error:
            raise event.error
        length, most = len(self._prompt) + len(self.tokens), self._generation.positions
        if 0 < most < length and (not self.tokens or length - 1 == most):
            warnings.warn(
                f"the sequence is longer than the {most} tokens that the model was made for",
                stacklevel=2,
            )
        self.tokens.append(event.token)
        strings = self._generation.stop_strings
        if strings and self._tokenizer().completes(self._prompt + self.tokens, strings):
            self.finish_reason = "stop"
        elif time.monotonic() > self._deadline:
            self.finish_reason = self.finish_reason or "length"
        return event.token

    def cancel(self) -> None:
        """Ends the answer, and frees its place. Any thread may call it."""
        self.finish_reason = self.finish_reason or "cancelled"
        self._ticket.cancel()

    close = cancel

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        while (token := self._next_token()) != NO_TOKEN:
            if self.finish_reason:
                self._ticket.cancel()
            if self._text is None:
                return token
            if piece := self._text.push(token):
                return piece
        if self._text and (rest := self._text.finish()):
            return rest
        raise StopIteration

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


def read_together(requests: list[Request], *, pads: bool) -> list[list[int]]:
    """Answers of one length, as Transformers gives them. With `pads`, NO_TOKEN follows the end of
    one; without, it goes on for as long as any other does."""
    answers: list[list[int]] = [[] for _ in requests]
    try:
        while not all(each.finish_reason for each in requests):
            for request, answer in zip(requests, answers, strict=True):
                answer.append(request._next_token())
                if pads and request.finish_reason:
                    request.cancel()
    finally:
        for request in requests:
            request.cancel()
    return answers
