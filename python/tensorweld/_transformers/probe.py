"""A dry run of a model's call, on fake tensors, that notes all that it does and reads.

It takes a fraction of a trace's time. Two steps that run the same code on the same settings, and
call the same operators, have the same trace: so a probe gives the key under which a trace is kept.
"""

import functools
import hashlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .fast_path import Untraceable
from .model_state import ModelState
from .tracing import Form
from .watch import Description, array_text, qualified_name

_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
_OF_SIZES = ("sympy", "mpmath")  # PyTorch's reasoning about a number, which fills their caches


@contextmanager
def _tracing_calls(tracer: Any) -> Iterator[None]:
    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(earlier)


class _Operators(TorchFunctionMode):
    """The calls of PyTorch that make or change a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.outline: list[object] = []  # the same, without the integers that may be sizes
        self.offsets: set[int] = set()  # the integers in arithmetic on indices
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}
        self._numbers = itertools.count()

    def number(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = next(self._numbers), tensor
        return self._tensors[id(tensor)][0]

    def _plain(self, value: Any, with_integers: bool) -> object:
        """What is unknown goes by its repr, which mostly has an address and so equals no other."""
        if isinstance(value, torch.Tensor):
            return [self.number(value)]
        if isinstance(value, list | tuple):
            return tuple(self._plain(each, with_integers) for each in value)
        if isinstance(value, np.ndarray):
            return array_text(value)
        may_be_size = type(value) is int or isinstance(value, slice | torch.SymInt)
        return None if may_be_size and not with_integers else value

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with _tracing_calls(None):
            result = func(*args, **kwargs)
            first = result[0] if isinstance(result, tuple | list) and result else result
            if not (isinstance(first, torch.Tensor) or result is None):
                return result
            if name == "contiguous":  # whether it copies depends on the sizes
                self._tensors[id(result)] = self.number(args[0]), result
            is_arithmetic = first is not None and any(word in name for word in _ARITHMETIC)
            on_values = is_arithmetic and first.is_floating_point()
            call = args, list(kwargs.items()), result
            self.calls.append(repr((name, self._plain(call, True))))
            self.outline.append((name, self._plain(call, on_values)))
            if is_arithmetic and not on_values and "mul" not in name:
                self.offsets.update(each for each in args if isinstance(each, int))
        return result


class _Code:
    """The Python that runs, with the globals and the classes' attributes that it may read."""

    def __init__(self) -> None:
        self.words: set[str] = set()  # its names and strings
        self.digest = hashlib.sha256()
        self.users = Description(depth=4)
        # Transformers' registries and flags fill as it is used, so they only raise an alarm.
        self.library = Description(depth=2, is_library=True)
        self._seen: dict[int, tuple[CodeType, Description | None]] = {}
        self._methods: set[tuple[int, type]] = set()
        self._read: set[tuple[int, str]] = set()

    def on_call(self, frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if id(code) not in self._seen:
            self._seen[id(code)] = code, self._study(code, frame.f_globals)
        description = self._seen[id(code)][1]
        if description is None or "self" not in code.co_varnames[: code.co_argcount]:
            return
        cls = type(frame.f_locals["self"])
        if (id(code), cls) not in self._methods:
            self._methods.add((id(code), cls))
            for base in cls.__mro__[:-1]:
                self._follow(description, base, vars(base), (code.co_name, *code.co_names))

    def _study(self, code: CodeType, space: dict[str, Any]) -> Description | None:
        """Returns where its reads are noted, if they are."""
        module = f"{space.get('__name__')}."
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names or package in _OF_SIZES:
            return None
        strings = [each for each in code.co_consts if isinstance(each, str)]
        self.words.update(code.co_names, code.co_varnames, code.co_cellvars, strings)
        if package in ("torch", "tensorweld"):
            return None
        if not module.startswith("transformers.utils."):  # some of those run once in a process
            constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
            constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
            facts = code.co_filename, code.co_firstlineno, code.co_code, code.co_names, constants
            self.digest.update(ascii(facts).encode())
        description = self.library if package == "transformers" else self.users
        self._follow(description, space, space, (code.co_name, *code.co_names))
        return description

    def _follow(
        self,
        description: Description,
        owner: object,
        space: Mapping[str, Any],
        names: Sequence[str],
    ) -> None:
        """`a.b.c` leaves only its three names in the code, so each is tried in each space."""
        pending, visited = [(owner, space)], set()
        while pending:
            owner, space = pending.pop()
            visited.add(id(owner))
            for name in filter(space.__contains__, names):
                value = space[name]
                if isinstance(value, ModuleType | type) and id(value) not in visited:
                    pending.append((value, vars(value)))
                if (id(owner), name) not in self._read:
                    self._read.add((id(owner), name))
                    description.watch.read(functools.partial(space.get, name))
                    description.add(name, name, value)


class Probe:
    """Of one form of step at the given sizes, with further keywords if there are any."""

    def __init__(
        self,
        model: Any,
        state: ModelState,
        form: Form,
        sizes: Sequence[int],
        keywords: Mapping[str, Any] | None = None,
    ) -> None:
        self.sizes = tuple(sizes)
        operators, self._code = _Operators(), _Code()

        @contextmanager
        def observing(inputs: Sequence[torch.Tensor]) -> Iterator[None]:
            for tensor in inputs:
                operators.number(tensor)
            with operators, _tracing_calls(self._code.on_call):
                yield

        with self.without_side_effects(state):
            self.layout, self.outputs = form.dry_run(model, sizes, keywords or {}, observing)
        for cls in {base for each in state.classes for base in each.__mro__[:-1]}:
            self._code.library.watch.add(vars(cls).values())

        self.pinned = self._code.users.pinned
        self.words, self.offsets = self._code.words, operators.offsets
        self.outline = hash(repr(operators.outline))
        results = qualified_name(self.outputs.type), self.outputs.shapes, self.outputs.cache_fields
        self.behaviour = hashlib.sha256(ascii((operators.calls, results)).encode()).hexdigest()
        aliased = getattr(model.config, "attribute_map", {}).values()
        self.facts = [
            *(repr(form), self.sizes, self.behaviour, self._code.digest.hexdigest()),
            *(self._code.users.lines, state.digest_of({*self.words, *aliased})),
        ]

    @contextmanager
    def without_side_effects(self, state: ModelState) -> Iterator[None]:
        """A graph would not repeat them, and they would leave fake tensors with the user."""
        try:
            yield
        finally:
            changed = [each for each in (state.watch, self._code.users.watch) if not each.holds()]
            for watch in changed:
                watch.restore()
            self._code.library.watch.renew()
        if changed:
            raise Untraceable("it changes a list, a dictionary or a variable as it runs")

    def holds(self, thorough: bool) -> bool:
        """Whether the code, and what it reads besides the model, is as it was. Transformers' own
        is looked at only if this is `thorough`."""
        return self._code.users.watch.holds() and (not thorough or self._code.library.watch.holds())
