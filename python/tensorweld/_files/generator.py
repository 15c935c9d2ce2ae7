"""The C library's generator, for any number of threads: its options, requests and events."""

import collections
import contextlib
import hashlib
import re
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _native

NO_TOKEN = -1  # TW_NO_TOKEN

OPTIONS = (
    "kv_cache", "kv_cache_bytes", "prefix_cache_bytes", "speculate", "max_batch", "chunk_tokens",
)  # fmt: skip

_FINISH_REASONS = (None, "stop", "length", "error")  # by tw_finish
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MOST_BYTES = 1 << 46

# Takes the last token, or NO_TOKEN, and sets a bit for each that may follow. False on failure.
Constraint = Callable[[int, memoryview], bool]


def bytes_in(size: Any, key: str) -> int:
    """A number, or text such as "512MB" or "2GiB"."""
    if found := _SIZE.fullmatch(str(size).strip()):
        power = " kmgt".index((found[2] or " ").lower())
        count = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
        if count <= _MOST_BYTES:
            return count
    raise _native.OptionError(f"{key} is a size up to 64TiB, such as 512MB or 2GiB, not {size!r}")


def salt_of(text: str | None) -> str:
    """Of any length."""
    if text is not None and not isinstance(text, str):
        raise TypeError(f"cache_salt is text, not {type(text).__name__}")
    return hashlib.sha256(text.encode()).hexdigest() if text else ""


def _count(options: Mapping[str, Any], key: str) -> int:
    value = options.get(key)
    if value is not None and not (str(value).isdecimal() and 0 < int(value) < 1 << 31):
        raise _native.OptionError(f"{key} is a whole number above 0, not {value!r}")
    return int(value or 0)


def check_options(options: Mapping[str, Any]) -> tuple[int, int, bool, bool, int, int]:
    """All but `speculate`, as the C library takes them."""
    kind, budget, kept = map(options.get, ("kv_cache", "kv_cache_bytes", "prefix_cache_bytes"))
    if kind not in (None, "auto", "int8"):
        raise _native.OptionError(f"kv_cache is auto or int8, not {kind!r}")
    budget = None if budget is None else bytes_in(budget, "kv_cache_bytes")
    kept = None if kept is None else bytes_in(kept, "prefix_cache_bytes")
    if budget == 0:
        raise _native.OptionError("kv_cache_bytes must be above 0")
    counts = _count(options, "max_batch"), _count(options, "chunk_tokens")
    return budget or 0, kept or 0, kept == 0, kind == "int8", *counts


@dataclass(frozen=True)
class GeneratorStats:
    """What a model's generator holds now, and what it has done since it was loaded."""

    unpaged_reason: str | None  # why its requests run one by one, without reuse or guesses
    unguessed_reason: str | None  # why it cannot speculate
    vocabulary: int
    max_length: int  # that the model was made for; 0 if it does not say
    capacity: int  # the longest sequence that the budget holds
    budget_bytes: int
    used_bytes: int
    held_bytes: int  # with the prefixes that no request uses
    running: int
    waiting: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    guesses: int
    right_guesses: int
    preemptions: int


class Event(NamedTuple):
    """As tw_event."""

    token: int
    finish: int
    is_of_prompt: bool
    cached_tokens: int
    logprob: float
    top: list[tuple[int, float]]
    error: Exception | None

    @property
    def finish_reason(self) -> str | None:
        return _FINISH_REASONS[self.finish]


class Source(NamedTuple):
    """An encoder's token ids, or the rows of its features as f32."""

    data: bytes = b""
    feature_rows: int = 0


@dataclass
class Work:
    """As tw_request."""

    prompt: Sequence[int]
    max_new_tokens: int
    stop_tokens: Sequence[int] = ()
    sampler: "_native.SamplerHandle | None" = None
    is_token: Sequence[bool] = ()
    salt: str = ""
    top_logprobs: int | None = None
    scores_prompt: bool = False
    constraint: Constraint | None = None
    source: Source = field(default_factory=Source)


class Ticket:
    """A submitted request. Dropping it cancels the request."""

    def __init__(self, generator: "Generator", number: int, arrived: list[Any]) -> None:
        self._generator, self._number, self._arrived = generator, number, arrived
        self.is_over = False  # its last event was taken, or it was cancelled

    def __len__(self) -> int:
        """The events that wait to be taken."""
        return len(self._arrived)

    @property
    def has_ended(self) -> bool:
        """Whether no more will arrive."""
        return self.is_over or any(Event(*last).finish for last in self._arrived[-1:])

    def take(self) -> Event:
        event = Event(*self._arrived.pop(0))
        self.is_over |= bool(event.finish)
        return event

    def wait(self) -> Event | None:
        """The next event. Whichever thread lacks one takes a step, for all the requests."""
        while not self.is_over and not self._arrived:
            self._generator.step(unless=lambda: self.is_over or bool(self._arrived))
        return None if self.is_over else self.take()

    def cancel(self) -> None:
        """It never waits, so it is safe from any thread and from the garbage collector."""
        self.is_over = True
        self._generator.cancelled.append(self._number)

    __del__ = cancel


class Generator:
    def __init__(
        self,
        engine: "_native.EngineHandle",
        model: "_native.ModelHandle",
        options: Mapping[str, Any],
        draft: "Generator | None" = None,
        relay: Callable[[bytes], None] | None = None,
    ) -> None:
        self._handle: _native.GeneratorHandle = _native.create_generator(
            engine,
            model,
            *check_options(options),
            options.get("speculate") == "lookup",
            draft._handle if draft else None,
            relay,
        )
        self._arrived: dict[int, list[Any]] = {}
        self._borrowed: dict[int, object] = {}
        self.cancelled: collections.deque[int] = collections.deque()
        self._queue, self._lock = threading.Lock(), threading.RLock()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """With one lock, a thread that steps in a loop would take it again before any other."""
        with self._queue:
            self._lock.acquire()
        try:
            while self.cancelled:
                _native.cancel_request(self._handle, number := self.cancelled.popleft())
                self._forget(number)
            yield
        finally:
            self._lock.release()

    def _forget(self, number: int) -> None:
        self._arrived.pop(number, None)
        self._borrowed.pop(number, None)

    def submit(self, work: Work) -> Ticket:
        arrived: list[Any] = []
        with self._turn():
            number, borrowed = _native.submit_request(
                self._handle,
                array("q", work.prompt).tobytes(),
                bytes(work.is_token),
                min(work.max_new_tokens, 1 << 62),
                array("q", work.stop_tokens).tobytes(),
                work.sampler,
                work.salt,
                -1 if work.top_logprobs is None else work.top_logprobs,
                work.scores_prompt,
                work.constraint,
                *work.source,
            )
            self._borrowed[number], self._arrived[number] = borrowed, arrived
            return Ticket(self, number, arrived)

    def step(self, unless: Callable[[], bool] = bool) -> None:
        with self._turn():
            if not unless():
                for number in _native.step_generator(self._handle, self._arrived):
                    self._forget(number)

    def take_memory(self) -> bool:
        with self._turn():
            return _native.take_cache_memory(self._handle)

    def follow(self, message: bytes) -> None:
        _native.follow_generator(self._handle, message)

    def stats(self) -> GeneratorStats:
        with self._turn():
            unpaged, unguessed, numbers = _native.generator_facts(self._handle)
        return GeneratorStats(unpaged, unguessed, *numbers)
