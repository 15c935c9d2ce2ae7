"""A GGUF file's tokenizer, chat templates and generation config. Text is split as by llama.cpp.

Transformers' converters are not used. They go by the architecture and not by the file's own
pre-tokenizer, and so give other tokens.
"""

import warnings
from typing import Any

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from .architectures import architecture_of
from .container import File
from .pre_tokenizers import PRE_TOKENIZERS

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "eot": "eot",
    "eom": "eom",
}
_SPACE = "\u2581"
_LONGEST_PIECE = 1024  # finding a piece's merges takes the square of its length

# A file names one end token, and llama.cpp knows the others by their text.
_END_TEXTS = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>",
    "<|end|>", "<|return|>", "<|call|>",
}  # fmt: skip
_SAMPLING: dict[str, tuple[Any, str]] = {
    "temp": (float, "temperature"),
    "top_k": (int, "top_k"),
    "top_p": (float, "top_p"),
    "min_p": (float, "min_p"),
    "penalty_repeat": (float, "repetition_penalty"),
}


def special_ids(file: File, count: int) -> dict[str, int]:
    """By role, such as `bos`, in a vocabulary of `count` tokens."""
    ids = {"unk": 0, "bos": 1, "eos": 2} if file.find(f"{_PREFIX}model", str) == "llama" else {}
    for role, word in _ROLES.items():
        key = f"{_PREFIX}{word}_token_id"
        if (number := file.find(key, int)) in (-1, 2**32 - 1):  # what old writers put for none
            ids.pop(role, None)
        elif number is not None:
            ids[role] = number
        if not 0 <= ids.get(role, 0) < count:
            raise ValueError(f"{key} is {ids[role]}, and there are {count} tokens")
    return ids


def _for_each_token(file: File, key: str, kind: Any, tokens: list[str], default: Any) -> list[Any]:
    values = file.array(_PREFIX + key, kind) or [default] * len(tokens)
    if len(values) != len(tokens):
        raise ValueError(f"{_PREFIX}{key} has {len(values)} items, for {len(tokens)} tokens")
    return values


def _added_tokens(file: File, tokens: list[str]) -> dict[int, bool]:
    """Those that are found in the text before it is split, and whether each is special."""
    kinds = gguf.TokenType
    is_special = {kinds.CONTROL: True, kinds.UNKNOWN: True, kinds.USER_DEFINED: False}
    types = _for_each_token(file, "token_type", int, tokens, kinds.NORMAL)
    return {number: is_special[kind] for number, kind in enumerate(types) if kind in is_special}


def _sentencepiece(file: File, tokens: list[str], ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """With whether it adds a first token, if the file does not say."""
    if (longest := max(map(len, tokens))) > _LONGEST_PIECE:
        raise ValueError(f"a token has {longest} characters, and the limit is {_LONGEST_PIECE}")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    scores = dict(zip(tokens, _for_each_token(file, "scores", float, tokens, 0.0), strict=True))
    unknown = tokens[ids["unk"]] if "unk" in ids else None
    merges = generate_merges(vocabulary, scores)
    made = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.find(f"{_PREFIX}add_space_prefix", bool) is not False:
        before.append(normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    made.normalizer, made.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return made, True


def _byte_pairs(file: File, tokens: list[str], ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = file.require(f"{_PREFIX}pre", str)
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"the pre-tokenizer {name!r:.60} is not supported")
    if file.find(f"{_PREFIX}add_space_prefix", bool):
        raise ValueError(f"{_PREFIX}add_space_prefix is not supported with byte pairs")
    rules, vocabulary = PRE_TOKENIZERS[name], {token: n for n, token in enumerate(tokens)}
    merges = []
    for merge in file.array(f"{_PREFIX}merges", str):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise ValueError(f"the merge {merge!r:.60} is not of two tokens into a third")
        merges.append((left, right))
    if not merges:
        raise ValueError(f"it has no {_PREFIX}merges")
    made = Tokenizer(BPE(vocabulary, merges, ignore_merges=rules.takes_whole_words))
    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in rules.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    made.pre_tokenizer, made.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return made, rules.takes_whole_words  # the same families do both


def _frame(file: File, tokens: list[str], ids: dict[str, int], adds_first: bool) -> Any:
    """What goes around a text."""
    given = {role: file.find(f"{_PREFIX}add_{role}_token", bool) for role in ("bos", "eos")}
    wanted = {"bos": adds_first if given["bos"] is None else given["bos"], "eos": given["eos"]}
    roles = [role for role in wanted if wanted[role]]
    for role in set(roles) - ids.keys():
        raise ValueError(f"it adds a {role} token, and has no {_PREFIX}{role}_token_id")
    return TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece in (*roles, "$A")],
        special_tokens=[{"id": x, "ids": [ids[x]], "tokens": [tokens[ids[x]]]} for x in roles],
    )


