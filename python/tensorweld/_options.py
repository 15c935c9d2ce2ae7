"""The compiler's options, which C reads and checks, and what a graph's name means."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Options = Mapping[str, Any]


def _range_text(item: Any) -> str:
    if isinstance(item, Sequence) and not isinstance(item, str):
        return "-".join("" if end in (None, float("inf")) else str(end) for end in item)
    return str(item)


def option_pairs(options: Options) -> list[tuple[bytes, bytes]]:
    """Options as the C API takes them: a list gives its key again, and None leaves a default."""
    pairs = []
    for key, value in options.items():
        listed = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        for item in value if listed else [value]:
            if item is not None:
                text = item if isinstance(item, bytes) else _range_text(item)
                pairs.append((os.fsencode(str(key)), os.fsencode(text)))
    return pairs


def is_model(word: str) -> bool:
    """A folder, or a hub name: anything that is neither a file nor named like one."""
    if os.path.exists(word):
        return os.path.isdir(word)
    return not word.startswith((".", "/", "-")) and not word.endswith((".tw", ".pt2", ".rules"))
