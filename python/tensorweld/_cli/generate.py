"""`tensorweld generate`: streams a model's answer, then its speed and what fused."""

import argparse
import contextlib
import importlib
import os
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from .._files.exported import ExportedModel
from .._files.generation_config import Generation
from .._files.generator import OPTIONS
from .._files.hub import Checkpoint
from .._options import torch_dtype_name
from .._report import Report, recording
from .._versions import quieten_transformers
from .flags import clean_text, needs_calibration, number_in
from .models import (
    add_sampling_flags,
    decoding,
    is_exported,
    model_parser,
    open_model,
    parse_for_model,
    without_pytorch,
)


def _parser() -> argparse.ArgumentParser:
    parser = model_parser(
        "generate",
        "Stream a model's answer. Decoding is greedy unless a sampling flag is given.",
        '  tensorweld generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"\n'
        '  tensorweld generate model.pt2 "Once upon a time" --raw --temperature 0.8',
    )
    add = parser.add_argument
    add("prompt", help="the user's message; - reads it from standard input")
    add(
        "--max-new-tokens", type=number_in(int, 1), metavar="N", help="default: the model's, or 256"
    )
    add("--system", metavar="TEXT", help="a system message, for the chat template")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add_sampling_flags(parser)
    return parser


def _read_text(arguments: argparse.Namespace) -> None:
    """First of all, so that nothing else can take the prompt for its own input."""
    what = "the prompt"
    try:
        if arguments.prompt == "-":
            arguments.prompt = clean_text(sys.stdin.read())
        arguments.prompt.encode()
        what = "the system message"
        (arguments.system or "").encode()
    except UnicodeError:
        raise ValueError(f"{what} is not UTF-8 text") from None


def _prompt(arguments: argparse.Namespace, has_template: bool) -> str | list[dict[str, str]]:
    """Text to continue, or messages for the chat template."""
    if arguments.raw or not has_template:
        if arguments.system:
            raise ValueError("--system needs a chat template, and none is in use")
        return str(arguments.prompt)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    return [*system, {"role": "user", "content": arguments.prompt}]


def _new_tokens(
    arguments: argparse.Namespace, config: dict[str, Any], prompt: int, positions: int
) -> int:
    """An old config's `max_length` of 20 or so should not leave a question unanswered."""
    new, most = arguments.max_new_tokens or config.get("max_new_tokens"), config.get("max_length")
    if new is None and isinstance(most, int) and most <= prompt:
        warnings.warn(f"the prompt fills max_length={most}, so that is set aside", stacklevel=1)
        most = None
    return Generation({"max_new_tokens": new, "max_length": most}, {}, prompt, positions).new_tokens


def _print_summary(prompt_tokens: int, times: list[float], report: Report) -> None:
    """`times` has the start, and then the arrival of each new token."""
    steps = len(times) - 2
    speed = f"{steps / (times[-1] - times[1]):.1f} tokens/s" if steps > 0 else "too few to time"
    print(
        f"\nprompt: {prompt_tokens} tokens, {prompt_tokens / (times[1] - times[0]):.0f} tokens/s; "
        f"answer: {steps + 1} tokens, {speed}\n{report}",
        file=sys.stderr,
    )


def _import_text_packages() -> None:
    with contextlib.suppress(ImportError):  # the code that needs them says so
        importlib.import_module("tokenizers")
        importlib.import_module(".._files.chat", __package__)


def _answer(model: ExportedModel, arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    tokens = model.tokenizer.encode(_prompt(arguments, model.tokenizer.has_template))
    if needs_calibration(options):
        model._calibrate([tokens])
    count = _new_tokens(arguments, model.generation_config, len(tokens), model._positions)
    settings = decoding(arguments) | {"max_new_tokens": count, "seed": arguments.seed}
    times = [time.perf_counter()]

    def timed_tokens() -> Iterator[int]:
        for token in model.stream(tokens, [1] * len(tokens), **settings):
            times.append(time.perf_counter())
            yield token

    for piece in model.tokenizer.decode_stream(timed_tokens()):
        print(piece, end="", flush=True)
    print(flush=True)
    _print_summary(len(tokens), times, model.report())


def _answer_through_pytorch(
    checkpoint: Checkpoint, arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    quieten_transformers()
    import torch
    import transformers

    from .._checkpoints.loading import require_tokenizer
    from .._compile.api import from_pretrained

    class TimedStreamer(transformers.TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

    tokenizer = require_tokenizer(checkpoint)
    prompt = _prompt(arguments, bool(tokenizer.chat_template))
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
    else:
        tokens = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    if not tokens:
        raise ValueError("the prompt is empty")
    ids = torch.tensor([tokens])
    if needs_calibration(options):
        options["calibration"] = [ids]
    dtype = torch_dtype_name(arguments.dtype)
    model = from_pretrained(checkpoint.name, dtype=dtype, **checkpoint.keywords(), **options)
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"{checkpoint} is not a decoder-only language model")

    print("compiling ...", file=sys.stderr, flush=True)
    config = model.generation_config.to_dict()
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    count = _new_tokens(arguments, config, len(tokens), positions)
    settings = decoding(arguments) | {"tokenizer": tokenizer}
    times: list[float] = []
    with recording() as report:
        model.generate(ids[:, :1], max_new_tokens=1, **settings | {"token_healing": False})
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        settings["streamer"] = TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings)
    _print_summary(len(tokens), times, report)


def _act_as_rank(arguments: argparse.Namespace) -> None:
    """Under torchrun, all ranks must draw the same tokens, and one prints them."""
    if arguments.seed is None:
        launch = os.environ["TORCHELASTIC_RUN_ID"] + os.environ.get("MASTER_PORT", "")
        arguments.seed = zlib.crc32(launch.encode())
    if os.environ.get("RANK", "0") != "0":
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def generate(words: list[str]) -> int:
    arguments, checkpoint, options = parse_for_model(_parser(), words)
    _read_text(arguments)
    is_rank = "tp" in options and "TORCHELASTIC_RUN_ID" in os.environ
    if is_rank:
        _act_as_rank(arguments)
    threading.Thread(target=_import_text_packages).start()  # while C loads the graph
    model = None
    if is_exported(checkpoint) or (not is_rank and options.keys() & set(OPTIONS)):
        model = open_model(checkpoint, arguments.dtype, options)
    elif not is_rank:  # whose collectives go through torch.distributed
        model = without_pytorch(checkpoint, arguments.dtype, options)
    if model:
        _answer(model, arguments, options)
    else:
        _answer_through_pytorch(checkpoint, arguments, options)
    return 0
