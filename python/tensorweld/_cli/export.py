"""`tensorweld export`: writes a decoder's step as a .pt2 file, with all that `generate` needs."""

import argparse
import logging
import os
from typing import Any

from .._options import torch_dtype_name
from .._versions import quieten_transformers
from .flags import (
    add_dtype,
    add_hub_flags,
    checkpoint_of,
    clean_text,
    needs_calibration,
    parse,
    takes_calibration,
)

# The other options decide how a graph runs, and are given when the file is loaded.
_STORED_OPTIONS = {
    "quantize", "group_size", "activation_scales", "asymmetric", "quantize_skip", "quantize_head",
    "head_name", "bits", "threads",
}  # fmt: skip

_log = logging.getLogger("tensorweld._export")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorweld export",
        description="Write a decoder, an encoder-decoder or an encoder of text as a .pt2 file, "
        "which then runs without PyTorch. The batch and the lengths stay symbolic.",
        epilog="The settings of --quantize are flags too, such as --group-size 32.\n\nexamples:\n"
        "  tensorweld export HuggingFaceTB/SmolLM2-135M-Instruct -o model.pt2 --quantize w8a8\n"
        "  tensorweld export folder-with-config-json -o shape.pt2 --no-weights",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a folder, or a GGUF file")
    add("-o", "--output", required=True, metavar="FILE", help="the file to write")
    add("--no-weights", action="store_true", help="the graph alone, from config.json alone")
    add_dtype(parser)
    add("--all-logits", action="store_true", help="give each token's logits, not only the last's")
    add("--calibration", metavar="FILE", help="typical text, for w8a8_static and int4")
    add_hub_flags(parser)
    return parser


def _check_usage(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    chooses_groups = {"headroom"} if options.get("quantize", [""])[-1] == "int8" else set()
    for key in sorted(options.keys() - _STORED_OPTIONS - chooses_groups):
        parser.error(f"--{key.replace('_', '-')} is not stored: give it when the file is run")
    is_static = needs_calibration(options)
    if is_static and arguments.no_weights:
        parser.error("w8a8_static needs weights to calibrate; give it when the file is run")
    if is_static and not arguments.calibration:
        parser.error("--quantize w8a8_static and --calibration FILE go together")
    if arguments.calibration and (arguments.no_weights or not takes_calibration(options)):
        parser.error("--calibration goes together with weights, and --quantize w8a8_static or int4")
    folder = os.path.dirname(os.path.realpath(arguments.output))
    if os.path.exists(arguments.output) and not os.path.isfile(arguments.output):
        raise OSError(f"cannot write {arguments.output}: it is not a plain file")
    if not os.access(folder, os.W_OK):
        raise OSError(f"cannot write {arguments.output}: its folder is missing, or read-only")


def _read_calibration(path: str) -> str:
    try:
        with open(path, encoding="utf-8", newline="") as file:
            text = clean_text(file.read()).rstrip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if not text:
        raise ValueError(f"{path} has no text to calibrate on")
    return text


def _show_progress() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%X"))
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)


def export(words: list[str]) -> int:
    parser = _parser()
    arguments, options = parse(parser, words)
    _check_usage(parser, arguments, options)
    text = _read_calibration(arguments.calibration) if arguments.calibration else None
    _show_progress()
    _log.info("loading %s", arguments.model)

    quieten_transformers()  # imported only here, so that help and mistakes of usage come at once
    from .._export.checkpoint import export_checkpoint

    export_checkpoint(
        checkpoint_of(arguments.model, arguments),
        arguments.output,
        options,
        dtype=torch_dtype_name(arguments.dtype),
        with_weights=not arguments.no_weights,
        all_logits=arguments.all_logits,
        calibration=text,
    )
    return 0
