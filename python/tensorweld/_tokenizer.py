"""Text to tokens and back, from the files that an export keeps, without Transformers."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

TOKENIZER, TEMPLATE, SPECIAL_TOKENS = "tokenizer.json", "chat_template.jinja", "special_tokens.json"

Messages = Sequence[Mapping[str, Any]]


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **settings: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **settings)


def render_chat(template: str, messages: Messages, special_tokens: Mapping[str, Any]) -> str:
    """The template comes from a file, so it runs in a sandbox."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    # Transformers' `generation` block only marks text for training.
    template = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", template)
    template = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template)
    given = dict(special_tokens, tools=None, documents=None, add_generation_prompt=True)
    try:
        return jinja.from_string(template).render(given, messages=messages)
    except TemplateError as error:
        raise ValueError(f"the chat template failed: {error}") from None


class Tokenizer:
    """The model's own tokenizer and chat template."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        import tokenizers

        definition = read(TOKENIZER)
        if definition is None:
            raise ValueError("the model was exported without a tokenizer, so give it token ids")
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # it raises nothing narrower
            raise ValueError(f"the model's {TOKENIZER} is malformed: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._special_tokens = json.loads(read(SPECIAL_TOKENS) or "{}")
        self.chat_template = (read(TEMPLATE) or b"").decode() or None

    def encode(self, prompt: str | Messages) -> list[int]:
        """Messages go through the chat template, which ends by starting the assistant's turn."""
        text = prompt
        if not isinstance(text, str):
            if not self.chat_template:
                raise ValueError("the model has no chat template, so give it plain text")
            text = render_chat(self.chat_template, text, self._special_tokens)
        text.encode()  # the error for a lone surrogate is clearer here
        return list(self._backend.encode(text, add_special_tokens=text is prompt).ids)

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._backend.decode(list(map(int, tokens)), skip_special_tokens=True))

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as soon as it is whole characters. A token's spelling may depend on those before."""
        window: list[int] = []
        shown = ""
        for token in tokens:
            window.append(token)
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                last = self.decode([token])
                window, shown = (
                    ([token], last) if last.strip() and text.endswith(last) else (window, text)
                )
        if rest := self.decode(window)[len(shown) :]:
            yield rest
