"""The `tensorweld` script. It deals with models, and hands everything else to the C command."""

import os
import sys
import warnings
from typing import Any, NoReturn

from .. import _native
from .._options import is_model

BAD_INPUT, INTERRUPTED = 1, 130

_COMMAND = os.path.join(os.path.dirname(_native.__file__), "bin", "tensorweld")
_GRAPH_COMMANDS = ("opt", "explain", "check", "run", "bench", "estimate", "suggest", "plan")
_BARE_FLAGS = (
    "--json",
    "--csv",
    "--profile",
    "--prove",
    "--local-files-only",
    "--trust-remote-code",
)


def _c_command(words: list[str]) -> list[str]:
    """Built without the libraries for files, the command is a module that Python runs."""
    hosted = [sys.executable, os.path.join(os.path.dirname(_COMMAND), "hosted.py")]
    return [*([_COMMAND] if os.path.exists(_COMMAND) else hosted), *words]


def _arguments(words: list[str]) -> list[list[str]]:
    """Each flag with its value, and each other word alone."""
    arguments: list[list[str]] = []
    rest = iter(words)
    for word in rest:
        is_whole = not (word.startswith("--") or word == "-o") or "=" in word or word in _BARE_FLAGS
        value = None if is_whole else next(rest, None)
        arguments.append([word] if value is None else [word, value])
    return arguments


def _model_parser(command: str) -> Any:
    import argparse

    from .flags import add_dtype, add_hub_flags

    parser = argparse.ArgumentParser(f"tensorweld {command}", add_help=False, allow_abbrev=False)
    add_dtype(parser)
    add_hub_flags(parser)
    return parser


def _call(words: list[str], **settings: Any) -> Any:
    import subprocess  # only here, since every import delays the first token of `generate`

    return subprocess.run(_c_command(words), check=False, **settings)


def _print_help(command: str) -> int:
    status = _call([command, "--help"]).returncode
    flags = _model_parser(command).format_help().partition("\n\n")[2].splitlines()
    print("\nflags for a hub name or a folder in GRAPH's place:")
    print("\n".join(line for line in flags if line.startswith(" ")))
    return int(status)


def _refusal(command: str, words: list[str]) -> Any:
    """Flags are read before the graph is, so a mistake in them need not wait for a trace."""
    trial = _call([command, os.devnull, *words], capture_output=True, text=True)
    return None if os.devnull in trial.stderr else trial


def _stored_scheme_flags(command: str, checkpoint: Any, words: list[str]) -> list[str]:
    from .._estimate.stored_scheme import NEAREST_COMPILED, scheme_of_checkpoint

    given = {word.partition("=")[0].replace("_", "-") for word in words}
    scheme = None if "--quantize" in given else scheme_of_checkpoint(checkpoint)
    if not scheme:
        return []
    # Only the command knows which flags ask for a deployment, and so allow all schemes.
    if scheme in NEAREST_COMPILED and _refusal(command, [*words, "--quantize", scheme]):
        scheme = NEAREST_COMPILED[scheme]
    return ["--quantize", scheme]


def _run_on_model(command: str, model: str, arguments: list[list[str]]) -> Any:
    import tempfile

    from .._estimate.graph_cache import graph_of_model
    from .export import export
    from .flags import checkpoint_of

    parser = _model_parser(command)
    ours: list[str] = []
    theirs: list[str] = []
    for each in arguments:
        is_ours = each[0].partition("=")[0] in parser._option_string_actions
        (ours if is_ours else theirs).extend(each)
    flags = parser.parse_args(ours)
    if command == "run":  # it alone needs the real weights
        with tempfile.TemporaryDirectory() as folder:
            archive = os.path.join(folder, "model.pt2")
            export([model, "-o", archive, *ours])
            return _call([command, archive, *theirs]).returncode

    if command in ("estimate", "suggest", "plan"):
        if refusal := _refusal(command, theirs):
            print(refusal.stderr, end="", file=sys.stderr)
            return refusal.returncode
        theirs += _stored_scheme_flags(command, checkpoint_of(model, flags), theirs)
    with graph_of_model(checkpoint_of(model, flags), flags.dtype) as graph:
        return _call([command, str(graph), *theirs]).returncode


def _run(words: list[str]) -> int:
    command = words[0] if words else ""
    if command == "generate":
        from .generate import generate

        return generate(words[1:])
    if command == "chat":
        from .chat import chat

        return chat(words[1:])
    if command == "serve":
        from .serve import serve

        return serve(words[1:])
    if command == "export":
        from .export import export

        return export(words[1:])
    if command == "compare":
        from .compare import compare

        return compare(words[1:])

    if command in _GRAPH_COMMANDS:
        if {"-h", "--help"} & set(words):
            return _print_help(command)
        arguments = _arguments(words[1:])
        graph = next((each[0] for each in arguments if not each[0].startswith("-")), None)
        if graph and is_model(graph) and (command, graph) != ("check", "builtin"):
            arguments.remove([graph])
            return int(_run_on_model(command, graph, arguments))
    line = _c_command(words)
    os.execv(line[0], line)


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"tensorweld: warning: {message}\n"


def main() -> NoReturn:
    warnings.formatwarning = _format_warning
    try:
        sys.exit(_run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os._exit(BAD_INPUT)  # a normal exit would try to flush, and complain again
    except (OSError, ValueError, IndexError, MemoryError, RuntimeError, ImportError) as error:
        print(f"tensorweld: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
