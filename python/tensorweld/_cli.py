"""The `tensorweld` script. It deals with models, and hands everything else to the C command."""

import os
import sys
from typing import Any, NoReturn

from . import _native
from ._options import is_model

BAD_INPUT, BAD_USAGE, INTERRUPTED = 1, 2, 130

_COMMAND = os.path.join(os.path.dirname(_native.__file__), "bin", "tensorweld")
_GRAPH_COMMANDS = ("opt", "explain", "check", "run", "bench", "estimate")
_BARE_FLAGS = ("--json", "--csv", "--profile")


def _graph_position(words: list[str]) -> int | None:
    """Every other flag has a value."""
    position = 1
    while position < len(words) and words[position].startswith("--"):
        position += 1 if "=" in words[position] or words[position] in _BARE_FLAGS else 2
    return position if position < len(words) else None


def _take_dtype(words: list[str]) -> tuple[str, list[str]]:
    """The flag is the script's, and the other words are for the C command."""
    import argparse

    from ._flags import add_dtype

    parser = argparse.ArgumentParser(f"tensorweld {words[0]}", add_help=False, allow_abbrev=False)
    add_dtype(parser)
    known, others = parser.parse_known_args(words)
    return known.dtype, others


def _call(words: list[str], graph: object, **settings: Any) -> Any:
    import subprocess  # only here, since every import delays the first token of `generate`

    position = _graph_position(words) or len(words)
    replaced = [*words[:position], str(graph), *words[position + 1 :]]
    return subprocess.run([_COMMAND, *replaced], check=False, **settings)


def _run_on_model(model: str, words: list[str]) -> Any:
    import tempfile

    from ._export import export
    from ._graph_cache import graph_of_model

    dtype, words = _take_dtype(words)
    if words[0] == "run":  # it alone needs the real weights
        with tempfile.TemporaryDirectory() as folder:
            archive = os.path.join(folder, "model.pt2")
            export([model, "-o", archive, "--dtype", dtype])
            return _call(words, archive).returncode

    # Flags are read before the graph is, so a mistake in them need not wait for a trace.
    if words[0] == "estimate":
        trial = _call(words, os.devnull, capture_output=True, text=True)
        if os.devnull not in trial.stderr:
            print(trial.stderr, end="", file=sys.stderr)
            return trial.returncode
    with graph_of_model(model, dtype) as graph:
        return _call(words, graph).returncode


def _run(words: list[str]) -> int:
    if words[:1] == ["generate"]:
        from ._generate import generate

        return generate(words[1:])
    if words[:1] == ["export"]:
        from ._export import export

        return export(words[1:])

    position = _graph_position(words) if words[:1] and words[0] in _GRAPH_COMMANDS else None
    if position is None or not is_model(words[position]) or {"-h", "--help"} & set(words):
        os.execv(_COMMAND, ["tensorweld", *words])
    return int(_run_on_model(words[position], words))


def main() -> NoReturn:
    try:
        sys.exit(_run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os._exit(BAD_INPUT)  # a normal exit would try to flush, and complain again
    except (OSError, ValueError, IndexError, MemoryError, RuntimeError) as error:
        print(f"tensorweld: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