def _chat_templates(file: File) -> str | dict[str, str] | None:
    default = file.find(_TEMPLATE, str)
    keys = [key for key in file.metadata if key.startswith(f"{_TEMPLATE}.")]
    named = {key.removeprefix(f"{_TEMPLATE}."): file.require(key, str) for key in keys}
    return named | ({"default": default} if default else {}) if named else default


def read_tokenizer(file: File) -> Any:
    """None if the file has none."""
    kind, tokens = file.find(f"{_PREFIX}model", str), file.array(f"{_PREFIX}tokens", str)
    if kind in (None, "none", "no_vocab") or not tokens:
        return None
    if kind not in ("llama", "gpt2"):
        raise ValueError(f"the tokenizer {kind!r:.60} is not supported")
    for key in ("precompiled_charsmap", "remove_extra_whitespaces", "normalizer.lowercase"):
        if file.metadata.get(_PREFIX + key):
            raise ValueError(f"{_PREFIX}{key} is not supported")
    ids, added = special_ids(file, len(tokens)), _added_tokens(file, tokens)
    made, adds_first = (_sentencepiece if kind == "llama" else _byte_pairs)(file, tokens, ids)
    made.post_processor = _frame(file, tokens, ids, adds_first)
    strips = kind == "llama" and architecture_of(file)[1].strips_after_special_tokens
    kept = {ids.get("bos"), ids.get("unk"), ids.get("pad")}
    made.add_tokens(
        [
            AddedToken(tokens[n], special=x, normalized=False, rstrip=strips and n not in kept)
            for n, x in added.items()
        ]
    )
    roles = ids.keys() & {"bos", "eos", "unk", "pad"}
    return PreTrainedTokenizerFast(
        tokenizer_object=made,
        chat_template=_chat_templates(file),
        clean_up_tokenization_spaces=False,
        **{f"{role}_token": tokens[ids[role]] for role in sorted(roles)},
    )


def _end_tokens(file: File, ids: dict[str, int]) -> list[int]:
    tokens = file.array(f"{_PREFIX}tokens", str)
    known = {tokens[n]: n for n in _added_tokens(file, tokens) if tokens[n] in _END_TEXTS}
    if "<|return|>" in known:  # in that format, <|end|> only ends a part of the answer
        known.pop("<|end|>", None)
    named = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    return list(dict.fromkeys([*named, *known.values()]))


def read_generation_config(file: File, count: int) -> Any:
    ids, prefix, sampling = special_ids(file, count), "general.sampling.", {}
    for key in filter(lambda each: each.startswith(prefix), file.metadata):
        if kind_and_name := _SAMPLING.get(key.removeprefix(prefix)):
            value = file.require(key, kind_and_name[0])
            sampling[kind_and_name[1]] = value if type(value) is int else float(f"{value:.6g}")
        else:
            warnings.warn(f"{key} is not honoured", stacklevel=2)
    if sampling.keys() - {"repetition_penalty"}:
        sampling["do_sample"] = sampling.get("temperature") != 0
    return GenerationConfig(
        bos_token_id=ids.get("bos"),
        eos_token_id=_end_tokens(file, ids) or None,
        pad_token_id=ids.get("pad"),
        **sampling,
    )
