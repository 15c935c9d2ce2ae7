"""What `generate`, `chat` and `serve` share: opening a model, and the flags for running it."""

import argparse
import os
import sys
import tempfile
from typing import Any

from .._files.exported import SERVES, ExportedModel
from .._files.generator import OPTIONS, check_options
from .._files.hub import Checkpoint
from .._files.loading import load
from .._files.mapped import NeedsPyTorch
from .._native import OptionError
from .._options import torch_dtype_name
from .._versions import quieten_transformers
from .flags import add_dtype, add_hub_flags, checkpoint_of, number_in, parse

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def model_parser(command: str, description: str, examples: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"tensorweld {command}",
        description=description,
        epilog="Any other --OPTION VALUE goes to the compiler, such as --threads 4.\n\n"
        f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "model", help="a name on the Hugging Face hub, a folder, a GGUF file, or a file from export"
    )
    add_dtype(parser)
    add = parser.add_argument_group("the generator").add_argument
    add("--speculate", metavar="HOW", help="off, lookup, or a draft model; no answer changes")
    add("--kv-cache", choices=["auto", "int8"], help="default: auto, the model's own dtype")
    add("--kv-cache-bytes", metavar="SIZE", help="such as 2GB; default: a quarter of the memory")
    add("--prefix-cache-bytes", metavar="SIZE", help="of that, for earlier prompts; 0 reuses none")
    add("--max-batch", metavar="N", help="sequences in one step; default: 64")
    add("--chunk-tokens", metavar="N", help="of prompts, while others decode; default: 128")
    add_hub_flags(parser)
    return parser


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--temperature", type=number_in(float, 0), metavar="T", help="0 is greedy")
    add("--top-k", type=number_in(int, 0), metavar="K")
    add("--top-p", type=number_in(float, 0, 1), metavar="P")
    add("--min-p", type=number_in(float, 0, 1), metavar="P")
    add("--repetition-penalty", type=number_in(float, 0.01), metavar="R")
    add("--seed", type=number_in(int, 0, 2**63), metavar="N", help="makes sampling repeatable")


def decoding(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key in _SAMPLING if (value := getattr(arguments, key)) is not None}
    settings = {"do_sample": True, **given} if given and arguments.temperature != 0 else {}
    if arguments.repetition_penalty is not None:
        settings["repetition_penalty"] = arguments.repetition_penalty
    return {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, **settings}


def is_exported(checkpoint: Checkpoint) -> bool:
    return checkpoint.name.endswith(".pt2") or os.path.isfile(checkpoint.name)


def parse_for_model(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, Checkpoint, dict[str, Any]]:
    """The options are the compiler's and the generator's."""
    arguments, options = parse(parser, words)
    checkpoint = checkpoint_of(arguments.model, arguments)
    if is_exported(checkpoint) and arguments.dtype != "auto":
        parser.error("an exported file keeps its dtype: give --dtype to 'tensorweld export'")
    if is_exported(checkpoint) and checkpoint != Checkpoint(arguments.model):
        parser.error("the flags for finding a checkpoint are not for an exported file")
    options |= {key: value for key in OPTIONS if (value := getattr(arguments, key)) is not None}
    try:
        check_options(options)
    except OptionError as error:
        parser.error(str(error))
    return arguments, checkpoint, options


def _warmed_up(path: str, checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    model = load(path, **options)
    if isinstance(model, ExportedModel):
        model._warm_up()
    elif not options.get(SERVES):
        raise ValueError(f"{checkpoint} is an encoder, and not a decoder-only language model")
    return model


def without_pytorch(checkpoint: Checkpoint, dtype: str, options: dict[str, Any]) -> Any:
    """Warmed up. None, and a line that says why, if each start needs PyTorch."""
    from .._export.gguf_cache import cached_gguf
    from .._export.model_cache import cached_model

    if is_exported(checkpoint):
        return _warmed_up(checkpoint.name, checkpoint, options)
    try:
        cached = cached_gguf if checkpoint.gguf_file else cached_model
        return cached(checkpoint, torch_dtype_name(dtype), options)
    except NeedsPyTorch as reason:
        print(f"each start of this model needs PyTorch: {reason}", file=sys.stderr, flush=True)
        return None


def with_draft(options: dict[str, Any]) -> dict[str, Any]:
    """A draft's rounding changes no answer, so it is always narrow."""
    name = options.get("speculate", "off")
    if name in ("off", "lookup"):
        return options
    own = {"threads": options.get("threads"), "quantize": "int8"}
    try:
        return options | {"speculate": open_model(Checkpoint(name), "auto", own)}
    except OSError as error:
        raise OptionError(f"--speculate takes off, lookup or a draft model: {error}") from None


def open_model(checkpoint: Checkpoint, dtype: str, options: dict[str, Any]) -> Any:
    """What has no cached trace is exported for this start alone."""
    options = with_draft(options)
    if model := without_pytorch(checkpoint, dtype, options):
        return model
    quieten_transformers()
    from .._export.checkpoint import export_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.pt2")
        export_checkpoint(
            checkpoint,
            path,
            {},
            dtype=torch_dtype_name(dtype),
            with_weights=True,
            all_logits=False,
            calibration=None,
        )
        return _warmed_up(path, checkpoint, options)
