"""`tensorweld.suggest`."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _native
from .._storage import replacing
from .estimator import Estimator
from .graph_cache import temporary_file

_CASE = ("tp", "batch", "tokens", "context", "ranks_per_host", "sizes")


@dataclass(frozen=True)
class Suggestion:
    """A fusion that no rule has. `rules` has its definition and its rule, for `add_rules`."""

    name: str
    operators: tuple[str, ...]
    source: str | None
    count: int
    gain_ms: float
    proved: bool
    rules: str = field(repr=False)
    kernel: str = field(repr=False)
    test: str = field(repr=False)

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Writes its three files, and returns the path of the rules. People edit these files, so
        one that holds something else is an error."""
        texts = {"{}.rules": self.rules, "{}.py": self.kernel, "test_{}.py": self.test}
        for pattern, text in texts.items():
            path = Path(folder, pattern.format(self.name))
            if path.exists() and path.read_bytes() != text.encode():
                raise FileExistsError(
                    f"{path} holds something else: remove it, or choose another folder"
                )
            with replacing(path) as partial:
                partial.write_text(text, encoding="utf-8")
        return Path(folder, f"{self.name}.rules")


def _as_file(
    graph: Any, args: tuple[Any, ...] | None, options: dict[str, Any]
) -> AbstractContextManager[Any]:
    if args is None and not hasattr(getattr(graph, "graph", graph), "nodes"):
        return nullcontext(graph)
    from .._fx.for_rewriting import GraphText  # these import PyTorch
    from .._fx.groups import Groups
    from .._rewrite.check import trace_with_values
    from .._rewrite.manager import require_values

    module: Any = graph if args is None else trace_with_values(graph, args, with_sources=True)[0]
    require_values(nodes := getattr(module, "graph", module))
    groups = Groups(options.get("tp")) if options.get("dialect") == "vllm_ascend" else None
    return temporary_file("graph.tw", GraphText(nodes, groups=groups).text)


def suggest(
    graph: Any,
    device: str | os.PathLike[str] = "host",
    *,
    args: tuple[Any, ...] | None = None,
    **options: Any,
) -> list[Suggestion]:
    """What is left to fuse, from the greatest gain down. `graph` is as for `estimate`, or an FX
    graph, or a function or a module with its `args`. The rest is as for one case of `estimate`."""
    _native.load_device(os.fsencode(device))  # an unknown one should not wait for a trace
    with _as_file(graph, args, options) as file:
        case = {key: options.pop(key) for key in _CASE if key in options}
        estimator = Estimator(file, **options)
    found = estimator._asker(device, **case)(_native.suggest)
    return [
        Suggestion(name, tuple(operators.split()), source and os.fsdecode(source), *rest)
        for name, operators, source, *rest in found
    ]
