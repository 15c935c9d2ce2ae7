"""From a request's body to its choices: prompts, samplers, constraints, and the limits on them."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._files.exported import ExportedModel
from .._files.generation_config import Generation
from .._files.generator import Work, salt_of
from .._files.hub import CONFIG
from .._files.tokenizer import CHAT_KEYWORDS, TOKENIZER
from . import grammar, replies
from .choice import Choice, Stops
from .errors import ApiError
from .protocol import MOST_CHOICES, ChatRequest, Common, CompletionRequest, Message, NamedTool

_COMPLETION_TOKENS = 16  # the specification's default
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
# A request decides these, whatever the model's generation config says.
_FIXED = dict(num_beams=1, num_return_sequences=1, max_length=None, stop_strings=None)


@dataclass
class Plan:
    """What the choices of one request have in common."""

    prompts: list[list[int]]
    max_tokens: int | None
    top_logprobs: int | None
    constraint: grammar.Constraint | None = None
    reader: Callable[[], replies.Reader] = replies.Reader
    continues: bool = False
    echoes: list[str] | None = None


def _arguments(text: str) -> Any:
    """Templates write a call's arguments as JSON themselves."""
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError):
        raise ApiError("the arguments of a tool call are not JSON", "messages") from None


def _for_template(message: Message, template: str) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(f"a message with the role {message.role} needs content", "messages")
    if (message.tool_calls or message.role == "tool") and "tool" not in template:
        raise ApiError("this model's chat template has no place for tool calls", "messages")
    fields = message.model_dump(
        include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    is_system = message.role == "developer" and "developer" not in template
    fields["role"] = "system" if is_system else message.role
    parts = [each.text for each in content] if isinstance(content, list) else [content or ""]
    fields["content"] = "\n".join(parts)
    if message.tool_calls:
        fields["tool_calls"] = [
            {
                "id": call.id,
                "type": call.type,
                "function": {
                    "name": call.function.name,
                    "arguments": _arguments(call.function.arguments),
                },
            }
            for call in message.tool_calls
        ]
    return fields


class Intake:
    """Its methods may take long, and run on any thread."""

    def __init__(self, model: ExportedModel, context: int, chat_template: str | None) -> None:
        self._model, self.tokenizer, self._context = model, model.tokenizer, context
        self._template = {"chat_template": chat_template} if chat_template else {}
        self._vocabulary = model.stats().vocabulary
        self._stop_tokens = Generation(model.generation_config, _FIXED, 1).stop_tokens
        definition = model._read(TOKENIZER) or b""
        self._grammars = grammar.Grammars(definition, self._vocabulary, self._stop_tokens)

    # Prompts

    def _too_long(self, what: str, param: str) -> ApiError:
        message = f"this model's context has {self._context} tokens, and {what}"
        return ApiError(message, param, code="context_length_exceeded")

    def _tokens(self, prompt: str | list[int], param: str, *, is_chat: bool = False) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > self._context * self.tokenizer.longest_token:
                raise self._too_long(f"the prompt has {len(prompt)} characters", param)
            prompt = self.tokenizer.encode_aside(prompt, add_special_tokens=not is_chat)
        if not prompt:
            raise ApiError("the prompt is empty", param)
        if len(prompt) > self._context:
            raise self._too_long(f"the prompt has {len(prompt)}", param)
        if max(prompt) >= self._vocabulary:
            raise ApiError(f"the token {max(prompt)} is not in the vocabulary", param)
        return prompt

    def _render(self, body: ChatRequest, tools: list[dict[str, Any]]) -> tuple[str, str]:
        """The prompt, and the template that made it."""
        if not (self._template or self.tokenizer.has_template):
            advice = "use /v1/completions, or start the server with --chat-template"
            raise ApiError(f"this model has no chat template: {advice}", "messages")
        given = self._template | ({"tools": tools} if tools else {})
        try:
            template = self.tokenizer.template(given)
            known = self.tokenizer.template_keywords(given) - CHAT_KEYWORDS - {"messages"}
            for key in sorted(body.chat_template_kwargs.keys() - known):
                raise ApiError(f"the chat template does not read {key}", "chat_template_kwargs")
            if "tools" not in template:
                given.pop("tools", None)
            messages = [_for_template(each, template) for each in body.messages]
            return self.tokenizer.render(messages, **body.chat_template_kwargs | given), template
        except ValueError as error:
            raise ApiError(str(error), "messages") from None

    # The form of the answer

    def _hold_to_format(self, body: Common, plan: Plan) -> None:
        form, param = body.response_format, "response_format"
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise ApiError("json_schema goes with the type json_schema", param)
        if form.type != "text":
            schema = form.json_schema.definition if form.json_schema else {"type": "object"}
            grammar.check_schema(schema, param)
            of_content = self._grammars.constraint(grammar.of_schema(schema), param)
            plan.constraint = plan.constraint or of_content  # a forced call has no content

    def _force_call(self, body: ChatRequest, plan: Plan) -> None:
        parameters = {tool.function.name: tool.function.parameters for tool in body.tools}
        wanted = body.tool_choice
        if not parameters:
            raise ApiError("tool_choice needs tools", "tool_choice")
        if not isinstance(wanted, NamedTool):
            text, plan.reader = grammar.of_calls(parameters), replies.CallReader
        elif (name := wanted.function.name) in parameters:
            text = grammar.of_arguments(parameters[name])
            plan.reader = functools.partial(replies.ArgumentsReader, name)
        else:
            raise ApiError(f"tool_choice names {name}, which is not among the tools", "tool_choice")
        plan.constraint = self._grammars.constraint(text, "tools")

    def _allow_calls(
        self, body: ChatRequest, plan: Plan, tools: list[dict[str, Any]], prompt: str, template: str
    ) -> None:
        advice = "set tool_choice to required, or to a function"
        if body.response_format.type != "text" or any(t.function.strict for t in body.tools):
            raise ApiError(f"no schema can hold while calls are optional: {advice}", "tool_choice")
        if "tools" not in template:
            raise ApiError(f"this model's chat template shows it no tools: {advice}", "tools")
        model_type = json.loads(self._model._read(CONFIG) or "{}").get("model_type", "")
        found = replies.response_template(self.tokenizer.response_template, model_type, template)
        if not found:
            raise ApiError(f"Transformers has no parser for this model's calls: {advice}", "tools")
        most = MOST_CHOICES if body.parallel_tool_calls else 1
        plan.reader = functools.partial(replies.TemplateReader, found, prompt, tools, most)

    # Choices

    def _settings(self, body: Common, new_tokens: int) -> dict[str, Any]:
        """The specification's defaults, unless the model has its own for sampling."""
        config = self._model.generation_config
        settings: dict[str, Any] = dict.fromkeys(_SAMPLING) | {"temperature": 1.0}
        if config.get("do_sample"):
            settings |= {key: config[key] for key in _SAMPLING if config.get(key) is not None}
        settings |= body.model_dump(include={*_SAMPLING, "repetition_penalty"}, exclude_none=True)
        settings |= body.model_dump(include={"presence_penalty", "frequency_penalty"})
        settings["top_k"] = max(settings["top_k"] or 0, 0)
        if body.min_tokens:
            settings["min_new_tokens"] = body.min_tokens
        if body.seed is not None:
            settings["seed"] = body.seed
        if body.logit_bias:
            if (token := max(map(int, body.logit_bias))) >= self._vocabulary:
                raise ApiError(f"the token {token} is not in the vocabulary", "logit_bias")
            settings["sequence_bias"] = [([int(t)], bias) for t, bias in body.logit_bias.items()]
        is_random = settings["temperature"] > 0
        return settings | _FIXED | {"do_sample": is_random, "max_new_tokens": max(new_tokens, 1)}

    def _new_tokens(self, plan: Plan, prompt: int) -> int:
        room = self._context - prompt
        wanted = max(room, 1) if plan.max_tokens is None else plan.max_tokens
        if wanted > room:
            raise self._too_long(
                f"the prompt has {prompt} and the answer up to {wanted}", "max_tokens"
            )
        if wanted == 0 and plan.echoes is None:
            raise ApiError("max_tokens must be above 0, except with echo", "max_tokens")
        return wanted

    def _choices(self, body: Common, plan: Plan) -> list[Choice]:
        if body.stream_options and not body.stream:
            raise ApiError("stream_options goes with stream", "stream_options")
        for key in ("ignore_eos", "min_tokens", "stop"):
            if plan.constraint and getattr(body, key):
                raise ApiError(f"{key} cannot be had with a schema, which ends the answer", key)
        salt = salt_of(body.cache_salt)
        stops = Stops(
            [body.stop] if isinstance(body.stop, str) else body.stop, body.min_tokens or 0
        )
        choices: list[Choice] = []
        for number, prompt in enumerate(plan.prompts):
            new_tokens = self._new_tokens(plan, len(prompt))
            settings = self._settings(body, new_tokens)
            generation = Generation(self._model.generation_config, settings, len(prompt))
            echo = plan.echoes[number] if plan.echoes else None
            for copy in range(body.n):
                work = Work(
                    prompt,
                    new_tokens,
                    () if body.ignore_eos else self._stop_tokens,
                    generation.sampler(self._vocabulary, copy),
                    salt=salt,
                    top_logprobs=plan.top_logprobs,
                    scores_prompt=echo is not None
                    and (plan.top_logprobs is not None or not new_tokens),
                    constraint=plan.constraint.copy() if plan.constraint else None,
                )
                parts = work, self.tokenizer, stops, plan.reader()
                choices.append(Choice(len(choices), *parts, continues=plan.continues, echo=echo))
        return choices

    def completion(self, body: CompletionRequest) -> list[Choice]:
        given: Any = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        if len(prompts) * body.n > MOST_CHOICES:
            raise ApiError(f"the prompts times n may be {MOST_CHOICES} at most", "prompt")
        if body.best_of not in (None, body.n):
            raise ApiError("best_of is supported only where it equals n", "best_of")
        tokens = [self._tokens(each, "prompt") for each in prompts]
        most = body.max_tokens
        if most is None:
            most = max(min(_COMPLETION_TOKENS, self._context - max(map(len, tokens))), 1)
        plan = Plan(tokens, most, body.logprobs, continues=True)
        if body.echo:
            plan.echoes = [p if isinstance(p, str) else self.tokenizer.decode(p) for p in prompts]
        self._hold_to_format(body, plan)
        return self._choices(body, plan)

    def chat(self, body: ChatRequest) -> list[Choice]:
        if body.top_logprobs is not None and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        lengths = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
        if len({tool.function.name for tool in body.tools}) < len(body.tools):
            raise ApiError("two tools have one name", "tools")
        for tool in body.tools:
            grammar.check_schema(tool.function.parameters, "tools")
        shown = body.tools if body.tool_choice != "none" else []
        tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in shown]
        prompt, template = self._render(body, tools)
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        tokens = self._tokens(prompt, "messages", is_chat=True)
        plan = Plan([tokens], next(iter(lengths), None), top_logprobs)
        if body.tool_choice not in ("none", "auto"):
            self._force_call(body, plan)
        elif tools:
            self._allow_calls(body, plan, tools, prompt, template)
        self._hold_to_format(body, plan)
        return self._choices(body, plan)

    def token_bytes(self, token: int) -> bytes:
        """Of a token that is only part of a character, too."""
        text = self.tokenizer.spell_within(token)
        if "\ufffd" not in text:
            return text.encode()
        try:
            return self._grammars.tokenizer.decode_bytes([token])
        except ValueError:
            return text.encode()
