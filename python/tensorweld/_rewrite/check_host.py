"""Running for a check the operators that C has no kernel for, and watching what they do."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_arg

from .._fx import calls
from .._fx.text import DTYPE_CODES, DTYPES
from .._runtime.foreign import borrow
from .._torch import OpOverload, pytree, qualified_name, runs_on_cpu, schema, storage_id

if TYPE_CHECKING:
    from .._native import LentTensor

References = Mapping[Any, Callable[..., Any]]

_GROUP_KEYWORDS = ("our_rank", "our_group")  # in a rule, and in no schema; see _fx/groups.py
_KINDS = {
    "Tensor": "tensor", "List[Tensor]": "tensors", "float": "float", "number": "float",
    "int": "int", "SymInt": "int", "List[int]": "ints", "List[SymInt]": "ints", "bool": "bool",
    "ScalarType": "dtype", "str": "str",
}  # fmt: skip


class Place(NamedTuple):
    """Where an operand lies. `memory` is the position of the first operand that has the same."""

    memory: int
    strides: tuple[int, ...]
    offset: int


Layouts = Mapping[Any, tuple[Place, ...]]  # by an operator and its operands' types


def _operands(given: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    leaves = [(name, leaf) for name, value in given.items() for leaf in pytree.tree_leaves(value)]
    return [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor)]


def _key(operator: OpOverload, given: Mapping[str, Any]) -> Any:
    return operator, *((name, each.dtype, each.shape) for name, each in _operands(given))


def _places(tensors: Sequence[Tensor], memory_of: Callable[[Tensor], int]) -> tuple[Place, ...]:
    memories = [(memory_of(each), each.dtype) for each in tensors]
    return tuple(
        Place(memories.index(memory), each.stride(), int(each.storage_offset()))
        for each, memory in zip(tensors, memories, strict=True)
    )


def layouts_in(graph: Graph) -> Iterator[Layouts]:
    """Those of the graph's custom calls. Calls of one type may differ, so it can take several."""
    found: dict[Any, dict[tuple[Place, ...], None]] = {}
    for operator, arguments in filter(None, map(calls.custom_call, graph.nodes)):
        values = map_arg(arguments, lambda node: node.meta.get("val"))
        given = calls.bind(operator, values)
        places = _places([each for _, each in _operands(given)], storage_id)
        found.setdefault(_key(operator, given), {})[places] = None
    for turn in range(max(map(len, found.values()), default=1)):
        yield {key: list(each)[turn % len(each)] for key, each in found.items()}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _copies(tensors: Sequence[Tensor], places: Sequence[Place]) -> list[Tensor]:
    """Each memory is long enough for a kernel that takes its operands to be contiguous."""
    lengths: dict[int, int] = {}
    for tensor, (memory, strides, offset) in zip(tensors, places, strict=True):
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
        lengths[memory] = max(lengths.get(memory, 0), offset + max(span, tensor.numel()))
    memories = {memory: tensors[memory].new_zeros(length) for memory, length in lengths.items()}
    copies = []
    for tensor, (memory, strides, offset) in zip(tensors, places, strict=True):
        copies.append(memories[memory].as_strided(tensor.shape, strides, offset))
        once = tuple(slice(None) if step else slice(1) for step in strides)
        copies[-1][once] = tensor[once]
    return copies


class Ranks(NamedTuple):
    """What the reference of a collective gets. `gather` gives every rank's tensor, in order."""

    rank: int
    size: int
    gather: Callable[[Tensor], list[Tensor]]


class _Meeting:
    """Of the threads that a check's ranks run on."""

    def __init__(self, size: int) -> None:
        self._barrier = threading.Barrier(size, timeout=10)
        self._tensors: dict[int, Tensor] = {}

    def gather(self, rank: int, tensor: Tensor) -> list[Tensor]:
        self._tensors[rank] = tensor.clone()
        try:
            self._barrier.wait()
            tensors = [self._tensors[each] for each in range(self._barrier.parties)]
            self._barrier.wait()
        except threading.BrokenBarrierError:
            self._barrier.reset()
            raise RuntimeError("another rank did not come to gather") from None
        return tensors


def _takes_ranks(reference: Callable[..., Any]) -> bool:
    is_python = inspect.isfunction(reference) or inspect.ismethod(reference)
    return is_python and "ranks" in inspect.getfullargspec(reference).kwonlyargs


