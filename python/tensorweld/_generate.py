"""`tensorweld generate`: streams a model's answer, then its speed and what fused."""

import argparse
import contextlib
import importlib
import os
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any

from ._exported import ExportedModel, load
from ._flags import add_dtype, clean_text, number_in, parse, torch_dtype_name
from ._report import Report, recording

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorweld generate",
        description="Stream a model's answer. Decoding is greedy unless a sampling flag is given.",
        epilog="Any other --OPTION VALUE goes to the compiler, such as --threads 4.\n\nexamples:\n"
        '  tensorweld generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"\n'
        '  tensorweld generate model.pt2 "Once upon a time" --raw --temperature 0.8',
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a folder, or a file from export")
    add("prompt", help="the user's message; - reads it from standard input")
    add("--max-new-tokens", type=number_in(int, 1), default=256, metavar="N", help="default: 256")
    add_dtype(parser)
    add("--system", metavar="TEXT", help="a system message, for the chat template")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--temperature", type=number_in(float, 0), metavar="T", help="0 is greedy")
    add("--top-k", type=number_in(int, 0), metavar="K")
    add("--top-p", type=number_in(float, 0, 1), metavar="P")
    add("--min-p", type=number_in(float, 0, 1), metavar="P")
    add("--repetition-penalty", type=number_in(float, 0.01), metavar="R")
    add("--seed", type=number_in(int, 0, 2**63), metavar="N", help="makes sampling repeatable")
    return parser


def _prompt(arguments: argparse.Namespace, has_template: bool) -> str | list[dict[str, str]]:
    """Text to continue, or messages for the chat template."""
    text = clean_text(sys.stdin.read()) if arguments.prompt == "-" else str(arguments.prompt)
    if arguments.raw or not has_template:
        if arguments.system:
            raise ValueError("--system needs a chat template, and none is in use")
        return text
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    return [*system, {"role": "user", "content": text}]


def _encode(tokenizer: Any, arguments: argparse.Namespace) -> Any:
    prompt = _prompt(arguments, bool(tokenizer.chat_template))
    if isinstance(prompt, str):
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    return tokenizer.apply_chat_template(
        prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )


def _decoding(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key in _SAMPLING if (value := getattr(arguments, key)) is not None}
    settings = {"do_sample": True, **given} if given and arguments.temperature != 0 else {}
    if arguments.repetition_penalty is not None:
        settings["repetition_penalty"] = arguments.repetition_penalty
    return {"do_sample": False, "num_beams": 1, **settings}


def _print_summary(prompt_tokens: int, times: list[float], report: Report) -> None:
    """`times` has the start, and then the arrival of each new token."""
    steps = len(times) - 2
    speed = f"{steps / (times[-1] - times[1]):.1f} tokens/s" if steps > 0 else "too few to time"
    print(
        f"\nprompt: {prompt_tokens} tokens, {prompt_tokens / (times[1] - times[0]):.0f} tokens/s; "
        f"answer: {steps + 1} tokens, {speed}\n{report}",
        file=sys.stderr,
    )


def _is_static(options: dict[str, Any]) -> bool:
    return bool(options.get("quantize", [""])[-1] == "w8a8_static")


def _import_text_packages() -> None:
    with contextlib.suppress(ImportError):  # the code that needs them says so
        importlib.import_module("tokenizers")
        importlib.import_module("jinja2.sandbox")


def _pack(model: ExportedModel) -> None:
    """A first step, which rewrites the graph and packs the weights as the tokenizer is parsed."""
    with contextlib.suppress(Exception):  # the prompt's own step meets it again
        model.generate([0], max_new_tokens=1, num_beams=1)


def _generate_from_file(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    threading.Thread(target=_import_text_packages).start()  # while C loads the file
    model = load(arguments.model, **options)
    packing = threading.Thread(target=_pack, args=[model])
    packing.start()
    tokens = model.tokenizer.encode(_prompt(arguments, bool(model.tokenizer.chat_template)))
    packing.join()
    if _is_static(options):
        model._calibrate([tokens])

    times = [time.perf_counter()]

    def timed_tokens() -> Iterator[int]:
        limits = {"max_new_tokens": arguments.max_new_tokens, "seed": arguments.seed}
        for token in model.stream(tokens, **limits, **_decoding(arguments)):
            times.append(time.perf_counter())
            yield token

    for piece in model.tokenizer.decode_stream(timed_tokens()):
        print(piece, end="", flush=True)
    print(flush=True)
    _print_summary(len(tokens), times, model.report())


def _generate_from_checkpoint(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    import torch  # only now, so that help and mistakes of usage come at once
    import transformers

    from ._api import from_pretrained

    class TimedStreamer(transformers.TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    inputs = _encode(tokenizer, arguments)
    prompt_tokens = inputs["input_ids"].shape[1]
    if prompt_tokens == 0:
        raise ValueError("the prompt is empty")
    if _is_static(options):
        options["calibration"] = [inputs["input_ids"]]
    model = from_pretrained(arguments.model, dtype=torch_dtype_name(arguments.dtype), **options)

    print("compiling ...", file=sys.stderr, flush=True)
    settings = {"pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id or 0}
    settings |= _decoding(arguments)
    times: list[float] = []
    with recording() as report:
        model.generate(inputs["input_ids"][:, :1], max_new_tokens=1, **settings)
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        streamer = TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(
            **inputs, max_new_tokens=arguments.max_new_tokens, streamer=streamer, **settings
        )
    _print_summary(prompt_tokens, times, report)


def _act_as_rank(arguments: argparse.Namespace) -> None:
    """Under torchrun, all ranks must draw the same tokens, and one prints them."""
    if arguments.seed is None:
        launch = os.environ["TORCHELASTIC_RUN_ID"] + os.environ.get("MASTER_PORT", "")
        arguments.seed = zlib.crc32(launch.encode())
    if os.environ.get("RANK", "0") != "0":
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def generate(words: list[str]) -> int:
    parser = _parser()
    arguments, options = parse(parser, words)
    if "tp" in options and "TORCHELASTIC_RUN_ID" in os.environ:
        _act_as_rank(arguments)
    if not arguments.model.endswith(".pt2") and not os.path.isfile(arguments.model):
        _generate_from_checkpoint(arguments, options)
    elif arguments.dtype == "auto":
        _generate_from_file(arguments, options)
    else:
        parser.error("an exported file keeps its dtype: give --dtype to 'tensorweld export'")
    return 0
