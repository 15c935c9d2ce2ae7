"""The C library's engines and programs, on PyTorch's tensors."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _native
from .._fx.text import DTYPE_CODES, DTYPES
from .._options import Options, option_pairs
from .._report import Report, parse_report, record
from . import ranks
from .weights import Descriptions, Weights, describe

if TYPE_CHECKING:
    from .._native import ForeignCallback

_PACKED = 1  # TW_INPUT_PACKED

# A decode step has no time for a thorough look at its weights. A model's caller says whether its
# call continues a cache. Of any other graph, a step is one with few tokens for many weights.
_continues_cache: ContextVar[bool | None] = ContextVar("continues_cache", default=None)
_STEP_TOKENS, _STEP_BYTES = 8, 1 << 20


@contextmanager
def continuing_cache(continues: bool | None) -> Iterator[None]:
    token = _continues_cache.set(continues)
    try:
        yield
    finally:
        _continues_cache.reset(token)


class Engine:
    """Options, threads and packed weights."""

    _all: ClassVar["weakref.WeakSet[Engine]"] = weakref.WeakSet()
    _shared: ClassVar["weakref.WeakValueDictionary[object, Engine]"] = weakref.WeakValueDictionary()
    _first_process = os.getpid()
    # Each is given the definitions in a new engine's rule files.
    registrars: ClassVar[list[Callable[[str], None]]] = []

    def __init__(self, options: Options) -> None:
        pairs = option_pairs(options)
        self.handle = _native.create_engine(pairs)
        self.threads = _native.engine_facts(self.handle)[1]
        most = ranks.thread_limit(self.threads)
        if options.get("threads") is None and most < self.threads:
            self.handle = _native.create_engine([*pairs, (b"threads", b"%d" % most)])
            self.threads = _native.engine_facts(self.handle)[1]
        for register in self.registrars:
            register(_native.definitions(self.handle))
        self.weights = Weights(self.handle)
        self._joined = False
        self._shards = int(dict(pairs).get(b"tp", 1)) > 1
        self.graphs = 0
        self._openmp = _native.openmp_entry()
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        Engine._all.add(self)

    @classmethod
    def shared(cls, options: Options) -> "Engine":
        """One engine for equal settings, so that a model's graphs share their packed weights."""
        if options.get("rules"):
            return cls(options)  # the files may have changed
        key = (*option_pairs(options), os.environ.get("TENSORWELD_ISA"), torch.get_num_threads())
        engine = cls._shared.get(key)
        if engine is None:
            engine = cls._shared[key] = cls(options)
        return engine

    @classmethod
    def living(cls) -> list["Engine"]:
        return list(cls._all)

    def join(self, has_collectives: bool) -> None:
        """Makes this a rank of `torch.distributed`, if that runs and a graph may need it."""
        if self._joined or not (self._shards or has_collectives):
            return
        if self._shards:
            ranks.start_under_torchrun()
        if ranks.is_running() and not (self._shards and self.graphs):
            transport = ranks.Transport()
            _native.join_ranks(self.handle, transport, transport.rank, transport.size)
            self._joined, self.threads = True, _native.engine_facts(self.handle)[1]

    def only_packed(self, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those of which the runs so far have needed nothing but a packed copy."""
        uses: dict[int, int] = {}
        for program in list(self.programs):
            for key, use in program.weight_uses():
                uses[key] = max(use, uses.get(key, use))
        return [weight for weight in weights if uses.get(id(weight)) == _PACKED]

    def openmp(self) -> int:
        """PyTorch's OpenMP workers spin after each of its operators, and would fight a second pool
        for the cores; so they do our work too. But another thread count would make OpenMP rebuild
        its pool at each change, and in a forked child it hangs."""
        suits = self.threads == torch.get_num_threads() and os.getpid() == Engine._first_process
        return self._openmp if suits else 0


def _drop_stepped(optimizer: Any, *_: object) -> None:
    """A small step moves few of a quantised weight's elements, which a fingerprint could miss."""
    if torch.compiler.is_compiling():
        return
    stepped = [w for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
    for engine in Engine.living():
        engine.weights.drop_packed(stepped)


register_optimizer_step_post_hook(_drop_stepped)


class Binding(NamedTuple):
    """A program's inputs as the C library takes them. It keeps only the weights alive."""

    weights: Sequence[torch.Tensor]
    described_weights: bytes
    others: list[bytes]
    outputs: list[tuple[list[int], list[int], torch.dtype]]  # shape, order of axes, and dtype
    tokens: int


class Program:
    """A compiled graph. Its first `weight_count` inputs are parameters, and are kept packed."""

    def __init__(
        self, engine: Engine, text: str, weight_count: int, *, has_collectives: bool = False
    ) -> None:
        self._engine = engine
        engine.join(has_collectives)
        self._handle, self._output_count, self.calls_back = _native.compile(engine.handle, text)
        self._weight_count = weight_count
        self._weights = Descriptions(engine.weights)
        self._weight_bytes: int | None = None
        engine.programs.add(self)
        engine.graphs += 1

    def _is_step(self, weights: Sequence[torch.Tensor], tokens: int) -> bool:
        if (told := _continues_cache.get()) is not None:
            return told
        if self._weight_bytes is None:
            self._weight_bytes = sum(weight.nbytes for weight in weights)
        return tokens <= _STEP_TOKENS and self._weight_bytes > _STEP_BYTES

    def weight_uses(self) -> list[tuple[int, int]]:
        """For each weight of the last run, its id and its tw_input_use."""
        keys = self._weights.ids
        return [(key, _native.input_use(self._handle, i)) for i, key in enumerate(keys)]

    def text_after(self, pass_name: str) -> str:
        return _native.print_program(self._handle, pass_name)

    def empty_outputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs on the meta device, for inputs whose values are not read."""
        described = b"".join(
            _native.describe(1, DTYPE_CODES[x.dtype], x.shape, x.stride()) for x in inputs
        )
        types = _native.describe_outputs(self._handle, described, self._output_count)[0]
        return [torch.empty(shape, dtype=DTYPES[code], device="meta") for code, shape in types]

    def bind(
        self, inputs: Sequence[torch.Tensor], axis_orders: Sequence[list[int]] | None = None
    ) -> Binding:
        """`axis_orders` lays out each output in memory, outermost axis first."""
        weights = inputs[: self._weight_count]
        others = list(map(describe, inputs[self._weight_count :]))
        described = self._weights.of(weights, thorough=False)
        given = b"".join([described, *others])
        types, tokens = _native.describe_outputs(self._handle, given, self._output_count)
        orders = axis_orders or [list(range(len(shape))) for _, shape in types]
        outputs = [(s, order, DTYPES[code]) for (code, s), order in zip(types, orders, strict=True)]
        return Binding(weights, described, others, outputs, tokens)

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        axis_orders: Sequence[list[int]] | None = None,
        callback: "ForeignCallback | None" = None,
    ) -> list[torch.Tensor]:
        binding = self.bind(inputs, axis_orders)
        weights = binding.described_weights
        if weights and not self._is_step(binding.weights, binding.tokens):
            weights = self._weights.of(binding.weights, thorough=True)
        return self._execute(binding, weights, binding.others, callback)

    def rerun(
        self,
        binding: Binding,
        changed: Iterable[tuple[int, torch.Tensor]],
        guarded: bool,
        callback: "ForeignCallback | None" = None,
    ) -> list[torch.Tensor]:
        """As a decode step, with other tensors of the same types for some inputs, by index."""
        others = binding.others.copy()
        for index, tensor in changed:
            others[index - self._weight_count] = describe(tensor)
        trusted = None if guarded else self._weights.trusted(binding.described_weights)
        weights = trusted or self._weights.of(binding.weights, thorough=False)
        return self._execute(binding, weights, others, callback)

    def _execute(
        self,
        binding: Binding,
        weights: bytes,
        others: list[bytes],
        callback: "ForeignCallback | None",
    ) -> list[torch.Tensor]:
        outputs = [
            torch.empty_permuted(shape, order, dtype=dtype, device="cpu")
            for shape, order, dtype in binding.outputs
        ]
        described, results = b"".join([weights, *others]), b"".join(map(describe, outputs))
        _native.run(self._handle, described, results, callback, self._engine.openmp())
        record(self, functools.partial(self._report, binding.tokens))
        return outputs

    def _report(self, tokens: int) -> Report:
        page = functools.partial(_native.page, self._handle, tokens)
        return parse_report(_native.report(self._handle, tokens), page)
