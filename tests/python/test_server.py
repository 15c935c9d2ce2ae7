"""OpenAI's own client against real servers: one of SmolLM2-135M-Instruct, and some of a toy."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import tensorweld
import torch
from serving import serving
from tensorweld._cli.serve import serve
from tensorweld._server.replies import TemplateReader, response_template

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "sesame"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

# The model was not taught to call tools, so this shows it how.
TEMPLATE = """\
{%- if tools %}{% for city in ['Oslo', 'Lima', 'Rome'] %}<|im_start|>user
Weather in {{ city }}?<|im_end|>
<|im_start|>assistant
<tool_call>{"name": "{{ tools[0].function.name }}", "arguments": {"city": "{{ city }}"}}\
</tool_call><|im_end|>
{% endfor %}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>\
{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ opening | default('') }}"""

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}},
    "$defs": {"name": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("chat") / "template.jinja"
    template.write_text(TEMPLATE)
    flags = ["--quantize", "int8", "--api-key", KEY, "--speculate", "lookup", "--threads", 1]
    with serving(
        NAME, *flags, "--chat-template", template, "--max-model-len", 600, key=KEY
    ) as made:
        yield made


def ask(server, text, **fields):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    fields = dict(temperature=0, max_tokens=12) | fields
    return server.client.chat.completions.create(model=NAME, messages=messages, **fields)


def complete(server, prompt, model=NAME, **fields):
    fields = dict(temperature=0) | fields
    return server.client.completions.create(model=model, prompt=prompt, **fields)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_models_health_and_the_key(server):
    assert [model.id for model in server.client.models.list()] == [NAME]
    assert server.client.models.retrieve(NAME).max_model_len == 600
    assert server.url.startswith("http://127.0.0.1:")
    assert server.http.get(f"{server.url}/health").status_code == 200
    stranger = server.client.with_options(api_key="wrong")
    for call in (stranger.models.list, lambda: stranger.completions.create(model=NAME, prompt="a")):
        with pytest.raises(openai.AuthenticationError):
            call()
    with pytest.raises(openai.NotFoundError) as refusal:
        complete(server, "a", model="other")
    assert refusal.value.code == "model_not_found"


def test_a_chat_whole_and_streamed(server):
    question = "What is the capital of France?"
    shown = [("user", "What is the capital of Italy?"), ("assistant", "Rome."), ("user", question)]
    question = [{"role": role, "content": text} for role, text in shown]
    whole = ask(server, question, max_tokens=40)
    choice, usage = whole.choices[0], whole.usage
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens

    *chunks, last = ask(
        server, question, max_tokens=40, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert (last.choices, last.usage.completion_tokens) == ([], usage.completion_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1

    salted = ask(server, question, max_tokens=1, extra_body={"cache_salt": "mine"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0
    assert salted.choices[0].finish_reason == "length"
    assert (
        server.metric("cached_tokens_total") > 0 < server.metric("request_duration_seconds_count")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_left_out_even_across_tokens(server, stream):
    prompt = "1, 2, 3, 4,"
    response = complete(server, prompt, stop=["7, 8", "6, x"], stream=stream)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == (" 5, 6, ", "stop")


def test_stop_strings_wait_for_min_tokens(server):
    response = complete(server, "1, 2, 3,", stop=",", extra_body={"min_tokens": 4})
    assert response.choices[0].text == " 4, 5"


def test_seeds_hold_under_load(server):
    def texts(seed):
        response = ask(server, "Name a thing.", temperature=1.2, seed=seed, n=2, max_tokens=8)
        return [(choice.index, choice.message.content) for choice in response.choices]

    alone = [texts(seed) for seed in range(3)]
    assert len({text for each in alone for _, text in each}) > 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(texts, [0, 1, 2] * 2)) == alone * 2


def test_biases_and_penalties(server):
    assert complete(server, "a", logit_bias={"17": 100}, max_tokens=3).choices[0].text == "!!!"
    fields = dict(logit_bias={"17": 100, "19": 100}, max_tokens=24)
    favoured, penalised = (
        complete(server, "a", frequency_penalty=sign * 2, presence_penalty=sign, **fields)
        for sign in (-1, 1)
    )
    assert [len(set(each.choices[0].text)) for each in (favoured, penalised)] == [1, 2]


def test_a_chats_logprobs(server):
    choice = ask(server, "Say 日本語 again: 日本語", logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    data = b"".join(bytes(entry.bytes) for entry in entries)
    assert data.decode(errors="replace") == choice.message.content
    for entry in entries:
        top = [each.logprob for each in entry.top_logprobs]
        assert (len(top), top, top[0]) == (3, sorted(top, reverse=True), entry.logprob)


def test_the_clients_stream_gathers_each_logprob_once(server):
    fields = dict(model=NAME, n=2, logprobs=True, temperature=0, max_tokens=3)
    messages = [{"role": "user", "content": "Say hello"}]
    with server.client.chat.completions.stream(messages=messages, **fields) as stream:
        *_, last = stream
        choices = stream.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [3, 3], last


def test_offsets_count_the_special_tokens_that_a_prompt_spells(server):
    choice = complete(server, "<|im_start|>user\nhi", echo=True, logprobs=0, max_tokens=1).choices[
        0
    ]
    assert choice.logprobs.text_offset == [0, 12, 16, 17, 19]


def test_a_schema_may_spell_a_special_token(server):
    schema = {"properties": {"<filename>": {"const": "<|im_end|> é"}}, "required": ["<filename>"]}
    form = schema_format(schema | {"type": "object", "additionalProperties": False})
    content = ask(server, "Hello", max_tokens=60, **form).choices[0].message.content
    assert json.loads(content) == {"<filename>": "<|im_end|> é"}


def test_json_by_a_schema(server):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        is_large: bool

    messages = [{"role": "user", "content": "The capital of France, as JSON."}]
    parsed = server.client.chat.completions.parse(
        model=NAME, messages=messages, response_format=Capital, n=2, seed=1
    )
    assert all(isinstance(choice.message.parsed, Capital) for choice in parsed.choices)
    anything = ask(server, "Hello", response_format={"type": "json_object"}, max_tokens=2)
    assert anything.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}]
)
def test_tool_calls(server, choice):
    messages = [{"role": "user", "content": "Weather in Paris?"}]
    fields = dict(tools=TOOLS, tool_choice=choice, max_tokens=50)
    answer = ask(server, messages, **fields).choices[0]
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    chunks = ask(server, messages, stream=True, **fields)
    parts = [each.function for c in chunks for each in c.choices[0].delta.tool_calls or ()]
    assert "".join(each.arguments for each in parts) == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    later = ask(server, [*messages, answer.message, result], tools=TOOLS, max_tokens=1)
    assert later.usage.prompt_tokens_details.cached_tokens > 100


def forced_call(parameters):
    function = {"name": "f", "parameters": parameters}
    choice = {"type": "function", "function": {"name": "f"}}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": choice}


NAMED_AS_A_KEYWORD = {"properties": {"enum": {"type": "integer", "maximum": 2**63 - 1}}}


@pytest.mark.parametrize("schema", [{}, {"type": ["string", "object"]}, NAMED_AS_A_KEYWORD])
def test_arguments_are_an_object_whatever_the_schema_leaves_open(server, schema):
    answer = ask(server, "Hi", max_tokens=1, logit_bias={"18": 100}, **forced_call(schema))
    assert answer.choices[0].message.tool_calls[0].function.arguments.startswith("{")


def test_content_and_reasoning_are_trimmed_as_transformers_does():
    reader = TemplateReader(response_template(None, "qwen3", ""), "", TOOLS, 9)
    text = "<think>\nhm\n</think>\n\nHello.\n\nBye. "
    deltas = [delta for character in text for delta in reader.feed(character)] + reader.finish()
    fields = ["".join(d.get(key, "") for d in deltas) for key in ("reasoning_content", "content")]
    assert fields == ["hm", "Hello.\n\nBye."]


def test_what_does_not_parse_as_a_call_is_content():
    reader = TemplateReader(response_template(None, "qwen3", ""), "", TOOLS, 9)
    text = "<think>hm</think>Look: <tool_call>{broken</tool_call> end"
    deltas = [delta for character in text for delta in reader.feed(character)] + reader.finish()
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "hm"
    assert "".join(delta.get("content", "") for delta in deltas) == text.partition("</think>")[2]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"audio": {"voice": "x"}}, "audio", "not supported"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
        ({"max_tokens": 600}, "max_tokens", "context has 600 tokens"),
        ({"max_tokens": 0}, "max_tokens", "above 0"),
        ({"messages": [{"role": "user", "content": "a " * 700}]}, "messages", "context has 600"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.type",
            "text",
        ),
        ({"messages": [{"role": "user"}]}, "messages", "needs content"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "not in the vocabulary"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"stop": [""]}, "stop.0", "at least 1 character"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"chat_template_kwargs": {"colour": 1}}, "chat_template_kwargs", "does not read colour"),
        (schema_format(nested(40)), "response_format", "nested more than 32"),
        (schema_format({"type": "colour"}), "response_format", "cannot be held"),
        (schema_format({"$ref": "#"}), "response_format", "no answer can begin"),
        (schema_format({"enum": [2**53 + 1]}), "response_format", "9007199254740993"),
        (schema_format({}) | {"stop": "a"}, "stop", "with a schema"),
        (schema_format({"type": "colour"}) | forced_call({}), "response_format", "cannot be held"),
        (forced_call({"type": "string"}), "tools", "the type object"),
        ({"stop": ["a"] * 17}, "stop", "at most 16 items"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
    ],
)
def test_refusals_name_their_field(server, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        ask(server, "Hello", extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[" * 10000, 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": [49152]}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1.0, "suffix": null}\r\n', 200),
        (b" " * (5 << 20), 413),
    ],
    ids=range(8),
)
def test_bodies_as_they_come(server, body, status):
    headers = {"Authorization": f"Bearer {KEY}"}
    for content in (body, iter([body])):  # with its length, and without
        response = server.http.post(
            f"{server.url}/v1/completions", content=content, headers=headers
        )
        assert (response.status_code, "error" in response.json()) == (status, status != 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequence(server, stream):
    body = json.dumps(dict(prompt="a", max_tokens=590, ignore_eos=True, stream=stream, seed=1))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    before = server.metric("generated_tokens_total")
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: server.metric("sequences_running") == 1)
    wait_for(lambda: server.metric("kv_cache_used_bytes") == 0)
    assert server.metric("generated_tokens_total") - before < 590


# On the toy


def test_echo_scores_a_prompt_as_pytorch_does(small_decoder, decoder_file):
    ids = torch.randint(3, 500, (1, 100))
    with serving(decoder_file, "--served-model-name", NAME) as toy:
        scored, longer = (
            complete(toy, ids.tolist() * 2, echo=True, logprobs=1, max_tokens=most)
            for most in (0, 2)
        )
        ended = complete(toy, [5, 6], echo=True, logprobs=0, logit_bias={"2": 100}).choices[0]
        assert (ended.text, ended.logprobs.tokens[1:]) == ("w5 w6", [" w6", " w2"])
        with pytest.raises(openai.BadRequestError, match="shows it no tools"):
            ask(toy, "w5", tools=TOOLS)
    wanted = small_decoder(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    for choice in scored.choices:
        found = choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        torch.testing.assert_close(
            torch.tensor(found.token_logprobs[1:]), wanted, atol=1e-4, rtol=0
        )
    assert (scored.usage.prompt_tokens, scored.usage.completion_tokens) == (200, 0)
    text, found = longer.choices[1].text, longer.choices[1].logprobs
    assert found.token_logprobs[:100] == scored.choices[0].logprobs.token_logprobs
    pairs = zip(found.tokens[1:], found.text_offset[1:], strict=True)
    assert [text[at : at + len(token)] for token, at in pairs] == found.tokens[1:]


def test_a_full_queue_refuses_and_sigterm_lets_answers_finish(decoder_file):
    with serving(
        decoder_file, "--served-model-name", NAME, "--max-queue", 64, "--max-batch", 1
    ) as toy:
        stream = complete(
            toy, "w5", n=64, max_tokens=300, stream=True, extra_body={"ignore_eos": True}
        )
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            complete(toy, "w5")
        toy.process.send_signal(signal.SIGTERM)
        reasons = [line for line in stream.response.iter_lines() if '"length"' in line]
        assert (len(reasons), toy.process.wait(60)) == (64, 0)


def test_a_second_interrupt_ends_the_answers_with_an_error(decoder_file):
    with serving(decoder_file, "--served-model-name", NAME, "--max-batch", 1) as toy:
        fields = dict(n=128, max_tokens=400, extra_body={"ignore_eos": True})
        stream = complete(toy, "w5", stream=True, **fields)
        toy.process.send_signal(signal.SIGTERM)
        port = int(toy.url.rpartition(":")[2])
        wait_for(lambda: not is_listening(port))
        toy.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stop at once"):
            list(stream)
        assert toy.process.wait(60) == 0


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_ranks_under_torchrun_serve_together(decoder_file):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    prompt = list(range(3, 90))
    wanted = tensorweld.load(decoder_file, tp=2).generate(
        prompt, max_new_tokens=20, eos_token_id=None
    )
    flags = ["--served-model-name", NAME, "--tp", 2, "--speculate", "lookup"]
    with serving(decoder_file, *flags, launcher=launcher) as ranks:
        for cached in (0, 86):
            response = complete(ranks, prompt, n=2, max_tokens=20, extra_body={"ignore_eos": True})
            assert response.usage.prompt_tokens_details.cached_tokens == cached
            for choice in response.choices:
                assert choice.text.split() == [f"w{token}" for token in wanted[87:]]


def test_mistakes_show_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        serve(["absent.pt2", "--port", str(taken.getsockname()[1])])
    (tmp_path / "t").write_text("Hello")
    with pytest.raises(ValueError, match="is no chat template"):
        serve(["absent.pt2", "--chat-template", str(tmp_path / "t")])


def test_a_chat_in_a_terminal_edits_lines_and_remembers(decoder_file):
    model, messages, wanted = tensorweld.load(decoder_file), [], []
    for text in ("w5 w6", "w7"):
        messages.append({"role": "user", "content": text})
        wanted.append(model.generate(messages, max_new_tokens=4))
        messages.append({"role": "assistant", "content": wanted[-1]})

    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "tensorweld", "chat", decoder_file, "--max-new-tokens", "4"]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL) as process:
        os.close(theirs)

        def reply():
            said = b""
            while not said.endswith(b"> "):
                said += os.read(ours, 1000)
            return said.decode()

        try:
            reply()
            # Ctrl-A goes to the start of the line, and Ctrl-P back through the history.
            lines = ["w6\x01w5 ", "w7", "/reset", "\x10\x10\x10"]
            for line, answer in zip(lines, [*wanted, "", wanted[0]], strict=True):
                os.write(ours, f"{line}\n".encode())
                assert answer in reply()
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
