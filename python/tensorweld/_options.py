"""The compiler's options, which C reads and checks, and what a dtype's and a graph's names mean."""

import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native

Options = Mapping[str, Any]

DTYPE_NAMES = ("auto", "bf16", "f16", "f32", "fp16", "fp32", "bfloat16", "float16", "float32")


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _range_text(item: Any) -> str:
    if isinstance(item, Sequence) and not isinstance(item, str):
        return "-".join("" if end in (None, float("inf")) else str(end) for end in item)
    return str(item)


def option_pairs(options: Options) -> list[tuple[bytes, bytes]]:
    """Options as the C API takes them: a list gives its key again, and None leaves a default."""
    pairs = []
    for key, value in options.items():
        for item in value if is_list(value) else [value]:
            if item is not None:
                text = item if isinstance(item, bytes) else _range_text(item)
                pairs.append((os.fsencode(str(key)), os.fsencode(text)))
    return pairs


def with_disabled(options: Options, names: Iterable[str]) -> dict[str, Any]:
    given = options.get("disable") or []
    return {**options, "disable": [*([given] if isinstance(given, str) else given), *names]}


def is_rotated(options: Options) -> bool:
    """Such a scheme chooses some other settings for itself."""
    given = dict(option_pairs({"quantize": options.get("quantize")}))
    return _native.scheme_rotates(given.get(b"quantize", b"none"))


def skipped_names(options: Options, parameters: Sequence[Sequence[str]]) -> list[str]:
    """The option `quantize_skip` as whole names. `parameters` has each one's names: a graph may
    know a tied weight by any of them."""
    skipped = []
    for _, patterns in option_pairs({"quantize_skip": options.get("quantize_skip")}):
        for pattern in filter(None, patterns.decode().split(",")):
            found = [
                names
                for names in parameters
                if any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
            ]
            if not found:  # a typo would quantise what it was meant to spare
                raise _native.OptionError(f"quantize_skip: no parameter's name has '{pattern}'")
            skipped += [name for names in found for name in names]
    return skipped


def torch_dtype_name(dtype: str) -> str:
    if dtype not in DTYPE_NAMES:
        raise _native.OptionError(f"dtype is bf16, fp16 or fp32, not {dtype!r}")
    return dtype.replace("float", "f").replace("fp", "f").replace("f", "float")


def is_model(word: str) -> bool:
    """A GGUF file, a folder, or a hub name: anything that is neither a file nor named like one."""
    if word.lower().endswith(".gguf"):
        return True
    if os.path.exists(word):
        return os.path.isdir(word)
    return not word.startswith((".", "/", "-")) and not word.endswith((".tw", ".pt2", ".rules"))
