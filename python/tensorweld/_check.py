"""Checking rules and rewrites. C chooses the inputs and compares; PyTorch runs what C cannot."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from . import _calls, _native
from ._engine import _describe
from ._foreign import _borrow
from ._options import Options, option_pairs
from ._text import DTYPE_CODES, DTYPES
from ._writer import GraphText

if TYPE_CHECKING:
    from ._native import EngineHandle, LentTensor

References = Mapping[Any, Callable[..., Any]]

_KINDS = {
    "Tensor": "tensor", "List[Tensor]": "tensors", "float": "float", "number": "float",
    "int": "int", "SymInt": "int", "List[int]": "ints", "List[SymInt]": "ints", "bool": "bool",
    "ScalarType": "dtype", "str": "str",
}  # fmt: skip


@dataclass(frozen=True)
class Finding:
    """`detail` is the counterexample, or says why the rule is unchecked."""

    rule: str
    verdict: Literal["passed", "refuted", "unchecked"]
    trials: int
    detail: str


@dataclass(frozen=True)
class Check:
    """True if every rule passed: one that is unchecked has not."""

    findings: tuple[Finding, ...]
    _text: str

    def _with(self, verdict: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == verdict]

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
        return bool(self.findings) and len(self.passed) == len(self.findings)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __repr__(self) -> str:
        return self._text.rstrip()


class _Host:
    """C calls these. What an operator raises comes back as a string."""

    def __init__(self, references: References) -> None:
        self._references = {
            str(getattr(name, "_qualname", name))
            .replace("::", ".")
            .removesuffix(_calls.DEFAULT): function
            for name, function in references.items()
        }
        self._signatures: dict[str, str | None] = {}  # C reads these in place

    def signature(self, name: str) -> str | None:
        operator = _calls.find_operator(name)
        described = []
        for parameter in operator._schema.arguments if operator else ():
            kind = str(parameter.real_type)
            inner = (
                kind.removeprefix("Optional[").removesuffix("]") if "Optional" in kind[:8] else kind
            )
            described.append(f"{parameter.name}:{_KINDS.get(inner, 'str')}{'?' * (inner != kind)}")
        return self._signatures.setdefault(name, " ".join(described) if operator else None)

    def _run(self, name: str, arguments: _calls.Arguments) -> list[torch.Tensor] | str:
        reference = self._references.get(name.removesuffix(_calls.DEFAULT))
        try:
            with torch.no_grad():
                return _calls.call_functionally(_calls.require_operator(name), arguments, reference)
        except Exception as error:
            return f"{name} raises {type(error).__name__}: {(str(error).splitlines() or [''])[0]}"

    def describe(
        self,
        name: str,
        text: str,
        operands: Sequence["LentTensor"],
        integers: Sequence[int],
        _: object,
    ) -> list[tuple[int, tuple[int, ...]]] | str:
        ones = [torch.ones(shape, dtype=DTYPES[code]) for _, code, shape, *_ in operands]
        results = self._run(name, _calls.lent_arguments(text, ones, integers))
        if isinstance(results, str):
            return results
        return [(DTYPE_CODES.get(each.dtype, -1), tuple(each.shape)) for each in results]

    def call(
        self,
        name: str,
        text: str,
        operands: Sequence["LentTensor"],
        integers: Sequence[int],
        lent: Sequence["LentTensor"],
    ) -> str | None:
        tensors = [_borrow(each).clone(memory_format=torch.contiguous_format) for each in operands]
        results = self._run(name, _calls.lent_arguments(text, tensors, integers))
        if isinstance(results, str):
            return results
        targets = list(map(_borrow, lent))
        shown = [[f"{t.dtype} {list(t.shape)}" for t in each] for each in (results, targets)]
        if shown[0] != shown[1]:
            return f"{name} returns {', '.join(shown[0])}, not {', '.join(shown[1])}"
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
        return None


def _parse(described: str, text: str) -> Check:
    return Check(tuple(Finding(**each) for each in json.loads(described)["findings"]), text)


def check_rules(
    engine: "EngineHandle",
    rule: str | None,
    references: References,
    *,
    builtin: bool = False,
    trials: int = 0,
    seed: int = 0,
    tolerance: float = 0.0,
) -> Check:
    settings = (_Host(references), builtin, rule, trials, seed, tolerance)
    return _parse(*_native.check_rules(engine, settings))


def _trace(function: Callable[..., Any], args: Any) -> tuple[GraphModule, list[torch.Tensor]]:
    """On the real values, so that a branch on them is taken. A module's weights are inputs too."""
    is_module = isinstance(function, torch.nn.Module)
    state = dict([*function.named_parameters(), *function.named_buffers()]) if is_module else {}  # type: ignore[attr-defined]
    leaves, structure = tree_flatten((state, args))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
        weights, given = tree_unflatten(filled.values(), structure)
        run = torch.func.functional_call
        returned = run(function, weights, given) if is_module else function(*given)  # type: ignore[arg-type]
        written = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
        return [each for each in tree_leaves(returned) if isinstance(each, torch.Tensor)] + written

    inputs = [leaves[i].detach() for i in places]
    with torch.no_grad():
        trace = make_fx(dispatch_functionalize(call), _error_on_data_dependent_ops=False)
        return trace(*inputs), inputs


def check_function(
    engine: "EngineHandle",
    function: Callable[..., Any],
    args: Any,
    references: References,
    *,
    tolerance: float = 0.0,
) -> Check:
    module, inputs = _trace(function, args)
    module.graph.eliminate_dead_code()
    given = iter(inputs)
    tensors = [
        next(given) if node.op == "placeholder" else getattr(module, str(node.target))
        for node in module.graph.nodes
        if node.op in ("placeholder", "get_attr")
    ]
    described = b"".join(_describe(each, each.data_ptr()) for each in tensors)
    text = GraphText(module.graph).text
    if isinstance(function, torch.nn.Module):  # its parameters come first, and may be quantised
        text = text.replace("\ninput ", "\nparam ", len(list(function.parameters())))
    settings = (_Host(references), False, None, 0, 0, tolerance)
    return _parse(*_native.check_graph(engine, text, described, settings))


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
    CPU. The settings are `tolerance` and, for rules, `trials` and `seed`.
    """
    pairs = option_pairs(options or {})
    if subject is not None and not callable(subject):
        pairs.append((b"rules", os.fsencode(subject)))
    engine = _native.create_engine([*pairs, (b"threads", b"1")])
    if callable(subject):
        return check_function(engine, subject, args, references or {}, **settings)
    return check_rules(engine, None, references or {}, builtin=subject is None, **settings)
