"""Checking rules and rewrites. C chooses the inputs and compares the results."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .. import _native
from .._fx.for_rewriting import GraphText
from .._ops.library import register_defined
from .._options import Options, option_pairs
from .._runtime.weights import describe
from .._torch import dispatch_functionalize, pytree
from .check_host import Host, References, layouts_in

if TYPE_CHECKING:
    from .._native import EngineHandle


@dataclass(frozen=True)
class Finding:
    """`detail` is the counterexample, or says why the rule is unchecked or has no proof."""

    rule: str
    verdict: Literal["proved", "passed", "refuted", "unchecked"]
    trials: int
    detail: str


@dataclass(frozen=True)
class Check:
    """True if every rule was proved or passed."""

    findings: tuple[Finding, ...]
    _text: str

    def _with(self, verdict: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == verdict]

    @property
    def proved(self) -> list[Finding]:
        return self._with("proved")

    @property
    def passed(self) -> list[Finding]:
        return self._with("passed")

    @property
    def refuted(self) -> list[Finding]:
        return self._with("refuted")

    @property
    def unchecked(self) -> list[Finding]:
        return self._with("unchecked")

    def __bool__(self) -> bool:
        return bool(self.findings) and not self.refuted and not self.unchecked

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __repr__(self) -> str:
        return self._text.rstrip()


def _parse(described: str, text: str) -> Check:
    return Check(tuple(Finding(**each) for each in json.loads(described)["findings"]), text)


def check_rules(
    engine: "EngineHandle",
    rule: str | None,
    references: References,
    *,
    builtin: bool = False,
    prove: bool = False,
    trials: int = 0,
    seed: int = 0,
    tolerance: float = 0.0,
) -> Check:
    settings = (Host(references), builtin, rule, trials, seed, tolerance)
    return _parse(*_native.check_rules(engine, settings, prove))


def trace_with_values(
    function: Callable[..., Any], args: Any, with_sources: bool = False
) -> tuple[GraphModule, list[torch.Tensor]]:
    """On the real values, so that a branch on them is taken. A module's weights are inputs too."""
    is_module = isinstance(function, torch.nn.Module)
    state = dict([*function.named_parameters(), *function.named_buffers()]) if is_module else {}  # type: ignore[attr-defined]
    leaves, structure = pytree.tree_flatten((state, args))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        weights, given = pytree.tree_unflatten(filled.values(), structure)
        run = torch.func.functional_call
        returned = run(function, weights, given) if is_module else function(*given)  # type: ignore[arg-type]
        written = [each for each in pytree.tree_leaves(given) if isinstance(each, torch.Tensor)]
        return [
            each for each in pytree.tree_leaves(returned) if isinstance(each, torch.Tensor)
        ] + written

    inputs = [leaves[i].detach() for i in places]
    with torch.no_grad():
        trace = make_fx(
            dispatch_functionalize(call),
            _error_on_data_dependent_ops=False,
            record_stack_traces=with_sources,
        )
        return trace(*inputs), inputs


def check_function(
    engine: "EngineHandle",
    function: Callable[..., Any],
    args: Any,
    references: References,
    rewrite: Callable[[GraphModule], object] | None = None,
    *,
    tolerance: float = 0.0,
) -> Check:
    """The graph that `rewrite` makes shows how each kernel's operands will lie in memory."""
    module, inputs = trace_with_values(function, args)
    module.graph.eliminate_dead_code()
    given = iter(inputs)
    tensors = [
        next(given) if node.op == "placeholder" else getattr(module, str(node.target))
        for node in module.graph.nodes
        if node.op in ("placeholder", "get_attr")
    ]
    described = b"".join(map(describe, tensors))
    text = GraphText(module.graph).text
    if isinstance(function, torch.nn.Module):  # its parameters come first, and may be quantised
        text = text.replace("\n  input ", "\n  param ", len(list(function.parameters())))
    if rewrite:
        rewrite(module)
    for layouts in layouts_in(module.graph) if rewrite else [{}]:
        settings = (Host(references, layouts), False, None, 0, 0, tolerance)
        result = _parse(*_native.check_graph(engine, text, described, settings))
        if not result:
            break
    return result


def check(
    subject: str | os.PathLike[str] | Callable[..., Any] | None = None,
    *args: Any,
    options: Options | None = None,
    references: References | None = None,
    **settings: Any,
) -> Check:
    """Checks the rules of a file or, given a function or a model and its arguments, each rewrite
    of its graph. Without either, it checks the built-in rules.

    `references` maps a custom operator, or its name, to a function that stands in for it on the
    CPU. The settings are `tolerance` and, for rules, `prove`, `trials` and `seed`.
    """
    pairs = option_pairs(options or {})
    if subject is not None and not callable(subject):
        pairs.append((b"rules", os.fsencode(subject)))
    engine = _native.create_engine([*pairs, (b"threads", b"1")])
    register_defined(_native.definitions(engine))
    if callable(subject):
        return check_function(engine, subject, args, references or {}, **settings)
    return check_rules(engine, None, references or {}, builtin=subject is None, **settings)
