"""`tensorweld generate`: streams a model's answer, then its speed and what fused."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from . import _native
from ._options import option_pairs
from ._report import Report, recording

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not least <= value <= most or value == math.inf:
            bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorweld generate",
        description="Stream a model's answer. Decoding is greedy unless a sampling flag is given.",
        epilog="Any other --OPTION VALUE goes to the compiler, such as --threads 4. Example: "
        'tensorweld generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"',
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("prompt", help="the user's message; - reads it from standard input")
    add("--max-new-tokens", type=_number(int, 1), default=256, metavar="N", help="default: 256")
    dtypes = ("auto", "bf16", "f16", "f32", "fp16", "fp32", "bfloat16", "float16", "float32")
    add("--dtype", choices=dtypes, default="auto", metavar="D", help="bf16, fp16 or fp32")
    add("--system", metavar="TEXT", help="a system message, for the chat template")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--temperature", type=_number(float, 0), metavar="T", help="0 is greedy")
    add("--top-k", type=_number(int, 0), metavar="K")
    add("--top-p", type=_number(float, 0, 1), metavar="P")
    add("--min-p", type=_number(float, 0, 1), metavar="P")
    add("--repetition-penalty", type=_number(float, 0.01), metavar="R")
    add("--seed", type=_number(int, 0, 2**63), metavar="N", help="makes sampling repeatable")
    return parser


def _parse(words: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Flags that the parser does not know are the compiler's options, and are checked by it."""
    parser = _parser()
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


def _encode(tokenizer: Any, arguments: argparse.Namespace) -> Any:
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if arguments.raw or not tokenizer.chat_template:
        if arguments.system:
            raise ValueError("--system needs a chat template, and none is in use")
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages = [*system, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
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


def generate(words: list[str]) -> int:
    arguments, options = _parse(words)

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
    dtype = arguments.dtype.replace("float", "f").replace("fp", "f").replace("f", "float")
    if options.get("quantize", [""])[-1] == "w8a8_static":
        options["calibration"] = [inputs["input_ids"]]
    model = from_pretrained(arguments.model, dtype=dtype, **options)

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
    return 0
