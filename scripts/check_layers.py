"""Fails if an include or an import goes against the layers, or if modules make a circle.

docs/architecture.md describes the layers. A C module is a header with the source of the same name.
An import counts wherever it stands, so one inside a function is no way round.
"""

import argparse
import ast
import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# What each C folder may include besides itself, the public headers, and whatever those may.
C_LAYERS = {
    "src/base": [],
    "src/ir": ["src/base"],
    "src/import": ["src/ir"],
    "src/rewrite": ["src/ir"],
    "src/symbolic": ["src/rewrite"],
    "src/passes": ["src/import", "src/rewrite"],
    "src/kernels": ["src/base"],
    "src/comm": ["src/kernels"],
    "src/rounding": ["src/kernels"],
    "src/runtime": ["src/ir", "src/comm", "src/rounding"],
    "src/cost": ["src/ir"],
    "src/engine": ["src/passes", "src/runtime", "src/cost"],
    "src/generate": ["src/engine"],
    "src/check": ["src/engine", "src/symbolic"],
    "src/emit": ["src/engine", "src/symbolic"],
    "src/report": ["src/engine"],
    "src/estimate": ["src/report"],
    "src/suggest": ["src/estimate", "src/emit"],
    "src/deploy": ["src/estimate", "src/generate"],
    "src/cli": [],
    "python/extension": [],
    "python/stdlib": ["src/import"],  # it stands in for the libraries that the importer calls
}
PUBLIC = "include/tensorweld"

# Each may import those before it. The other flat modules come first.
PACKAGE = "python/tensorweld"
PYTHON_LAYERS = [
    "_files", "_fx", "_runtime", "_ops", "_rewrite", "_transformers", "_checkpoints", "_compile",
    "_export", "_estimate", "_compare", "_server", "_cli", "integrations", "__init__", "__main__",
]  # fmt: skip
MOST_FLAT_MODULES = 12

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)

Uses = dict[str, set[str]]


def _c_uses(root: Path) -> Uses:
    """By the path of each module, without its ending."""
    uses: Uses = {}
    for path in sorted(p for top in ("include", "src", "python") for p in (root / top).rglob("*")):
        if path.suffix in (".c", ".h", ".def"):
            used = uses.setdefault(path.relative_to(root).with_suffix("").as_posix(), set())
            for name in _INCLUDE.findall(path.read_text("utf-8")):
                places = (folder / name for folder in (path.parent, root / "src", root / "include"))
                if found := next(filter(Path.is_file, places), None):
                    used.add(found.resolve().relative_to(root).with_suffix("").as_posix())
    return uses


def _c_layer(module: str) -> str:
    return "/".join(module.split("/")[:2])


def _below(layer: str) -> set[str]:
    return {layer, PUBLIC}.union(*map(_below, C_LAYERS.get(layer, [])))


def _c_faults(root: Path) -> Iterator[str]:
    uses = _c_uses(root)
    for module, used in uses.items():
        layer = _c_layer(module)
        if layer not in (*C_LAYERS, PUBLIC):
            yield f"{module} is in no layer"
            continue
        for other in sorted(used):
            if _c_layer(other) not in _below(layer):
                yield f"{module} includes {other}, which {layer} may not use"
    yield from _circle(uses)


def _imported(path: Path, package: list[str]) -> Iterator[list[str]]:
    """Each name that the file imports, as its parts from `tensorweld` on."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            start += node.module.split(".") if node.module else []
            yield from ([*start, each.name] for each in node.names)


def _python_uses(folder: Path) -> Uses:
    paths = {
        ".".join(path.relative_to(folder).with_suffix("").parts): path
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.pyi")])
    }
    uses: Uses = {module: set() for module in paths}
    for module, path in paths.items():
        for first, *parts in _imported(path, [folder.name, *module.split(".")[:-1]]):
            # The last part is a module, or a name in a module or in a package's __init__.
            choices = (parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"])
            if first == folder.name:
                uses[module].add(next(filter(paths.__contains__, map(".".join, choices)), module))
    return uses


def _python_rank(module: str) -> int:
    layer = module.split(".")[0]
    return PYTHON_LAYERS.index(layer) if layer in PYTHON_LAYERS else -1


def _python_faults(root: Path) -> Iterator[str]:
    uses = _python_uses(root / PACKAGE)
    if (flat := sum("." not in module for module in uses)) > MOST_FLAT_MODULES:
        yield f"{flat} modules lie flat in {PACKAGE}, and at most {MOST_FLAT_MODULES} may"
    for module, used in uses.items():
        if "." in module and _python_rank(module) < 0:
            yield f"{module} is in no layer"
        for other in sorted(used):
            if _python_rank(other) > _python_rank(module):
                yield f"{module} imports {other}, which is in a later layer"
    yield from _circle(uses)


def _circle(uses: Uses) -> Iterator[str]:
    try:
        TopologicalSorter({name: sorted(used - {name}) for name, used in uses.items()}).prepare()
    except CycleError as error:
        yield "a circle: " + " uses ".join(reversed(error.args[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parents[1])
    root = parser.parse_args().root.resolve()
    sys.exit("\n".join([*_c_faults(root), *_python_faults(root)]) or None)


if __name__ == "__main__":
    main()
