"""Putting our operators in the place of Transformers' functions, while one thread traces."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from .._torch import pytree
from .fast_path import Untraceable, has_own_cache_class
from .recurrences import BOUND_RECURRENCES, RECURRENCES, Recurrence
from .states import WithStates

_SAMPLE_TOKENS = 9
_TOLERANCE = 1e-4  # of a result's greatest magnitude, in fp32

_cache: ContextVar[WithStates | None] = ContextVar("cache", default=None)


def _padding_mask(original: Any, cache: WithStates, /, *args: Any, **kwargs: Any) -> Any:
    """The step's mask spans the capacity, and so does not end with the new tokens."""
    return cache.is_token


def _masked(original: Any, cache: WithStates, hidden_states: Tensor, attention_mask: Any) -> Any:
    own = cache.is_token if attention_mask is cache.mask else attention_mask
    return original(hidden_states, own)


_MASKS = {"create_recurrent_attention_mask": _padding_mask, "apply_mask_to_padding_states": _masked}


def _least(*values: Any, **keywords: Any) -> Any:
    """Python's own would branch on the sizes, as where sparse attention keeps its top k keys."""
    is_of_sizes = len(values) == 2 and all(isinstance(v, int | torch.SymInt) for v in values)
    return torch.sym_min(*values) if is_of_sizes and not keywords else min(*values, **keywords)


def _reference_of(function: Any) -> Any:
    """Without Transformers' wrapper, which would choose a GPU's kernel or ask for one."""
    if isinstance(function, torch.nn.Module):  # as the package `kernels` wraps that in turn
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    wraps = getattr(function, "__globals__", {}).get("__name__", "").endswith(".hub_kernels")
    return function.__wrapped__ if wraps else function


def _run(entry: Recurrence, original: Any, cache: WithStates, /, *args: Any, **kwargs: Any) -> Any:
    """Keywords that the function has no parameter for are dropped, as it drops them."""
    original = _reference_of(original)
    signature = inspect.signature(original)
    given = signature.bind(*args, **kwargs)
    given.apply_defaults()
    _, *taken = inspect.signature(entry.run).parameters
    for name, parameter in signature.parameters.items():
        if name not in (*taken, *entry.ignored) and parameter.kind is not parameter.VAR_KEYWORD:
            function = getattr(original, "func", original)
            raise Untraceable(f"its {function.__name__} has the unknown parameter {name}")
    return entry.run(cache, **{name: v for name, v in given.arguments.items() if name in taken})


def _agrees(entry: Recurrence, function: Any, call: Mapping[str, Any]) -> bool:
    cache = WithStates()
    if "weight" in call:
        cache.update_conv_state(call["hidden_states"], 0)
    ours, theirs = map(pytree.tree_leaves, (_run(entry, function, cache, **call), function(**call)))
    return len(ours) == len(theirs) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and (a - b).abs().max() <= _TOLERANCE * b.abs().max()
        for a, b in zip(ours, theirs, strict=True)
    )


@functools.cache
def _check(name: str, function: Any) -> None:
    generator = torch.Generator().manual_seed(0)

    def sample(*shape: int | None) -> Tensor:
        sizes = [size or _SAMPLE_TOKENS for size in shape]
        return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")

    entry = (RECURRENCES | BOUND_RECURRENCES)[name]
    with torch.no_grad():
        if not all(_agrees(entry, _reference_of(function), each) for each in entry.samples(sample)):
            raise Untraceable(f"its {name} does not compute what tensorweld's operator does")


def _switch(ours: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        cache = _cache.get()
        return (
            original(*args, **kwargs) if cache is None else ours(original, cache, *args, **kwargs)
        )

    return call


def _bound_name(value: object) -> str | None:
    name = getattr(value.func, "__name__", "") if isinstance(value, functools.partial) else ""
    return name if name in BOUND_RECURRENCES else None


def bound_stand_in(value: Any) -> Any:
    """What a copy of a module has for this attribute, within `standing_in`."""
    name = _bound_name(value)
    return _switch(functools.partial(_run, BOUND_RECURRENCES[name]), value) if name else value


def _modules_of(model: torch.nn.Module) -> set[ModuleType]:
    classes = {type(module) for module in model.modules()}
    names = {base.__module__ for each in classes for base in each.__mro__}
    return {sys.modules[name] for name in names if name.startswith("transformers.models.")}


def has_recurrences(model: Any) -> bool:
    if has_own_cache_class(model) or any(vars(m).keys() & RECURRENCES for m in _modules_of(model)):
        return True
    layers = DynamicCache(config=model.config).layers
    return any(hasattr(layer, "has_previous_state") for layer in layers)


@contextmanager
def standing_in(model: torch.nn.Module) -> Iterator[None]:
    """For one thread at a time, on real tensors. The stand-ins act only within `carried_by`."""
    for value in (value for module in model.modules() for value in vars(module).values()):
        if bound := _bound_name(value):
            _check(bound, value)
    spaces = [vars(module) for module in _modules_of(model)]
    found = [(s, name, s[name]) for s in spaces for name in (*RECURRENCES, *_MASKS) if name in s]
    indexing = [s for s in spaces if "min" not in s and any(n.endswith("Indexer") for n in s)]
    try:
        for space in indexing:
            space["min"] = _least
        for space, name, original in found:
            if name in RECURRENCES:
                _check(name, original)
            ours = _MASKS.get(name) or functools.partial(_run, RECURRENCES[name])
            space[name] = _switch(ours, original)
        yield
    finally:
        for space, name, original in found:
            space[name] = original
        for space in indexing:
            space.pop("min", None)


@contextmanager
def carried_by(cache: WithStates) -> Iterator[None]:
    token = _cache.set(cache)
    try:
        yield
        cache.require_settled()
    finally:
        _cache.reset(token)
