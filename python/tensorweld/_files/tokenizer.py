"""Text to tokens and back, from the files that an export keeps, without Transformers."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._versions import require

TOKENIZER, TEMPLATE, SPECIAL_TOKENS = "tokenizer.json", "chat_template.jinja", "special_tokens.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

CHAT_KEYWORDS = frozenset(
    ["tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message"]
)

Messages = Sequence[Mapping[str, Any]]

_PARTIAL = "\ufffd"  # stands for the bytes of a character that is not whole
_LONGEST_CHARACTER = 4
_LONGEST_CONTEXT = 64  # the tokens of a prompt that the spelling of its answer looks back at

# What loses its spaces under `clean_up_tokenization_spaces`, in order. None spans a settled end.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_SETTLED = re.compile(r".*[^ ]{3}", re.DOTALL)


def _clean_up(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


class TextStream:
    """Text as soon as it is whole characters. A token's spelling may depend on those before."""

    def __init__(
        self, backend: Any, after: Sequence[int], *, special: bool, cleans_up: bool
    ) -> None:
        from tokenizers.decoders import DecodeStream

        self._backend, self._special, self._cleans_up = backend, special, cleans_up
        self._new_stream = functools.partial(DecodeStream, skip_special_tokens=not special)
        self._stream = self._new_stream()
        self._pending: list[int] = []
        self._held = ""
        for token in self._context_in(after):
            self._spell(token)

    def _context_in(self, tokens: Sequence[int]) -> Sequence[int]:
        """The shortest end that is whole characters. A decoder may lose a run of bytes that it
        enters within one, and holds back what looks unfinished, so a letter stands in for such."""
        text = ""
        for count in range(1, min(len(tokens), _LONGEST_CONTEXT) + 1):
            text = self._backend.decode(tokens[-count:], skip_special_tokens=not self._special)
            if text and not text.startswith(_PARTIAL) and not text.endswith(_PARTIAL):
                return tokens[-count:]
        return list(self._backend.encode("a", add_special_tokens=False).ids) if text else []

    def _spell(self, token: int) -> str:
        self._pending.append(token)
        try:
            piece = self._stream.step(self._backend, token)
        except Exception:  # a stray byte has changed the spelling of the bytes before it
            self._stream = self._new_stream()
            piece = self._stream.step(self._backend, self._pending)
        if piece:
            self._pending = []
        return piece or ""

    def push(self, token: int) -> str:
        piece = self._spell(token)
        if not self._cleans_up:
            return piece
        self._held += piece
        settled = _SETTLED.match(self._held)
        self._held = self._held[settled.end() :] if settled else self._held
        return _clean_up(settled[0]) if settled else ""

    def finish(self) -> str:
        """With any character that was never finished."""
        rest = self._held + self._backend.decode(
            self._pending, skip_special_tokens=not self._special
        )
        self._held, self._pending = "", []
        return _clean_up(rest) if self._cleans_up else str(rest)


class Tokenizer:
    """The model's own tokenizer and chat templates."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        require("tokenizers", "reading a tokenizer")
        import tokenizers

        definition = read(TOKENIZER)
        if definition is None:
            raise ValueError("the model was exported without a tokenizer, so give it token ids")
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # it raises nothing narrower
            raise ValueError(f"the model's {TOKENIZER} is malformed: {error}") from None
        config = json.loads(read(TOKENIZER_CONFIG) or "{}")
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = config.get("split_special_tokens", False)
        self._cleans_up = config.get("clean_up_tokenization_spaces", False)
        self._special_tokens = json.loads(read(SPECIAL_TOKENS) or "{}")
        self._named_templates: dict[str, str] = config.get("chat_templates", {})
        self.response_template: Any = config.get("response_template")
        self.chat_template = (read(TEMPLATE) or b"").decode() or None

    @property
    def has_template(self) -> bool:
        return bool(self.chat_template or self._named_templates)

    def template(self, arguments: Mapping[str, Any]) -> str:
        named, wanted = self._named_templates, arguments.get("chat_template")
        if wanted is not None:
            return named.get(wanted, str(wanted))
        if arguments.get("tools") is not None and "tool_use" in named:
            return named["tool_use"]
        if self.chat_template:
            return self.chat_template
        if named:
            raise ValueError(f"no chat template is the default: chat_template is one of {[*named]}")
        raise ValueError("the model has no chat template, so give it plain text")

    def template_keywords(self, arguments: Mapping[str, Any]) -> set[str]:
        """All that `encode` has a use for, with the template that these arguments choose."""
        from .chat import variables_of

        return {*CHAT_KEYWORDS, *variables_of(self.template(arguments))}

    def render(self, messages: Messages, /, **arguments: Any) -> str:
        from .chat import render_chat

        return render_chat(self.template(arguments), messages, self._special_tokens | arguments)

    def encode(self, prompt: str | Messages, **arguments: Any) -> list[int]:
        """Messages go through the chat template, which ends by starting the assistant's turn. The
        arguments are those of Transformers' `apply_chat_template`, such as `tools`."""
        text = prompt
        if not isinstance(text, str):
            text = self.render(text, **arguments)
        elif arguments:
            raise TypeError(f"{min(arguments)} is for a list of chat messages, not for plain text")
        text.encode()  # the error for a lone surrogate is clearer here
        return list(self._backend.encode(text, add_special_tokens=text is prompt).ids)

    def encode_aside(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Other threads go on meanwhile, which the library allows only for a batch."""
        return list(
            self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        )

    def encode_within(self, text: str, most: int) -> list[int]:
        """With the special tokens round it, and cut between those to `most` tokens, if not 0."""
        text.encode()
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        if most:
            encoding.truncate(max(most - self._backend.num_special_tokens_to_add(False), 0))
        return list(self._backend.post_process(encoding).ids)

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether the tokens that both have mean the same."""
        ours, theirs = (
            {n: t for t, n in x._backend.get_vocab(False).items()} for x in (self, other)
        )
        return all(ours[number] == theirs[number] for number in ours.keys() & theirs.keys())

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._backend.get_vocab()))

    def spell_within(self, token: int) -> str:
        """As it reads after another: a text's first token may lose its space."""
        alone, twice = (self._spell([token] * count, special=True) for count in (1, 2))
        return alone if _PARTIAL in alone else twice[len(alone) :]

    def _spell(self, tokens: Iterable[int], *, special: bool = False) -> str:
        return str(self._backend.decode(list(map(int, tokens)), skip_special_tokens=not special))

    def decode(self, tokens: Iterable[int]) -> str:
        text = self._spell(tokens)
        return _clean_up(text) if self._cleans_up else text

    def text_stream(self, *, special: bool = False, after: Sequence[int] = ()) -> TextStream:
        return TextStream(self._backend, after, special=special, cleans_up=self._cleans_up)

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as soon as it is whole characters."""
        stream = self.text_stream()
        yield from filter(None, map(stream.push, map(int, tokens)))
        if rest := stream.finish():
            yield rest

    def completes(self, tokens: Sequence[int], strings: Sequence[str]) -> bool:
        """Whether one of the strings ends within the last token."""
        start = max(len(tokens) - max(len(each.encode()) for each in strings) - 1, 0)
        # A decoder may lose a whole run of bytes that it enters within a character.
        for first in range(start, max(start - _LONGEST_CHARACTER, -1), -1):
            text = self._spell(tokens[first:], special=True)
            if not text.startswith(_PARTIAL):
                break
        before = self._spell(tokens[first:-1], special=True)
        old = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, before, text)))
        return any(each in text[max(old - len(each) + 1, 0) :] for each in strings)
