"""Holding an answer to a JSON schema, through llguidance."""

import functools
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from .._files.generator import NO_TOKEN
from .errors import ApiError

DEEPEST_SCHEMA, LARGEST_SCHEMA = 32, 1 << 16
LARGEST_INTEGER = 1 << 53  # llguidance holds a schema's constants as doubles
_OF_CONSTANTS = ("const", "enum")

# Given a choice of spaces, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Or it would tokenise the text that a schema forces, and might find a special token there.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _constants(value: Any, within: str = "") -> Iterator[Any]:
    """`within` is the keyword that holds the value. Under `properties`, a key is only a name."""
    if not isinstance(value, dict | list):
        yield from [value] * (within in _OF_CONSTANTS)
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        inner = within if within in _OF_CONSTANTS else "" if within == "properties" else str(key)
        yield from _constants(each, inner)


def check_schema(schema: Mapping[str, Any], param: str) -> None:
    if _depth(schema) > DEEPEST_SCHEMA:
        raise ApiError(f"{param} is nested more than {DEEPEST_SCHEMA} deep", param)
    if len(json.dumps(schema)) > LARGEST_SCHEMA:
        raise ApiError(f"{param} has more than {LARGEST_SCHEMA} bytes", param)
    for each in _constants(schema):
        if isinstance(each, int) and abs(each) > LARGEST_INTEGER:
            raise ApiError(f"{param} has the constant {each}, which is beyond 2^53", param)


def _rule(schema: Mapping[str, Any]) -> str:
    """Each such rule is a schema's root, so its references hold."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def of_schema(schema: Mapping[str, Any]) -> str:
    return f"start: {_rule(schema)}"


def _arguments(parameters: Mapping[str, Any]) -> str:
    """They are always an object."""
    kinds = parameters.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise ApiError("the parameters of a function must have the type object", "tools")
    return _rule({**parameters, "type": "object"})


def of_arguments(parameters: Mapping[str, Any]) -> str:
    return f"start: {_arguments(parameters)}"


def of_calls(parameters: Mapping[str, Mapping[str, Any]]) -> str:
    """An object with the name of one of the functions, and its arguments."""
    choices, rules = [], []
    for number, (name, schema) in enumerate(parameters.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        choices.append(f'{json.dumps(opening)} arguments{number} "}}"')
        rules.append(f"arguments{number}: {_arguments(schema)}")
    return "\n".join([f"start: {' | '.join(choices)}", *rules])


class Constraint:
    """One answer's way through a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def __call__(self, previous: int, allowed: memoryview) -> bool:
        if previous != NO_TOKEN:
            self._matcher.consume_token(previous)
        allowed[:] = self._matcher.compute_bitmask()[: len(allowed)]
        return not self._matcher.is_error()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    @property
    def failure(self) -> str:
        return self._matcher.get_error().partition("\n")[0]


class Grammars:
    """For one model. Its tokenizer is studied when the first grammar comes."""

    def __init__(self, definition: bytes, vocabulary: int, stop_tokens: Sequence[int]) -> None:
        self._definition, self._vocabulary, self._stops = definition, vocabulary, list(stop_tokens)
        self._lock = threading.Lock()

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._definition.decode(), self._vocabulary, self._stops or None)

    def constraint(self, grammar: str, param: str) -> Constraint:
        if not self._stops:
            raise ApiError(f"{param} needs a model that has a token to end its answers", param)
        try:
            with self._lock:
                tokenizer = self.tokenizer
        except ValueError as error:
            raise ApiError(f"{param} cannot be held with this tokenizer: {error}", param) from None
        grammar = LLMatcher.grammar_from_lark(_OPTIONS + grammar)
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        made = Constraint(matcher)
        if made.failure:
            raise ApiError(f"{param} has a schema that cannot be held: {made.failure}", param)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ApiError(f"{param} has a schema that no answer can begin: {made.failure}", param)
        return made
