"""The C library's engines and programs, on PyTorch's tensors."""

import contextlib
import functools
import itertools
import operator
import os
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from . import _distributed, _native
from ._options import Options, option_pairs
from ._report import parse_report, record
from ._text import DTYPE_CODES, DTYPES

if TYPE_CHECKING:
    from ._native import ForeignCallback


RELEASED = (
    "tensorweld has released this model's weights, so they cannot be read or changed: "
    "pass keep_weights=True to from_pretrained, or do not call release_weights"
)
_PACKED = 1  # TW_INPUT_PACKED
_WHOLE = "_tensorweld_whole"
_COLLECTIVE = re.compile("all_reduce|all_gather|reduce_scatter")
_has_parts = False  # whether note_part has ever been called


def note_part(part: torch.Tensor, whole: torch.Tensor) -> None:
    """A DTensor counts its changes on itself, and not on its local part."""
    global _has_parts
    _has_parts = True
    vars(part)[_WHOLE] = weakref.ref(whole)


def is_part_of_parameter(value: object) -> bool:
    return hasattr(value, _WHOLE)


def _version(tensor: torch.Tensor) -> int:
    own = 0 if tensor.is_inference() else tensor._version
    owner = vars(tensor).get(_WHOLE)
    whole = owner and owner()
    return own if whole is None else own + _version(whole)


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """As _version, but this runs for every weight at every step."""
    if not _has_parts:
        with contextlib.suppress(RuntimeError):  # an inference tensor has none
            return list(map(operator.attrgetter("_version"), tensors))
    return list(map(_version, tensors))


def _describe(tensor: torch.Tensor, address: int, identity: int = 0, version: int = 0) -> bytes:
    code = DTYPE_CODES.get(tensor.dtype, -1)
    if not tensor.is_cpu or code < 0:
        raise ValueError(f"tensorweld has no kernels for {tensor.dtype} on {tensor.device}")
    return _native.describe(address, code, tensor.shape, tensor.stride(), identity, version)


