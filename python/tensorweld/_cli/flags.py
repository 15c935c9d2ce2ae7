"""What the flags of `generate` and `export` share."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from .. import _native
from .._options import option_pairs

_DTYPES = ("auto", "bf16", "f16", "f32", "fp16", "fp32", "bfloat16", "float16", "float32")


def number_in(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most or value == math.inf:
            bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=_DTYPES, default="auto", metavar="D", help="bf16, fp16 or fp32"
    )


def torch_dtype_name(dtype: str) -> str:
    if dtype not in _DTYPES:
        raise _native.OptionError(f"dtype is bf16, fp16 or fp32, not {dtype!r}")
    return dtype.replace("float", "f").replace("fp", "f").replace("f", "float")


def clean_text(text: str) -> str:
    """As it would be if an editor had added no byte-order mark and no carriage returns."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def parse(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Flags that the parser does not know are the compiler's options, and are checked by it."""
    flags = [word.partition("=")[0] for word in words[: [*words, "--"].index("--")]]
    others = {f for f in flags if f.startswith("--") and " " not in f} - set(
        parser._option_string_actions
    )
    for flag in others:
        parser.add_argument(flag, action="append", dest=flag, help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    options = {flag[2:].replace("-", "_"): getattr(arguments, flag) for flag in others}
    try:
        _native.create_engine(option_pairs(options))
    except _native.OptionError as error:
        parser.error(str(error))
    return arguments, options
