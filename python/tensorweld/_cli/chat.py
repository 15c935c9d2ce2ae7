"""`tensorweld chat`: a conversation in the terminal."""

import argparse
import contextlib
import importlib
import sys
from typing import Any

from .._files.exported import ExportedModel
from .flags import clean_text, needs_calibration, number_in
from .models import add_sampling_flags, decoding, model_parser, open_model, parse_for_model

_HELP = (
    "A line that ends in \\ goes on. Ctrl-C stops an answer. /reset starts again, and /exit or "
    "Ctrl-D leaves."
)
_UNSTATED_CONTEXT = 4096


def _parser() -> argparse.ArgumentParser:
    parser = model_parser(
        "chat",
        f"Talk with a model. Decoding is greedy unless a sampling flag is given.\n{_HELP}",
        "  tensorweld chat HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8",
    )
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=number_in(int, 1), metavar="N", help="default: all that fit")
    add_sampling_flags(parser)
    return parser


def _read_message() -> str:
    prompts = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    lines = [input(prompts[0]).removesuffix("\r")]
    with contextlib.suppress(EOFError):
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input(prompts[1]).removesuffix("\r")]
    return clean_text("\n".join(lines)).strip()


def _answer(model: ExportedModel, messages: list[Any], arguments: argparse.Namespace) -> str:
    prompt, stats = model.tokenizer.encode(messages), model.stats()
    context = min(stats.max_length or _UNSTATED_CONTEXT, stats.capacity)
    if len(prompt) >= context:
        raise ValueError(f"the conversation would exceed {context} tokens; /reset starts again")
    most = min(arguments.max_new_tokens or context, context - len(prompt))
    settings = decoding(arguments) | {"max_new_tokens": most, "seed": arguments.seed}
    pieces = []
    with model.submit(messages, **settings) as request, contextlib.suppress(KeyboardInterrupt):
        for piece in request:
            pieces.append(piece)
            print(piece, end="", flush=True)
    print(flush=True)
    if request.finish_reason == "length":
        print(f"(the answer was cut at {most} tokens)", file=sys.stderr)
    return "".join(pieces)


def chat(words: list[str]) -> int:
    parser = _parser()
    arguments, checkpoint, options = parse_for_model(parser, words)
    if needs_calibration(options):
        parser.error("w8a8_static needs calibration: give it to 'tensorweld export'")
    model = open_model(checkpoint, arguments.dtype, options)
    if not model.tokenizer.has_template:
        raise ValueError("the model has no chat template; 'tensorweld generate' continues a text")
    if sys.stdin.isatty():
        importlib.import_module("readline")  # input() then edits lines, and keeps their history
        print(_HELP, file=sys.stderr)
    start = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages = start
    while True:
        try:
            text = _read_message()
            if text == "/exit":
                return 0
            if text == "/reset":
                messages = start
            elif text:
                asked = [*messages, {"role": "user", "content": text}]
                messages = [
                    *asked,
                    {"role": "assistant", "content": _answer(model, asked, arguments)},
                ]
        except EOFError:
            return 0
        except KeyboardInterrupt:
            print()
        except UnicodeError:
            print("tensorweld: the message is not UTF-8 text", file=sys.stderr)
        except ValueError as error:
            print(f"tensorweld: {error}", file=sys.stderr)
