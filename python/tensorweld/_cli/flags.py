"""The flags that the commands share."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from .. import _native
from .._files.hub import HUB_KEYWORDS, Checkpoint
from .._options import DTYPE_NAMES, option_pairs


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
        "--dtype", choices=DTYPE_NAMES, default="auto", metavar="D", help="bf16, fp16 or fp32"
    )


def add_hub_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("finding a checkpoint").add_argument
    add("--revision", metavar="R", help="a branch, a tag or a commit on the hub")
    add("--token", metavar="T", help="for a private model; HF_TOKEN keeps it off the command line")
    add("--cache-dir", metavar="FOLDER", help="where the hub's downloads are kept")
    add("--local-files-only", action="store_true", help="download nothing")
    add("--subfolder", default="", metavar="PATH", help="where the files are, within the model")
    add("--gguf-file", metavar="FILE", help="a GGUF file within the model, to load in its place")
    add("--trust-remote-code", action="store_true", help="run the checkpoint's own Python code")


def checkpoint_of(name: str, flags: argparse.Namespace) -> Checkpoint:
    return Checkpoint(name, **{key: getattr(flags, key) for key in HUB_KEYWORDS})


def clean_text(text: str) -> str:
    """As it would be if an editor had added no byte-order mark and no carriage returns."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def split_options(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Flags that the parser does not know are the compiler's options."""
    flags = [word.partition("=")[0] for word in words[: [*words, "--"].index("--")]]
    others = {f for f in flags if f.startswith("--") and " " not in f} - set(
        parser._option_string_actions
    )
    for flag in others:
        parser.add_argument(flag, action="append", dest=flag, help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    return arguments, {flag[2:].replace("-", "_"): getattr(arguments, flag) for flag in others}


def parse(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """As `split_options`, and the compiler checks its options."""
    arguments, options = split_options(parser, words)
    try:
        _native.create_engine(option_pairs(options))
    except _native.OptionError as error:
        parser.error(str(error))
    return arguments, options


def takes_calibration(options: dict[str, Any]) -> bool:
    engine = _native.create_engine(option_pairs(options))
    return needs_calibration(options) or _native.rounding_applies(engine)


def needs_calibration(options: dict[str, Any]) -> bool:
    """Of flags, each of which is a list in which the last counts."""
    return any(options.get(key, [""])[-1] == "w8a8_static" for key in ("quantize", "quantize_head"))
