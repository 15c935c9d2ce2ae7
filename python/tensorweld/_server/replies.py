"""From the text that a model writes to the parts of its message: content, reasoning and calls.

Each reader takes the text piece by piece, and returns deltas as a chat's stream has them.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

Delta = dict[str, Any]


def _call_delta(index: int, name: str, arguments: str) -> Delta:
    function = {"name": name, "arguments": arguments}
    call = {"index": index, "id": f"call_{uuid.uuid4().hex}", "type": "function"}
    return {"tool_calls": [call | {"function": function}]}


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class Reader:
    """All is content."""

    sees_special_tokens = False
    calls = 0

    def feed(self, text: str) -> list[Delta]:
        return [{"content": text}] if text else []

    def finish(self) -> list[Delta]:
        return []


class ArgumentsReader(Reader):
    """All is the arguments of one function."""

    def __init__(self, name: str) -> None:
        self._name = name

    def feed(self, text: str) -> list[Delta]:
        if self.calls:
            return [{"tool_calls": [{"index": 0, "function": {"arguments": text}}]}] if text else []
        self.calls = 1
        return [_call_delta(0, self._name, text)]


class CallReader(Reader):
    """All is one call, as `grammar.of_calls` has it."""

    def __init__(self) -> None:
        self._text = ""

    def feed(self, text: str) -> list[Delta]:
        self._text += text
        return []

    def finish(self) -> list[Delta]:
        try:
            call = json.loads(self._text)
        except (ValueError, RecursionError):  # it was cut short
            return super().feed(self._text)
        self.calls = 1
        return [_call_delta(0, call["name"], _as_text(call["arguments"]))]


def response_template(own: Any, model_type: str, chat_template: str) -> Any:
    """How Transformers would parse the model's answers, or None. Many families besides Qwen's have
    its form of calls."""
    from transformers.cli.serving.utils import get_response_template

    def template_for(name: str) -> Any:
        # Transformers 5.17 takes a model here, and later versions its config.
        model: Any = SimpleNamespace(model_type=name, config=SimpleNamespace(model_type=name))
        return get_response_template(SimpleNamespace(response_template=own), model)

    if found := template_for(model_type):
        return found
    is_like_qwen = "<tool_call>" in chat_template and "<function=" not in chat_template
    return template_for("qwen2") if is_like_qwen else None


class TemplateReader(Reader):
    """The model's own markup, through Transformers' parser. What does not parse is content."""

    sees_special_tokens = True

    def __init__(
        self, template: Any, prompt: str, tools: Sequence[Mapping[str, Any]], most_calls: int
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        given: list[Any] = list(tools)
        self._parser: Any = ResponseParser(template, prefix=prompt, tools=given)
        self._most_calls = most_calls
        self._unread = ""  # since the last delta
        self._spaces: dict[str, str] = {}  # of each field that has begun, those at its end so far

    def _trimmed(self, field: str, text: str) -> str:
        """As in Transformers' parse of a whole answer, a field has no white space at its ends."""
        text = self._spaces[field] + text if field in self._spaces else text.lstrip()
        if kept := text.rstrip():
            self._spaces[field] = text[len(kept) :]
        elif text:
            self._spaces[field] = text
        return kept

    def _deltas(self, events: list[dict[str, Any]]) -> list[Delta]:
        deltas = []
        for event in events:
            field, kind = event["field"], event["type"]
            if kind == "region_chunk" and field != "tool_calls":
                # Templates have several names for the reasoning.
                field = field if field == "content" else "reasoning_content"
                if text := self._trimmed(field, event["text"]):
                    deltas.append({field: text})
            elif kind == "region_close" and field == "tool_calls":
                value = event["value"]
                for call in value if isinstance(value, list) else [value]:
                    name, arguments = (
                        call["function"]["name"],
                        call["function"].get("arguments", {}),
                    )
                    if self.calls < self._most_calls:
                        deltas.append(_call_delta(self.calls, str(name), _as_text(arguments)))
                        self.calls += 1
        return deltas

    def _read(self, text: str, *, is_last: bool) -> list[Delta]:
        self._unread += text
        if self._parser:
            try:
                deltas = self._deltas(
                    self._parser.finalize()[1] if is_last else self._parser.feed(text)
                )
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self._parser = None
            else:
                self._unread = self._spaces.get("content", "") if deltas else self._unread
                return deltas
        unread, self._unread = self._unread, ""
        return super().feed(unread)

    def feed(self, text: str) -> list[Delta]:
        return self._read(text, is_last=False)

    def finish(self) -> list[Delta]:
        return self._read("", is_last=True)
