"""All that a trace assumes of a model's modules, and whether it still holds."""

import hashlib
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from .capture import CAPTURE_FLAG, captures_outputs
from .fakes import model_tensors, own_tensors
from .shallow_copy import OWN_ATTRIBUTES
from .watch import Description, qualified_name

_DEPTH = 6
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# A step reads none of these but the tables and hooks, which are dealt with apart.
_SKIPPED = {*vars(Module()), "generation_config", "prepare_inputs_for_generation", CAPTURE_FLAG}
_SKIPPED.remove("training")
_type_of = operator.attrgetter("dtype", "shape")


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()


def _obstacle_in(module: Module, path: str) -> str | None:
    """The outermost module's hooks run round its compiled forward."""
    hooks = [hook for table in _HOOKS for hook in vars(module)[table].values()]
    if path and not all(map(captures_outputs, hooks)):
        return f"{path} has a forward hook"
    if path and getattr(module.forward, "__self__", None) is not module:
        return f"the forward of {path} was replaced"
    for name, tensor in own_tensors(module):
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if tensor is not None and not (is_plain and tensor.is_cpu and not tensor.is_sparse):
            return f"{path}.{name} is no plain tensor on the CPU".lstrip(".")
    return None


class ModelState:
    """A model as it stands. Two states with one `key` have the same traces, unless code changed."""

    def __init__(self, model: Module) -> None:
        named = list(model.named_modules())
        self._modules = [module for _, module in named]
        self.tensors = list(model_tensors(model).values())
        self._types = self._current_types()
        self._description = description = Description(_DEPTH)
        self.watch = description.watch
        for path, module in named:
            description.name(module, path)
        for path, module in named:
            self._describe(module, path)

        self.obstacle = next(filter(None, (_obstacle_in(m, path) for path, m in named)), None)
        for hooks in (modules._global_forward_hooks, modules._global_forward_pre_hooks):
            self.watch.add(hooks)
            self.obstacle = "a global forward hook is registered" if hooks else self.obstacle
        self.pinned = [*description.pinned, *map(type, self._modules)]
        identities = str([*map(id, self.pinned), torch.get_default_dtype()])
        self.key = _digest([*(text for _, text in description.lines), identities])
        self.structure = self.digest_of({"training"})

    def _describe(self, module: Module, path: str) -> None:
        description, state = self._description, vars(module)
        description.add_attributes(module, path, _SKIPPED if path else _SKIPPED | OWN_ATTRIBUTES)
        for table in (*_TABLES, *_HOOKS):
            self.watch.add(state[table])
        description.add("", path, (qualified_name(type(module)), *state["_modules"].items()))
        for name, tensor in own_tensors(module):
            facts = None if tensor is None else str((type(tensor), *_type_of(tensor)))
            description.add("", f"{path}.{name}", facts)

    def _current_types(self) -> Any:
        classes, types = list(map(type, self._modules)), list(map(_type_of, self.tensors))
        return classes, types, torch.get_default_dtype()

    def holds(self, thorough: bool) -> bool:
        """A tensor of another type is an error of the program's, even where it is not seen here."""
        return self.watch.holds() and (not thorough or self._current_types() == self._types)

    @property
    def classes(self) -> set[type]:
        return set(self._types[0])

    def digest_of(self, names: Collection[str]) -> str:
        """Of the modules and tensors, and of the attributes that have these names. It is the same
        in any process."""
        lines = (text for name, text in self._description.lines if not name or name in names)
        return _digest([*lines, str(self._types[-1])])
