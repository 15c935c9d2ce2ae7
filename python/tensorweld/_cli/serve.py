"""`tensorweld serve`: its flags, its socket and its model."""

import argparse
import contextlib
import os
import socket
import sys
from pathlib import Path
from typing import Any

from .. import _native
from .._files.encoder import ExportedEncoder
from .._files.exported import RANKS, SERVES, ExportedModel
from .._files.generator import bytes_in
from .._files.hub import Checkpoint
from .flags import clean_text, needs_calibration, number_in
from .models import model_parser, open_model, parse_for_model

_KEY_VARIABLE = "TENSORWELD_API_KEY"
_UNSTATED_CONTEXT = 4096


def _parser() -> argparse.ArgumentParser:
    parser = model_parser(
        "serve",
        "Serve a model through OpenAI's API. No answer depends on the other requests.",
        "  tensorweld serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8\n"
        "  tensorweld serve model.pt2 --host 0.0.0.0 --port 8080 --speculate lookup",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine alone")
    add("--port", type=number_in(int, 0, 65535), default=8000, help="default: 8000; 0 is any")
    add("--api-key", metavar="KEY", help=f"that clients must send; default: {_KEY_VARIABLE}")
    add("--served-model-name", metavar="NAME", help="default: MODEL, as it is written")
    add("--chat-template", type=Path, metavar="FILE", help="in the place of the model's own")
    add = parser.add_argument_group("limits").add_argument
    add("--max-model-len", type=number_in(int, 2), metavar="N", help="tokens of prompt and answer")
    add("--max-queue", type=number_in(int, 1), default=256, metavar="N", help="default: 256")
    add("--max-body-bytes", default="4MiB", metavar="SIZE", help="default: 4MiB")
    return parser


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a mistake shows at once. It listens only afterwards."""
    try:
        family, kind, protocol, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[
            0
        ]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(place)
    except OSError as error:
        raise OSError(f"cannot listen at {host}, port {port}: {error.strerror}") from None
    return bound


def _read_template(path: Path) -> str:
    from .._files.chat import variables_of

    try:
        template = clean_text(path.read_text("utf-8"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if "messages" not in variables_of(template):
        raise ValueError(f"{path} is no chat template: it does not read messages")
    return template


def _wanted_context(most: int, wanted: int | None) -> int:
    if wanted and 0 < most < wanted:
        raise ValueError(f"the model was made for {most} tokens, not for {wanted}")
    return wanted or most or _UNSTATED_CONTEXT


def _context(model: ExportedModel, wanted: int | None) -> int:
    stats = model.stats()
    context = _wanted_context(stats.max_length, wanted)
    if stats.capacity < context:
        lack = f"the KV cache's budget holds {stats.capacity} tokens, not {context}"
        if wanted:
            raise ValueError(f"{lack}: raise --kv-cache-bytes")
        print(f"{lack}, so that is the longest sequence", file=sys.stderr)
    if stats.unpaged_reason:
        print(f"sequences run one by one, without reuse: {stats.unpaged_reason}", file=sys.stderr)
    return min(context, stats.capacity)


def _open(checkpoint: Checkpoint, dtype: str, options: dict[str, Any], ranks: Any) -> Any:
    options = {SERVES: True} | options
    if ranks:
        default = _native.default_cache_bytes()
        budget = ranks.agree(bytes_in(options.get("kv_cache_bytes", default), "kv_cache_bytes"))
        options |= {RANKS: ranks, "kv_cache_bytes": budget}
        if not ranks.is_first:
            options.pop("speculate", None)
    return open_model(checkpoint, dtype, options)


def serve(words: list[str]) -> int:
    parser = _parser()
    arguments, checkpoint, options = parse_for_model(parser, words)
    if needs_calibration(options):
        parser.error("w8a8_static needs calibration: give it to 'tensorweld export'")
    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not key.strip():
        parser.error("the API key is empty")
    body_bytes = bytes_in(arguments.max_body_bytes, "--max-body-bytes")
    template = _read_template(arguments.chat_template) if arguments.chat_template else None
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's

    ranks = None
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        if "tp" not in options:
            parser.error("under torchrun, give --tp the number of its ranks")
        from .._server.ranks import Ranks

        ranks = Ranks()
    if ranks and not ranks.is_first:
        ranks.follow(_open(checkpoint, arguments.dtype, options, ranks)._generator)
        return 0

    from .._server.run import run, run_encoder
    from .._server.service import Settings

    with _bind(arguments.host, arguments.port) as bound, contextlib.ExitStack() as stack:
        model = _open(checkpoint, arguments.dtype, options, ranks)
        if ranks:
            stack.callback(ranks.stop)
        name = arguments.served_model_name or arguments.model
        if isinstance(model, ExportedEncoder):
            if template:
                raise ValueError("--chat-template is for a decoder, and this is an encoder")
            model.embed([0])
            context = _wanted_context(model.max_length, arguments.max_model_len)
            settings = Settings(name, context, key and key.strip(), body_bytes)
            run_encoder(model, bound, settings, arguments.max_queue)
            return 0
        model._first_step()  # a model that cannot run should never look healthy
        context = _context(model, arguments.max_model_len)
        run(
            model,
            bound,
            Settings(name, context, key and key.strip(), body_bytes),
            max_queue=arguments.max_queue,
            chat_template=template,
            heartbeat=ranks.heartbeat if ranks else lambda: None,
        )
    return 0
