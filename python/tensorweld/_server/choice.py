"""One choice of a response: its events become text, which ends before any stop string."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._files.generator import NO_TOKEN, Event, Work
from .._files.tokenizer import Tokenizer
from .errors import ApiError
from .grammar import Constraint
from .replies import Delta, Reader


@dataclass
class Scored:
    """A token with its log probability, and where its text starts."""

    token: int
    offset: int
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None


@dataclass
class Piece:
    """What one event adds to a choice."""

    index: int
    deltas: list[Delta] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Stops:
    strings: Sequence[str]
    min_tokens: int  # in whose text they do not count


def _open_end(text: str, stops: Sequence[str]) -> int:
    """Where the longest end of the text starts that a stop string could go on from."""
    first = max(len(text) - max(map(len, stops), default=0), 0)
    starts = (i for i in range(first, len(text)) if any(s.startswith(text[i:]) for s in stops))
    return next(starts, len(text))


class Choice:
    def __init__(
        self,
        index: int,
        work: Work,
        tokenizer: Tokenizer,
        stops: Stops,
        reader: Reader,
        *,
        continues: bool = False,
        echo: str | None = None,
    ) -> None:
        """A choice that `continues` its prompt is spelled as that text would go on."""
        self.index, self.work = index, work
        self.new_tokens = self.cached_tokens = 0
        self.is_finished = False
        self._stops, self._reader = stops, reader
        self._echo, self._owes_echo = echo or "", echo is not None
        self._text = tokenizer.text_stream(
            special=reader.sees_special_tokens, after=work.prompt if continues else ()
        )
        self._tokenizer, self._prompt_text = tokenizer, tokenizer.text_stream()
        self._continues, self._prompt_offset = continues, 0
        self._held, self._offset = "", len(self._echo)

    def _score_prompt(self, piece: Piece, token: int, event: Event | None) -> None:
        scores = (event.logprob, event.top) if event else ()
        piece.scored.append(Scored(token, self._prompt_offset, *scores))
        self._prompt_offset += len(self._prompt_text.push(token))
        if not self._tokenizer.decode([token]):  # a special token, which the prompt may spell out
            name = self._tokenizer.spell_within(token)
            if name.strip() and self._echo.startswith(name, self._prompt_offset):
                self._prompt_offset += len(name)

    def _release(self, piece: Piece, text: str) -> None:
        """Hands on all that cannot be the start of a stop string."""
        self._offset += len(text)
        text = self._held + text
        stops = self._stops.strings if self.new_tokens > self._stops.min_tokens else ()
        if places := [place for stop in stops if (place := text.find(stop)) >= 0]:
            text, piece.finish_reason = text[: min(places)], "stop"
        end = len(text) if piece.finish_reason else _open_end(text, stops)
        self._held = text[end:]
        piece.deltas += self._reader.feed(text[:end])

    def _failure(self, error: Exception) -> ApiError:
        constraint = self.work.constraint
        if isinstance(constraint, Constraint) and constraint.failure:
            return ApiError(f"the schema could not be held: {constraint.failure}")
        return ApiError(str(error), status=400 if isinstance(error, IndexError) else 500)

    def take(self, event: Event) -> Piece:
        if event.error:
            raise self._failure(event.error)
        piece = Piece(self.index, finish_reason=event.finish_reason)
        self.cached_tokens = event.cached_tokens
        if self._owes_echo:
            piece.deltas, self._owes_echo = self._reader.feed(self._echo), False
            if self.work.scores_prompt:
                self._score_prompt(piece, self.work.prompt[0], None)
        if event.is_of_prompt:
            self._score_prompt(piece, event.token, event)
            return piece

        is_new = event.token != NO_TOKEN
        is_shown = is_new and piece.finish_reason != "stop"
        self.new_tokens += is_new
        text = self._text.push(event.token) if is_shown else ""
        # A completion scores its stop token too: lm-eval counts on an entry for each token.
        if self.work.top_logprobs is not None and (is_new if self._continues else is_shown):
            piece.scored.append(Scored(event.token, self._offset, event.logprob, event.top))
        self._release(piece, text + self._text.finish() if piece.finish_reason else text)
        if piece.finish_reason:
            self.is_finished = True
            piece.deltas += self._reader.finish()
            if self._reader.calls and piece.finish_reason == "stop":
                piece.finish_reason = "tool_calls"
        return piece
