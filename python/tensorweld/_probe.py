"""A dry run of a decoder's step, on fake tensors, that notes all that it does and reads.

It takes a fraction of a trace's time. Two steps that run the same code on the same settings, and
call the same operators, have the same trace: so a probe gives the key under which a trace is kept.
"""

import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._model_state import ModelState
from ._trace import StepForm, Untraceable, dry_run
from ._watch import SCALARS, Description, qualified_name

_ARITHMETIC = ("add", "sub", "div")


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
        self.outline: list[object] = []  # the same, without what may depend on the sizes
        self.offsets: set[int] = set()  # the integers in arithmetic on indices
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def number(self, tensor: torch.Tensor) -> int:
        return self._tensors.setdefault(id(tensor), (len(self._tensors), tensor))[0]

    def _plain(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return [self.number(value)]
        if isinstance(value, list | tuple):
            return tuple(map(self._plain, value))
        return value if isinstance(value, SCALARS) else type(value).__name__

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with _tracing_calls(None):
            result = func(*args, **kwargs)
            first = result[0] if isinstance(result, tuple | list) and result else result
            if isinstance(first, torch.Tensor) or result is None:
                self.calls.append(repr((name, self._plain((args, [*kwargs.items()], result)))))
                self.outline.append((name, [each for each in args if isinstance(each, float)]))
            is_index = isinstance(first, torch.Tensor) and not first.is_floating_point()
            if is_index and any(word in name for word in _ARITHMETIC):
                self.offsets.update(each for each in args if isinstance(each, int))
        return result


class _Code:
    """The Python that runs, with the globals and the classes' attributes that it may read."""

    def __init__(self) -> None:
        self.words: set[str] = set()  # its names and strings
        self.digest = hashlib.sha256()
        self.users = Description(depth=4)
        # Transformers' registries and flags fill as it is used, so they only raise an alarm.
        self.library = Description(depth=2)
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
        if package in sys.stdlib_module_names:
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
        form: StepForm,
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
            self.layout, self.outputs = dry_run(model, form, sizes, keywords, observing)
        for cls in {base for each in state.classes for base in each.__mro__[:-1]}:
            self._code.library.watch.add(vars(cls).values())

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

    def holds(self) -> bool:
        """Whether the code, and what it reads besides the model, is as it was."""
        return self._code.users.watch.holds() and self._code.library.watch.holds()
