"""Text to tokens and back, from the files that an export keeps, without Transformers."""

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

# What loses its spaces under `clean_up_tokenization_spaces`, in order. None spans a settled end.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_SETTLED = re.compile(r".*[^ ]{3}", re.DOTALL)


def _clean_up(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def _clean_up_stream(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if settled := _SETTLED.match(held):
            yield _clean_up(settled[0])
            held = held[settled.end() :]
    if held:
        yield _clean_up(held)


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
        self.chat_template = (read(TEMPLATE) or b"").decode() or None

    @property
    def has_template(self) -> bool:
        return bool(self.chat_template or self._named_templates)

    def _template(self, arguments: Mapping[str, Any]) -> str:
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

        return {*CHAT_KEYWORDS, *variables_of(self._template(arguments))}

    def encode(self, prompt: str | Messages, **arguments: Any) -> list[int]:
        """Messages go through the chat template, which ends by starting the assistant's turn. The
        arguments are those of Transformers' `apply_chat_template`, such as `tools`."""
        text = prompt
        if not isinstance(text, str):
            from .chat import render_chat

            text = render_chat(self._template(arguments), text, self._special_tokens | arguments)
        elif arguments:
            raise TypeError(f"{min(arguments)} is for a list of chat messages, not for plain text")
        text.encode()  # the error for a lone surrogate is clearer here
        return list(self._backend.encode(text, add_special_tokens=text is prompt).ids)

    def _spell(self, tokens: Iterable[int], *, special: bool = False) -> str:
        return str(self._backend.decode(list(map(int, tokens)), skip_special_tokens=not special))

    def decode(self, tokens: Iterable[int]) -> str:
        text = self._spell(tokens)
        return _clean_up(text) if self._cleans_up else text

    def _spell_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        from tokenizers.decoders import DecodeStream

        stream, pending = DecodeStream(skip_special_tokens=True), []
        for token in map(int, tokens):
            pending.append(token)
            try:
                piece = stream.step(self._backend, token)
            except Exception:  # a stray byte has changed the spelling of the bytes before it
                stream = DecodeStream(skip_special_tokens=True)
                piece = stream.step(self._backend, pending)
            if piece:
                pending = []
                yield piece
        if rest := self._spell(pending):  # a character that was never finished
            yield rest

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as soon as it is whole characters. A token's spelling may depend on those before."""
        pieces = self._spell_stream(tokens)
        return _clean_up_stream(pieces) if self._cleans_up else pieces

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