class Host:
    """C calls these. What an operator raises, or does behind its schema's back, comes back as a
    string. A custom operator's operands lie as `layouts` says, or without that, as C lends them."""

    def __init__(self, references: References, layouts: Layouts | None = None) -> None:
        self._references = {
            qualified_name(name).replace("::", ".").removesuffix(calls.DEFAULT): function
            for name, function in references.items()
        }
        self._collectives = {name for name, each in self._references.items() if _takes_ranks(each)}
        self._meetings: dict[int, _Meeting] = {}  # by the number of ranks
        self._layouts = layouts
        self._signatures: dict[OpOverload, str] = {}  # C reads these in place
        self._without_kernel: set[OpOverload] = set()

    def signature(self, name: str) -> str | None:
        operator = calls.find_operator(name)
        if operator is None or operator in self._without_kernel:
            return None
        described = []
        for parameter in schema(operator).arguments:
            kind = str(parameter.real_type)
            inner = kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind
            described.append(f"{parameter.name}:{_KINDS.get(inner, 'str')}{'?' * (inner != kind)}")
        return self._signatures.setdefault(operator, " ".join(described))

    def _lay_out(self, operator: OpOverload, given: dict[str, Any]) -> dict[str, Any]:
        """In memory of their own, which the kernel may spoil."""
        tensors = [each for _, each in _operands(given)]
        if self._layouts is None:
            places = _places(tensors, Tensor.data_ptr)
        else:
            places = self._layouts.get(_key(operator, given), ())
        copies = _copies(tensors, places) if places and calls.is_custom(operator) else []
        # The same types may come with other values than those that overlap in the graph.
        if not copies or not all(map(torch.equal, map(_bytes, copies), map(_bytes, tensors))):
            copies = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
        remaining = iter(copies)
        return pytree.tree_map_only(Tensor, lambda _: next(remaining), given)  # type: ignore[no-any-return]

    def _reference(self, name: str, rank: int, size: int, is_real: bool) -> Any:
        if name not in self._collectives:
            return self._references.get(name)
        meeting = self._meetings.setdefault(size, _Meeting(size))
        ranks = Ranks(rank, size, lambda x: meeting.gather(rank, x) if is_real else [x] * size)
        return functools.partial(self._references[name], ranks=ranks)

    @torch.no_grad()
    def _run(
        self, name: str, text: str, tensors: list[Tensor], integers: Sequence[int], is_real: bool
    ) -> list[Tensor] | str:
        """A call that is not real is made for its types, and for one rank after another."""
        remaining = iter(integers)
        lent = calls.lent_arguments(text, tensors, remaining)
        arguments = [(key, value) for key, value in lent if key not in _GROUP_KEYWORDS]
        rank, size = tuple(remaining) or (0, 1)
        reference = self._reference(name.removesuffix(calls.DEFAULT), rank, size, is_real)
        try:
            operator = calls.require_operator(name)
            if not is_real:
                return calls.call_functionally(operator, arguments, reference)
            given = self._lay_out(operator, calls.bind(operator, arguments))
            before = [_bytes(each) for _, each in _operands(given)]
            results = calls.call_functionally(operator, list(given.items()), reference)
        except Exception as error:
            if isinstance(error, NotImplementedError) and not (reference or runs_on_cpu(operator)):
                self._without_kernel.add(operator)
                return f"{name} raises NotImplementedError, having no CPU kernel: give a reference"
            return f"{name} raises {type(error).__name__}: {(str(error).splitlines() or [''])[0]}"
        may_alias = reference or not calls.is_custom(operator) or operator.is_view
        memories = {storage_id(each) for each in results if not may_alias}
        for (parameter, operand), was in zip(_operands(given), before, strict=True):
            if not torch.equal(_bytes(operand), was):
                return f"{name} changes its operand '{parameter}', which its schema does not say"
            if storage_id(operand) in memories:
                return f"{name} returns the memory of '{parameter}', which its schema does not say"
        return results

    def describe(
        self,
        name: str,
        text: str,
        operands: Sequence["LentTensor"],
        integers: Sequence[int],
        _: object,
    ) -> list[tuple[int, tuple[int, ...]]] | str:
        ones = [torch.ones(shape, dtype=DTYPES[code]) for _, code, shape, *_ in operands]
        results = self._run(name, text, ones, integers, is_real=False)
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
        results = self._run(name, text, list(map(borrow, operands)), integers, is_real=True)
        if isinstance(results, str):
            return results
        targets = list(map(borrow, lent))
        shown = [[f"{t.dtype} {list(t.shape)}" for t in each] for each in (results, targets)]
        if shown[0] != shown[1]:
            return f"{name} returns {', '.join(shown[0])}, not {', '.join(shown[1])}"
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
        return None
