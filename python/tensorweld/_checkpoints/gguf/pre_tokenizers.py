"""How text is cut into words before their bytes are merged, by the name that a GGUF file gives."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    takes_whole_words: bool = False  # a word that is a token is not built from merges


_ENDING = "'(?:s|t|re|ve|m|ll|d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"

_GPT2 = "|".join([_ENDING, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES])


def _tiktoken(words: list[str], number: str, after_signs: str) -> tuple[str]:
    signs = f"{_SIGNS}[{after_signs}]*"
    return ("|".join([*words, number, signs, r"\s*[\r\n]+", _SPACES, r"\s+"]),)


def _plain(number: str) -> tuple[str]:
    return _tiktoken([f"(?i:{_ENDING})", _LEAD + r"\p{L}+"], number, r"\r\n")


def _by_case(number: str, ending: str) -> tuple[str]:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return _tiktoken(words, number, r"\r\n/")


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": PreTokenizer(_plain(_DIGITS), True),
    "dbrx smaug-bpe": PreTokenizer(_plain(_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer(_plain(_DIGIT)),
    "tekken": PreTokenizer(_by_case(_DIGIT, ""), True),
    "gpt-4o minimax-m2": PreTokenizer(_by_case(_DIGITS, f"(?i:{_ENDING})?")),
}
PRE_TOKENIZERS = {name: each for names, each in _FAMILIES.items() for name in names.split()}
