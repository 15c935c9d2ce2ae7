"""The tokenizer and the chat templates of an exported file, held against Transformers' own."""

import random

import pytest
import tensorweld
import torch
import transformers
from tensorweld._export.differences import tokenizer_differences
from tensorweld._export.extra_files import text_files
from tensorweld._files.chat import render_chat
from tensorweld._files.tokenizer import Tokenizer
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

CHAT = [{"role": "user", "content": "a <é>"}, {"role": "assistant", "content": "b c "}]


def byte_level():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa", "Ġab"]
    merges = [("Ġ", "a"), ("a", "b"), ("Ġa", "b")]
    backend = Backend(models.BPE({word: i for i, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_fallback():
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdef", "▁a", "ab"]
    vocabulary = {word: i for i, word in enumerate(words)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def both(backend, kind=transformers.PreTrainedTokenizerFast, **settings):
    theirs = kind(tokenizer_object=backend, eos_token="<end>", **settings)
    return Tokenizer({k: v.encode() for k, v in text_files(theirs).items()}.get), theirs


def test_text_is_streamed_in_whole_characters():
    ours, _ = both(byte_level())
    assert list(ours.decode_stream(ours.encode("c é\n 空b"))) == list("c é\n 空b")


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_a_stream_goes_on_after_a_broken_character(backend):
    ours, _ = both(backend())
    *start, first, second, third, letter = ours.encode("a空c")
    pieces = ours.decode_stream([*start, first, second, third, first, letter, first])
    assert "".join(pieces) == "a空\ufffdc\ufffd"


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
@pytest.mark.parametrize(
    "prompt", ["a 🎉\n", "日本", "a 空é", "a" + "<end>" * 6, "a ", "a\ufffd", "\ufffd" * 30]
)
def test_an_answer_is_spelled_as_its_prompt_goes_on(backend, prompt):
    ours, _ = both(backend())
    for answer in (" a", "\n\n", "空 b"):
        tokens = ours.encode("c" + answer)[len(ours.encode("c")) :]
        stream = ours.text_stream(after=ours.encode(prompt))
        assert "".join(map(stream.push, tokens)) + stream.finish() == answer


@pytest.mark.parametrize("splits", [False, True])
def test_special_tokens_may_be_plain_text(splits):
    ours, theirs = both(byte_level(), split_special_tokens=splits)
    assert ours.encode("a<end>") == theirs.encode("a<end>")
    assert len(ours.encode("a<end>")) == (6 if splits else 2)


def test_spaces_are_cleaned_up_as_transformers_does():
    words = ["it", "'s", "'", "s", "n't", ".", ",", "long", "'re", "?"]
    whole_words = Backend(models.WordLevel({word: i for i, word in enumerate(words)}, "it"))
    draw = random.Random(0)
    for backend in (whole_words, byte_level()):
        ours, theirs = both(backend, clean_up_tokenization_spaces=True)
        samples = [[draw.randrange(10) for _ in range(12)] for _ in range(100)]
        for ids in [*samples, theirs.encode("a . b")]:
            assert ours.decode(ids) == "".join(ours.decode_stream(ids)) == theirs.decode(ids, True)


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_stop_strings_end_where_transformers_has_them(backend):
    (ours, theirs), draw, stops = both(backend()), random.Random(0), 0
    parts = ["a", "b", " a", "ab", "空", "é", "\n", "<end>"]
    for _ in range(12):
        strings = ["".join(draw.choices(parts, k=draw.choice([1, 2]))) for _ in range(2)]
        criteria = transformers.StopStringCriteria(theirs, strings)
        ids = theirs.encode("c" + "".join(draw.choices(parts, k=40)))
        for end in range(2, len(ids)):
            wanted = bool(criteria(torch.tensor([ids[:end]]), None))
            assert ours.completes(ids[:end], strings) == wanted, (strings, ids[:end])
            stops += wanted
    assert stops > 30


def weather(city: str):
    """Gives the weather.

    Args:
        city: Where.
    """


TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson(indent=1) }}{% endfor %}{{ documents }}
{% for m in messages %}
  {%+ generation %}{% set seen = 1 %}{{ m.content }}{%- endgeneration +%}
  {{ seen }}{{ eos_token }}
{% endfor %}{{ "{% generation %}" }}{{ enable_thinking }}{{ add_generation_prompt }}"""
TEMPLATES = dict(
    default=TEMPLATE,
    tool_use="tools " + TEMPLATE,
    trimmed="{% for m in messages %}{{ m.content | trim }}!{% endfor %}",
)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        dict(tools=[{"name": "<é>"}, weather]),
        dict(documents=[{"title": "t"}], enable_thinking=False, eos_token="E"),
        dict(add_generation_prompt=False, continue_final_message=True),
        dict(add_generation_prompt=False, continue_final_message=True, chat_template="trimmed"),
        dict(chat_template="{{ messages[1].role }}"),
    ],
)
def test_templates_take_transformers_arguments(arguments):
    ours, theirs = both(byte_level(), chat_template=TEMPLATES)
    wanted = theirs.apply_chat_template(CHAT, **dict(add_generation_prompt=True) | arguments)
    assert ours.encode(CHAT, **arguments) == wanted["input_ids"]


def test_generate_passes_on_what_the_template_reads(decoder_file):
    loaded, chat = tensorweld.load(decoder_file), [{"role": "user", "content": "w5"}]
    settings = dict(chat_template="{{ messages[0].content }} {{ tools[0].name }} {{ word }}")
    answer = loaded.generate(chat, tools=[{"name": "w6"}], word="w7", max_new_tokens=5, **settings)
    assert answer == loaded.generate("w5 w6 w7", max_new_tokens=5)
    with pytest.raises(TypeError, match="wrod is neither"):
        loaded.generate(chat, wrod="w7", **settings)
    with pytest.warns(UserWarning, match="does not use tools"):
        loaded.generate(chat, tools=[{"name": "w6"}], max_new_tokens=1)


def test_a_tokenizers_own_code_is_noticed():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, **settings):
            return super()._encode_plus(text.upper(), **settings)

    assert not list(tokenizer_differences(both(byte_level())[1]))
    assert "Shouting has code" in next(tokenizer_differences(both(byte_level(), Shouting)[1]))
    assert "token ids only" in next(tokenizer_differences(transformers.ByT5Tokenizer()))


def test_a_chat_template_cannot_leave_its_sandbox():
    with pytest.raises(ValueError, match="unsafe"):
        render_chat("{{ messages.__class__.__mro__ }}", [], {})
