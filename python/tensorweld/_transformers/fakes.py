"""Running a copy of a model on fake tensors."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .._fx.layout_cache import LayoutCachingMode
from .._torch import compile_session, without_fake_errors
from .capture import CAPTURE_FLAG
from .fast_path import Untraceable
from .stand_ins import bound_stand_in, standing_in

# PyTorch's flag that tells models they are being traced belongs to the whole process.
_tracing = threading.RLock()


def own_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor | None]]:
    return [*module._parameters.items(), *module._buffers.items()]


def model_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers by their paths, as a trace takes them: a tied one at each."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules()
        for name, tensor in own_tensors(module)
        if tensor is not None
    }


@contextmanager
def on_fake_tensors(model: Any, shapes: ShapeEnv) -> Iterator[None]:
    with (
        _tracing,
        standing_in(model),
        compile_session(),
        without_fake_errors(),
        torch.inference_mode(False),
        torch.no_grad(),
        LayoutCachingMode(shape_env=shapes, allow_non_fake_inputs=True),
    ):
        yield


def empty(types: Sequence[tuple[torch.dtype, Any]]) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in types]


@contextmanager
def copy_with(model: Any, tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """A copy of the model with other tensors; other threads may be using the model itself. A step
    that changes its modules is refused, since a graph would not."""
    replacements = iter(tensors)
    copies = {module: object.__new__(type(module)) for module in model.modules()}
    for module, copy in copies.items():
        state = vars(copy)
        state.update(vars(module), _compiled_call_impl=None)
        for table in ("_parameters", "_buffers"):
            state[table] = {
                k: v if v is None else next(replacements) for k, v in state[table].items()
            }
        state["_forward_hooks"] = state["_forward_hooks"].copy()  # Transformers may add some
        state["_modules"] = {name: copies.get(child) for name, child in state["_modules"].items()}
        for name, value in state.items():
            if isinstance(value, MethodType) and isinstance(
                owner := value.__self__, torch.nn.Module
            ):
                state[name] = MethodType(value.__func__, copies.get(owner, owner))
            else:
                state[name] = bound_stand_in(value)

    def snapshot() -> list[list[object]]:
        states = (vars(copy) | copy._buffers for copy in copies.values())
        return [[v for name, v in state.items() if name != CAPTURE_FLAG] for state in states]

    before = snapshot()
    yield copies[model]
    for module, old, new in zip(copies, before, snapshot(), strict=True):
        if list(map(id, old)) != list(map(id, new)):
            raise Untraceable(f"{type(module).__name__} changes its own state as it runs")