class Engine:
    """Options, threads and packed weights. A packed copy lasts as long as its weight's storage."""

    _all: ClassVar["weakref.WeakSet[Engine]"] = weakref.WeakSet()
    _shared: ClassVar["weakref.WeakValueDictionary[object, Engine]"] = weakref.WeakValueDictionary()
    # By their ids, the tiny storages that have taken the place of released weights' own.
    _fillers: ClassVar["weakref.WeakValueDictionary[int, torch.UntypedStorage]"] = (
        weakref.WeakValueDictionary()
    )
    _first_process = os.getpid()

    def __init__(self, options: Options) -> None:
        pairs = option_pairs(options)
        self.handle = _native.create_engine(pairs)
        self.threads = _native.engine_facts(self.handle)[1]
        if options.get("threads") is None and torch.get_num_threads() < self.threads:
            most = b"%d" % torch.get_num_threads()
            self.handle = _native.create_engine([*pairs, (b"threads", most)])
            self.threads = _native.engine_facts(self.handle)[1]
        self._joined = False
        self._shards = int(dict(pairs).get(b"tp", 1)) > 1
        self.epoch = 0  # changes when a storage dies, since another may then take its address
        self.graphs = 0
        self._openmp = _native.openmp_entry()
        self._serials = itertools.count(1)
        # By a storage's id, the identity of the weight at each address in it.
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], dict[int, int]]] = {}
        # By the id of a released weight's filler, its version and description.
        self._released: dict[int, tuple[int, bytes]] = {}
        self._emptied: set[int] = set()  # the ids of those weights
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

    def join(self, text: str) -> None:
        """Makes this a rank of `torch.distributed`, if that runs and a graph may need it."""
        if self._joined or not (self._shards or _COLLECTIVE.search(text)):
            return
        if self._shards:
            _distributed.start_under_torchrun()
        if _distributed.is_running() and not (self._shards and self.graphs):
            transport = _distributed.Transport()
            _native.join(self.handle, transport, transport.rank, transport.size)
            self._joined, self.threads = True, _native.engine_facts(self.handle)[1]

    @property
    def has_released(self) -> bool:
        return bool(self._released)

    def _forget(self, identities: Iterable[int]) -> None:
        self.epoch += 1
        for identity in list(identities):
            _native.release_weights(self.handle, identity)

    def drop_packed(self) -> None:
        """All but the copies of released weights, which could not be made again."""
        self._forget(each for _, named in list(self._storages.values()) for each in named.values())

    def describe_weight(self, weight: torch.Tensor) -> bytes:
        storage = weight.untyped_storage()
        if id(storage) in Engine._fillers:
            version, description = self._released.get(id(storage), (None, b""))
            if version != _version(weight):
                raise ValueError(RELEASED)
            return description
        if id(weight) in self._emptied and weight.flatten()[:1].float().isnan().any():
            raise ValueError(RELEASED)  # its filler was converted to another dtype
        key, owner = id(storage), weakref.ref(self)

        def forget(_: object) -> None:
            if engine := owner():
                engine._forget(engine._storages.pop(key)[1].values())

        named = self._storages.setdefault(key, (weakref.ref(storage, forget), {}))[1]
        identity = named.setdefault(weight.data_ptr(), next(self._serials))
        return _describe(weight, weight.data_ptr(), identity, _version(weight))

    def only_packed(self, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those of which the runs so far have needed nothing but a packed copy."""
        uses: dict[int, int] = {}
        for program in list(self.programs):
            for key, use in program.weight_uses():
                uses[key] = max(use, uses.get(key, use))
        return [
            w
            for w in weights
            if uses.get(id(w)) == _PACKED and id(w.untyped_storage()) not in Engine._fillers
        ]

    def release(self, weight: torch.Tensor) -> None:
        """Frees the weight's memory. It then reads as NaN or 0, and stands for its packed copy."""
        identity = self._storages[id(weight.untyped_storage())][1].pop(weight.data_ptr())
        description = _describe(weight, 0, identity, _version(weight))
        filler = torch.nan if weight.is_floating_point() else 0
        with torch.inference_mode(weight.is_inference()):
            weight.data = torch.full((), filler, dtype=weight.dtype).expand(weight.shape)
        storage = weight.untyped_storage()
        Engine._fillers[id(storage)] = storage
        self._released[id(storage)] = (_version(weight), description)
        self._emptied.add(id(weight))
        self.epoch += 1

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
        engine.join(text)
        self._handle, self._output_count, self.calls_back = _native.compile(engine.handle, text)
        self._weight_count = weight_count
        # How the weights stood at the last run, and their descriptions.
        self._weights: tuple[tuple[Any, ...], bytes] = (([],), b"")
        engine.programs.add(self)
        engine.graphs += 1

    def _describe_weights(self, weights: Sequence[torch.Tensor]) -> bytes:
        state = (
            list(map(id, weights)),
            list(map(torch.Tensor.data_ptr, weights)),
            list(map(torch.Tensor.stride, weights)),
            _versions(weights),
            self._engine.epoch,
        )
        known, described = self._weights
        if state != known:
            described = b"".join(map(self._engine.describe_weight, weights))
            self._weights = (state, described)
        return described

    def weight_uses(self) -> list[tuple[int, int]]:
        """For each weight of the last run, its id and its tw_input_use."""
        keys = self._weights[0][0]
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

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        axis_orders: Sequence[list[int]] | None = None,
        callback: "ForeignCallback | None" = None,
    ) -> list[torch.Tensor]:
        """`axis_orders` lays out each output in memory, outermost axis first."""
        described = self._describe_weights(inputs[: self._weight_count])
        described += b"".join(_describe(x, x.data_ptr()) for x in inputs[self._weight_count :])
        types, tokens = _native.describe_outputs(self._handle, described, self._output_count)
        orders = axis_orders or [list(range(len(shape))) for _, shape in types]
        outputs = [
            torch.empty_permuted(shape, order, dtype=DTYPES[code], device="cpu")
            for (code, shape), order in zip(types, orders, strict=True)
        ]
        results = b"".join(_describe(output, output.data_ptr()) for output in outputs)
        _native.run(self._handle, described, results, callback, self._engine.openmp())
        page = functools.partial(_native.page, self._handle, tokens)
        record(self, lambda: parse_report(_native.report(self._handle, tokens), page))
        return outputs
