"""The C library's engines and programs, on PyTorch's tensors."""

import itertools
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch

from . import _native
from ._options import Options, option_pairs
from ._report import parse_report, record
from ._text import DTYPE_CODES, DTYPES

if TYPE_CHECKING:
    from ._native import ForeignCallback


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _describe(tensor: torch.Tensor, identity: int = 0, version: int = 0) -> bytes:
    code = DTYPE_CODES.get(tensor.dtype, -1)
    if not tensor.is_cpu or code < 0:
        raise ValueError(f"tensorweld has no kernels for {tensor.dtype} on {tensor.device}")
    return _native.describe(
        tensor.data_ptr(), code, tensor.shape, tensor.stride(), identity, version
    )


class Engine:
    """Options, threads and packed weights. A packed copy lasts as long as its weight's storage."""

    _all: ClassVar["weakref.WeakSet[Engine]"] = weakref.WeakSet()
    _shared: ClassVar["weakref.WeakValueDictionary[object, Engine]"] = weakref.WeakValueDictionary()
    _first_process = os.getpid()

    def __init__(self, options: Options) -> None:
        pairs = option_pairs(options)
        self.handle = _native.create_engine(pairs)
        self.threads = _native.engine_facts(self.handle)[1]
        if options.get("threads") is None and torch.get_num_threads() < self.threads:
            self.threads = torch.get_num_threads()
            self.handle = _native.create_engine([*pairs, (b"threads", b"%d" % self.threads)])
        self.epoch = 0  # changes when a storage dies, since another may then take its address
        self.graphs = 0
        self._openmp = _native.openmp_entry()
        self._serials = itertools.count(1)
        self._storages: dict[int, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}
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

    def release_weights(self, identity: int = 0) -> None:
        self.epoch += 1
        _native.release_weights(self.handle, identity)

    def identity(self, weight: torch.Tensor) -> int:
        storage = weight.untyped_storage()
        key = id(storage)
        if key not in self._storages:
            owner = weakref.ref(self)

            def forget(_: object) -> None:
                if engine := owner():
                    engine.release_weights(engine._storages.pop(key)[0])

            self._storages[key] = (next(self._serials), weakref.ref(storage, forget))
        return self._storages[key][0]

    def openmp(self) -> int:
        """PyTorch's OpenMP workers spin after each of its operators, and would fight a second pool
        for the cores; so they do our work too. But another thread count would make OpenMP rebuild
        its pool at each change, and in a forked child it hangs."""
        suits = self.threads == torch.get_num_threads() and os.getpid() == Engine._first_process
        return self._openmp if suits else 0


class Program:
    """A compiled graph. Its first `weight_count` inputs are parameters, and are kept packed."""

    def __init__(self, engine: Engine, text: str, weight_count: int) -> None:
        self._engine = engine
        self._handle, self._output_count, self.calls_back = _native.compile(engine.handle, text)
        self._weight_count = weight_count
        self._weights: tuple[object, bytes] = (None, b"")  # how they stood, and their descriptions
        engine.graphs += 1

    def _describe_weights(self, weights: Sequence[torch.Tensor]) -> bytes:
        state = (self._engine.epoch, [(id(w), w.data_ptr(), _version(w)) for w in weights])
        known, described = self._weights
        if state != known:
            identity = self._engine.identity
            described = b"".join(_describe(w, identity(w), _version(w)) for w in weights)
            self._weights = (state, described)
        return described

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        axis_orders: Sequence[list[int]] | None = None,
        callback: "ForeignCallback | None" = None,
    ) -> list[torch.Tensor]:
        """`axis_orders` lays out each output in memory, outermost axis first."""
        described = self._describe_weights(inputs[: self._weight_count])
        described += b"".join(map(_describe, inputs[self._weight_count :]))
        types, tokens = _native.describe_outputs(self._handle, described, self._output_count)
        orders = axis_orders or [list(range(len(shape))) for _, shape in types]
        outputs = [
            torch.empty_permuted(shape, order, dtype=DTYPES[code], device="cpu")
            for (code, shape), order in zip(types, orders, strict=True)
        ]
        results = b"".join(map(_describe, outputs))
        _native.run(self._handle, described, results, callback, self._engine.openmp())
        record(self, lambda: parse_report(_native.report(self._handle, tokens)))
        return outputs
