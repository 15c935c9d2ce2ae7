"""`tensorweld export`: writes a decoder's step as a .pt2 file, with all that `generate` needs."""

import argparse
import os
import sys
import time
import warnings
from typing import Any

from .._files.hub import add_hub_flags, checkpoint_of
from .._versions import require_for_models
from .flags import add_dtype, clean_text, parse, torch_dtype_name

# Calibration text is cut into prompts of this many tokens.
_CALIBRATION_LENGTH = 512

# The other options decide how a graph runs, and are given when the file is loaded.
_STORED_OPTIONS = {
    "quantize", "group_size", "activation_scales", "asymmetric", "quantize_skip", "quantize_head",
    "head_name", "threads",
}  # fmt: skip


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorweld export",
        description="Write a decoder with its KV cache as a .pt2 file, which then runs without "
        "PyTorch. The batch, the tokens and the cache's length stay symbolic.",
        epilog="The settings of --quantize are flags too, such as --group-size 32.\n\nexamples:\n"
        "  tensorweld export HuggingFaceTB/SmolLM2-135M-Instruct -o model.pt2 --quantize w8a8\n"
        "  tensorweld export folder-with-config-json -o shape.pt2 --no-weights",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("-o", "--output", required=True, metavar="FILE", help="the file to write")
    add("--no-weights", action="store_true", help="the graph alone, from config.json alone")
    add_dtype(parser)
    add("--all-logits", action="store_true", help="give each token's logits, not only the last's")
    add("--calibration", metavar="FILE", help="typical text, which --quantize w8a8_static needs")
    add_hub_flags(parser)
    return parser


def needs_calibration(options: dict[str, Any]) -> bool:
    """Of flags, each of which is a list in which the last counts."""
    return any(options.get(key, [""])[-1] == "w8a8_static" for key in ("quantize", "quantize_head"))


def _check_usage(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    for key in sorted(options.keys() - _STORED_OPTIONS):
        parser.error(f"--{key.replace('_', '-')} is not stored: give it when the file is run")
    is_static = needs_calibration(options)
    if is_static and arguments.no_weights:
        parser.error("w8a8_static needs weights to calibrate; give it when the file is run")
    if is_static != bool(arguments.calibration):
        parser.error("--quantize w8a8_static and --calibration FILE go together")
    folder = os.path.dirname(os.path.realpath(arguments.output))
    if os.path.exists(arguments.output) and not os.path.isfile(arguments.output):
        raise OSError(f"cannot write {arguments.output}: it is not a plain file")
    if not os.access(folder, os.W_OK):
        raise OSError(f"cannot write {arguments.output}: its folder is missing, or read-only")


class _Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()

    def say(self, words: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {words}", file=sys.stderr, flush=True)

    def count(self, done: int, total: int) -> None:
        if done * 5 // total > (done - 1) * 5 // total:
            self.say(f"quantised {done} of {total} linears")


def _calibration_prompts(text: str, tokenizer: Any, model: Any) -> list[Any]:
    if tokenizer is None:
        raise ValueError("--calibration needs a tokenizer, and the model has none")
    length = min(_CALIBRATION_LENGTH, getattr(model.config, "max_position_embeddings", 2**31))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise ValueError("the calibration text has no tokens")
    return list(ids.split(length, 1))


def _read_calibration(path: str) -> str:
    try:
        with open(path, encoding="utf-8", newline="") as file:
            text = clean_text(file.read()).rstrip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if not text:
        raise ValueError(f"{path} has no text to calibrate on")
    return text


def quieten_transformers() -> None:
    require_for_models()
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def export(words: list[str]) -> int:
    parser = _parser()
    arguments, options = parse(parser, words)
    _check_usage(parser, arguments, options)
    text = _read_calibration(arguments.calibration) if arguments.calibration else None
    progress = _Progress()
    progress.say(f"loading {arguments.model}")

    quieten_transformers()  # imported only now, so that help and mistakes of usage come at once
    from .._checkpoints.loading import load_decoder, load_tokenizer, weightless_model
    from .._export import archive
    from .._export.differences import differences
    from .._export.extra_files import extra_files
    from .._export.model_text import Step
    from .._export.quantising import narrow

    checkpoint = checkpoint_of(arguments.model, arguments)
    load = weightless_model if arguments.no_weights else load_decoder
    model = load(checkpoint, torch_dtype_name(arguments.dtype))
    tokenizer = None if arguments.no_weights else load_tokenizer(checkpoint)
    if tokenizer is None and not arguments.no_weights:
        progress.say("found no tokenizer, so the file will take token ids only")
    for line in differences(model, tokenizer):
        warnings.warn(line, stacklevel=1)
    if options.get("quantize", ["none"])[-1] != "none":
        progress.say("calibrating and quantising" if text else "quantising")
        prompts = _calibration_prompts(text, tokenizer, model) if text else []
        narrow(model, options, prompts, progress.count)
    progress.say("tracing")
    step = Step(model, all_logits=arguments.all_logits)
    files = extra_files(model, step, tokenizer)
    progress.say(f"writing {len(step.trace.module.graph.nodes)} nodes")
    archive.save(archive.exported_program(model, step), files, arguments.output)
    progress.say(f"wrote {arguments.output}, {os.path.getsize(arguments.output) / 1e6:.1f} MB")
    return 0
