"""Rewriting FX graphs in place, for any device."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from .. import _native
from .._fx.edits import Editor
from .._fx.fake import refresh
from .._fx.for_rewriting import GraphText
from .._fx.groups import Groups
from .._fx.host import HostOperators, Unfit
from .._garbage import without_collection
from .._ops import inductor
from .._ops.library import register_defined
from .._options import option_pairs
from .._report import Report, parse_report
from .._torch import CustomGraphPass, inductors_decompositions, is_inductor_loaded
from .check import Check, check_function, check_rules
from .replacement import Replacement, current_graph
from .traits import traits


class Range(NamedTuple):
    """Of token counts, with both ends. An open one ends at infinity."""

    start: int
    end: float


def _as_range(given: Any) -> Range:
    start, end = (given.start, given.end) if hasattr(given, "end") else given
    chosen = Range(1 if start is None else int(start), math.inf if end is None else end)
    if not 0 <= chosen.start <= chosen.end:
        raise ValueError(f"{given} is no range of token counts")
    return chosen


class PassManager(CustomGraphPass):
    """Runs tensorweld's passes on an FX graph of ATen operators, and changes only what fuses.

    It takes the options of `tensorweld.compile`, and can be Inductor's
    `post_grad_custom_post_pass`. With `builtin=False`, only your own rules form anything. `report`
    is that of the latest call.
    """

    def __init__(self, *, builtin: bool = True, **options: Any) -> None:
        if not isinstance(builtin, bool):
            raise _native.OptionError(f"builtin takes True or False, not {builtin!r}")
        pairs = option_pairs(options)
        if not builtin and b"quantize" in dict(pairs):
            raise _native.OptionError("quantize is a built-in pass, which builtin=False turns off")
        self._options = options | {"builtin": builtin}
        self._has_dialect = dict(pairs).get(b"dialect", b"tensorweld") != b"tensorweld"
        self._ruled_out: dict[str, str] = {}
        self._engine = _native.create_engine([*pairs, (b"threads", b"1")])
        register_defined(_native.definitions(self._engine))
        self._tp = int(dict(pairs)[b"tp"]) if b"tp" in dict(pairs) else None
        self._names_groups = dict(pairs).get(b"dialect") == b"vllm_ascend"
        self._additions: list[tuple[str, tuple[Any, ...]]] = []  # the calls that would make a copy
        self._replacements: dict[str, list[Replacement]] = {}
        self._undecomposed: list[Callable[[Any], object]] = []
        self._passes: list[tuple[int, Callable[[Graph], Any]]] = []
        self._digest = hashlib.sha256(_native.build_facts()[0].encode())
        for key, value in sorted(pairs, key=lambda pair: pair[0]):
            self._note(key, Path(os.fsdecode(value)).read_bytes() if key == b"rules" else value)
        if not builtin:
            self._note("builtin", builtin)
        self._variants: dict[Any, PassManager] = {}  # for Inductor
        self.report = Report()

    def _note(self, *things: Any) -> None:
        self._digest.update(repr([list(traits(thing)) for thing in things]).encode())

    def uuid(self) -> str:
        """Changes with the options, the rules and the passes, so that Inductor's caches do too."""
        return self._digest.hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._options, self._additions)

    # Setting up

    def add_rules(self, text: str, name: str = "<rules>") -> None:
        """Adds rules from the text of a rule file. `name` is for errors."""
        _native.add_rules(self._engine, text, name)
        register_defined(_native.definitions(self._engine))
        self._note(text)
        self._additions.append(("add_rules", (text, name)))

    def register_replacement(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        example_inputs: Sequence[Any],
        scalar_workaround: Mapping[str, int | float] | None = None,
        extra_check: Callable[..., Any] | None = None,
        level: int = 0,
        name: str | None = None,
        token_range: Any = None,
        strided: bool = False,
    ) -> None:
        """Replaces what `pattern` computes with what `replacement` does, at any shape and dtype.

        The parameters in `scalar_workaround` match any number. `extra_check` takes a `Match`, or
        those of the pattern's parameters that it names. The replacement's custom operators get
        contiguous operands, unless `strided` says that they take any.
        """
        given = (pattern, replacement, example_inputs, scalar_workaround, extra_check)
        if name in self._replacements:
            raise ValueError(f"there is already a rule called '{name}'")
        chosen = name or self._free_name(pattern)
        start, end = _as_range(token_range or (0, None))
        settings = (chosen, level, start, 0 if end == math.inf else int(end))

        def add(decompositions: Any) -> Replacement:
            scalars = scalar_workaround or {}
            made = Replacement(*given[:3], scalars, extra_check, decompositions)
            known = self._replacements.get(chosen, [])
            if all(made.patterns != each.patterns for each in known):
                _native.add_replacement(
                    self._engine, made, *settings, made.patterns, made.example, made.scalars
                )
                if strided:
                    _native.allow_strides(self._engine, chosen)
                self._replacements[chosen] = [*known, made]
            return made

        try:
            plain = add(None)
        except ValueError as error:
            raise ValueError(f"{_place_of(pattern)}{error}") from None
        self._undecomposed.append(add)
        self._note(
            settings, plain.patterns, plain.example, pattern, replacement, extra_check, strided
        )
        self._additions.append(
            ("register_replacement", (*given, level, chosen, token_range, strided))
        )

    def _free_name(self, pattern: Callable[..., Any]) -> str:
        stem = (
            re.sub(r"\W", "", getattr(pattern, "__name__", "pattern"), flags=re.ASCII) or "pattern"
        )
        names = (stem if i == 1 else f"{stem}.{i}" for i in range(1, len(self._replacements) + 2))
        return next(name for name in names if name not in self._replacements)

    def add(self, graph_pass: Callable[[Graph], Any], before: str | None = None) -> None:
        """Runs `graph_pass` on the graph after the built-in passes, or before the one named.

        If it has a method `is_applicable_for_range`, that is asked first.
        """
        if not callable(graph_pass):
            raise TypeError(f"a pass is called with a graph, and {graph_pass!r} cannot be")
        names = _native.pass_names()
        if before is not None and before not in names:
            raise _native.OptionError(f"unknown pass '{before}'; the passes are {', '.join(names)}")
        place = len(names) if before is None else names.index(before)
        self._passes = sorted([*self._passes, (place, graph_pass)], key=lambda pair: pair[0])
        self._note(place, graph_pass)
        self._additions.append(("add", (graph_pass, before)))

    def rule_out(self, operator: str, reason: str) -> None:
        """Keeps the dialect from calling an operator, as where this device lacks its kernel. The
        misses give the reason."""
        self._ruled_out[operator.removesuffix(".default")] = reason
        self._note(operator)
        self._additions.append(("rule_out", (operator, reason)))

    # Running

    def _write(self, graph: Graph) -> GraphText:
        return GraphText(graph, groups=Groups(self._tp) if self._names_groups else None)

    def _plan(
        self,
        written: GraphText,
        tokens: int,
        before: str | None,
        wants_page: bool = False,
        missing: tuple[tuple[str, str], ...] = (),
    ) -> tuple[dict[str, Any], Report, str | None]:
        users_only = not self._options["builtin"]
        token = current_graph.set(written)
        try:
            edits, report, page = _native.edit(
                self._engine, written.text, tokens, before, wants_page, missing, users_only
            )
        finally:
            current_graph.reset(token)
        return json.loads(edits), parse_report(report), page

    @without_collection()
    def _edit(
        self, graph: Graph, tokens: int, before: str | None, wants_page: bool
    ) -> tuple[Report, str | None]:
        """Plans again when a plan shows stale metadata, or calls what this process cannot."""
        host, written = HostOperators(self._ruled_out), self._write(graph)
        missing: dict[str, str] = {}
        may_be_stale = True
        while True:
            plan = self._plan(written, tokens, before, wants_page, tuple(missing.items()))
            edits, report, page = plan
            may_be_stale = may_be_stale and refresh(
                graph, written.by_signature(edits.get("opaque", ()))
            )
            if may_be_stale:
                written = self._write(graph)
                continue
            absent = host.missing(edits["steps"]) if self._has_dialect else {}
            if absent.keys() - missing.keys():
                missing |= absent
                continue
            try:
                Editor(written, host).carry_out(edits)
                return report, page
            except Unfit as unfit:
                if unfit.operator in missing or not self._has_dialect:  # the user's rule calls it
                    raise unfit.__cause__ or unfit from None
                missing[unfit.operator] = str(unfit)
                written = self._write(graph)

    def _follow_inductor(self) -> None:
        """Its graphs are decomposed, so the patterns must be too. One may not survive that."""
        while self._undecomposed and is_inductor_loaded():
            with contextlib.suppress(ValueError):
                self._undecomposed.pop(0)(inductors_decompositions())

    def _variant(self, options: dict[str, Any]) -> "PassManager":
        key = (*options.items(), len(self._additions))
        if key not in self._variants:
            self._variants[key] = _rebuild(self._options | options, self._additions)
        return self._variants[key]

    def _due_passes(self, graph: Graph, tokens: Range | None) -> list[tuple[int, Any]]:
        if tokens is None and any(hasattr(p, "is_applicable_for_range") for _, p in self._passes):
            count = self._plan(self._write(graph), 0, "canonicalise")[0]["tokens"]
            tokens = Range(1, math.inf) if count is None else Range(count, count)
        return [
            (place, each)
            for place, each in self._passes
            if getattr(each, "is_applicable_for_range", lambda _: True)(tokens)
        ]

    def __call__(  # type: ignore[override]
        self,
        graph: Graph | GraphModule,
        compile_range: Any = None,
        *,
        html: str | os.PathLike[str] | None = None,
    ) -> Report:
        """`compile_range` has the first and last token count that the graph will run with. `html`
        names a file for the page that shows each pass."""
        module = graph if isinstance(graph, GraphModule) else None
        own = graph.graph if isinstance(graph, GraphModule) else graph
        require_values(own)
        if further := inductor.further_options(own, self._options, bool(self._passes)):
            self.report = self._variant(further)(graph, compile_range, html=html)
            return self.report
        self._follow_inductor()
        tokens = None if compile_range is None else _as_range(compile_range)
        passes, names = self._due_passes(own, tokens), _native.pass_names()
        total = Report()
        for stop in sorted({place for place, _ in passes} | {len(names)}):
            is_last = stop == len(names)
            report, page = self._edit(
                own, max(tokens.start, 1) if tokens else 0, None if is_last else names[stop],
                is_last and html is not None,
            )  # fmt: skip
            total.formed += report.formed
            total.fired += report.fired
            total.rewrite_ms += report.rewrite_ms
            total.misses, total.unknown = report.misses, report.unknown
            for each in (each for place, each in passes if place == stop):
                each(own)
        if module is not None:
            module.recompile()
        if html is not None and page is not None:
            Path(html).write_text(page, "utf-8")
        self.report = total
        return total

    def check(
        self,
        subject: str | Callable[..., Any] | None = None,
        *args: Any,
        references: Mapping[Any, Callable[..., Any]] | None = None,
        **settings: Any,
    ) -> Check:
        """Runs both sides of your rules, or of the one named, on generated inputs. Given a
        function or a model and its arguments, it checks each rewrite of that graph.

        The rest is as for `tensorweld.check`.
        """
        if callable(subject):
            copy = self._variant({})  # it has a report of its own
            return check_function(self._engine, subject, args, references or {}, copy, **settings)
        return check_rules(self._engine, subject, references or {}, **settings)


def _rebuild(options: dict[str, Any], additions: list[tuple[str, tuple[Any, ...]]]) -> PassManager:
    manager = PassManager(**options)
    for method, arguments in additions:
        getattr(manager, method)(*arguments)
    return manager


def _place_of(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}: " if code else ""


def require_values(graph: Any) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"a PassManager rewrites an fx.Graph or a GraphModule, not {type(graph).__name__}"
        )
    inputs = graph.find_nodes(op="placeholder")
    if inputs and not any("val" in node.meta for node in inputs):
        raise ValueError(
            'the graph has no meta["val"]: a PassManager needs ATen operators with their types, as '
            "make_fx, torch.export and AOTAutograd give them"
        )
