"""Chat templates, rendered as Transformers renders them. They come from files, so in a sandbox."""

import copy
import datetime
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_END_MARK = "TENSORWELD_ENDS_HERE"


class _GenerationBlock(Extension):
    """It only marks text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses these messages: {message}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


_jinja = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
)
_jinja.filters["tojson"] = _to_json
_jinja.globals.update(raise_exception=_refuse, strftime_now=_now)
_compiled = functools.lru_cache(8)(_jinja.from_string)


def variables_of(template: str) -> set[str]:
    try:
        return meta.find_undeclared_variables(_jinja.parse(template))
    except TemplateError as error:
        raise ValueError(f"the chat template failed: {error}") from None


def _schema(tool: Any) -> Any:
    if isinstance(tool, Mapping):
        return tool
    if not callable(tool):
        raise TypeError(f"a tool is a JSON schema or a function, not {type(tool).__name__}")
    from transformers.utils import get_json_schema  # only a function needs Transformers

    return get_json_schema(tool)


def _with_end_mark(messages: Sequence[Any], field: str) -> list[Any]:
    """The space after the mark shows whether the template trims the message."""
    holder = last = copy.deepcopy(dict(messages[-1]))
    if isinstance(last.get(field), list | tuple):
        holder, field = next((part for part in last[field][::-1] if "text" in part), {}), "text"
    if not isinstance(holder.get(field), str):
        raise ValueError(f"continue_final_message: the last message has no {field} to continue")
    holder[field] += f"{_END_MARK} "
    return [*messages[:-1], last]


def _up_to_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise ValueError("continue_final_message: the chat template drops the last message")
    return before if after.startswith(" ") else before.rstrip()


def render_chat(template: str, messages: Sequence[Any], arguments: Mapping[str, Any]) -> str:
    """`arguments` has the special tokens, and the keywords of `apply_chat_template`."""
    given = {"tools": None, "documents": None, **arguments}
    field = given.pop("continue_final_message", False)
    if given.setdefault("add_generation_prompt", not field) and field:
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    for key in ("tools", "documents"):
        if given[key] and key not in template:
            warnings.warn(f"the chat template does not use {key}", stacklevel=2)
    given["tools"] = given["tools"] and list(map(_schema, given["tools"]))
    if field:
        messages = _with_end_mark(messages, field if isinstance(field, str) else "content")
    try:
        text = _compiled(template).render(given, messages=messages)
    except (TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the chat template failed: {error}") from None
    return _up_to_end_mark(text) if field else text
