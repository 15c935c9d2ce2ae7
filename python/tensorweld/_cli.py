"""The `tensorweld` script. It deals with models, and hands everything else to the C command."""

import os
import sys
from typing import NoReturn

from . import _native

BAD_INPUT, BAD_USAGE, INTERRUPTED = 1, 2, 130

_COMMAND = os.path.join(os.path.dirname(_native.__file__), "bin", "tensorweld")
_GRAPH_COMMANDS = ("opt", "explain", "check", "run", "bench")
_BARE_FLAGS = ("--json", "--profile")


def _graph_position(words: list[str]) -> int | None:
    """Every other flag has a value."""
    position = 1
    while position < len(words) and words[position].startswith("--"):
        position += 1 if "=" in words[position] or words[position] in _BARE_FLAGS else 2
    return position if position < len(words) else None


def _is_model(word: str) -> bool:
    """A folder, or a hub name: anything that is neither a file nor named like one."""
    if os.path.exists(word):
        return os.path.isdir(word)
    return not word.startswith((".", "/", "-")) and not word.endswith((".tw", ".pt2", ".rules"))


def _run(words: list[str]) -> int:
    if words[:1] == ["generate"]:
        from ._generate import generate

        return generate(words[1:])
    if words[:1] == ["export"]:
        from ._export import export

        return export(words[1:])

    position = _graph_position(words) if words[:1] and words[0] in _GRAPH_COMMANDS else None
    if position is None or not _is_model(words[position]) or {"-h", "--help"} & set(words):
        os.execv(_COMMAND, ["tensorweld", *words])

    import subprocess  # only here, since every import delays the first token of `generate`
    import tempfile
    from pathlib import Path

    from ._export import export
    from ._model_text import model_text

    with tempfile.TemporaryDirectory() as folder:
        if words[0] == "run":  # it alone needs the real weights
            graph = Path(folder) / "model.pt2"
            export([words[position], "-o", str(graph)])
        else:
            graph = Path(folder) / "model.tw"
            graph.write_text(model_text(words[position]), encoding="utf-8")
        words[position] = str(graph)
        return subprocess.run([_COMMAND, *words], check=False).returncode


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
