"""What goes into a PassManager's `uuid`."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any


def traits(thing: Any, depth: int = 3) -> Iterator[str]:
    """What tells one function or pass from another, and is the same in every process."""
    if isinstance(thing, str | bytes | int | float | None) or type(thing).__module__ == "torch":
        yield repr(thing)
    elif callable(getattr(thing, "uuid", None)) and not inspect.isclass(thing):
        yield repr(thing.uuid())
    elif inspect.iscode(thing):
        yield repr((thing.co_code, thing.co_names))
        yield from (trait for each in thing.co_consts for trait in traits(each, depth))
    elif isinstance(thing, set | frozenset):
        yield from sorted(trait for each in thing for trait in traits(each, depth))
    elif depth > 0:
        for part in _parts(thing):
            yield from traits(part, depth - 1)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, Mapping):
        return [part for pair in thing.items() for part in pair]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *_parts(thing.keywords)]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if inspect.isfunction(thing):
        seen = inspect.getclosurevars(thing)
        values = [*seen.nonlocals.values(), *seen.globals.values(), *(thing.__defaults__ or ())]
        return [thing.__code__, *filter(_is_setting, values)]
    methods = [each for each in vars(type(thing)).values() if inspect.isfunction(each)]
    settings = filter(_is_setting, getattr(thing, "__dict__", {}).values())
    return [type(thing).__qualname__, *methods, *settings]


def _is_setting(value: Any) -> bool:
    """Not a list or another object, in which a pass may keep what it has seen."""
    plain = isinstance(value, str | int | float | tuple | frozenset) or inspect.isfunction(value)
    return plain or type(value).__name__ in ("dtype", "device")
