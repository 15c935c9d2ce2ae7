"""The package's functions that need PyTorch."""

import copy
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from . import _native
from ._compiled import Compiled
from ._engine import Engine
from ._hub import HUB_KEYWORDS, Checkpoint
from ._options import Options
from ._report import Report, recording

Target = TypeVar("Target", bound=Callable[..., Any])


def _compiled_part(target: object) -> Compiled | None:
    part = getattr(target, "forward", target)
    return part if isinstance(part, Compiled) else None


def compile(model: Target, **options: Any) -> Target:
    """Returns a model whose `forward`, and so whose `generate()`, runs through tensorweld.

    It is of the same class as `model` and shares its weights; `model` itself stays eager. Any other
    module or function works too. The graph is traced and compiled at the first call.
    """
    if not callable(model):
        raise TypeError(f"tensorweld compiles a model or a function, not {type(model).__name__}")
    earlier = _compiled_part(model)
    target = earlier.target if earlier else model
    compiled = Compiled(target, options)
    if not isinstance(target, torch.nn.Module):
        return cast(Target, compiled)
    twin = copy.copy(target)
    vars(twin).update(forward=compiled, train=functools.partial(_train_both, twin, target))
    if not hasattr(twin, "refresh"):
        vars(twin).update(refresh=compiled.refresh)
    return cast(Target, twin)


def _train_both(twin: torch.nn.Module, target: torch.nn.Module, mode: bool = True) -> Any:
    """The mode is the one piece of a module's state that a shallow copy does not share."""
    twin.training = target.train(mode).training
    return twin


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    keep_weights: bool = False,
    **options: Any,
) -> Any:
    """Loads a language or vision-language model from the hub or a folder, and compiles it.

    A compressed-tensors checkpoint keeps its narrow weights. Unless `keep_weights` is set, the
    first call is followed by `release_weights`, so that there is one copy of them.
    """
    from ._loading import load_model  # Transformers takes seconds to import

    hub = {key: options.pop(key) for key in HUB_KEYWORDS if key in options}
    Engine({key: value for key, value in options.items() if key != "calibration"})  # fail early
    model = compile(load_model(Checkpoint(os.fspath(name_or_folder), **hub), dtype), **options)
    _require_compiled(model).releases_weights = not keep_weights
    return model


def explain(
    fn_or_model: Callable[..., Any], *args: Any, options: Options | None = None, **kwargs: Any
) -> Report:
    """Compiles `fn_or_model`, runs it once without gradients, and reports what fused.

    Without `options`, a model from `compile` keeps its own.
    """
    earlier = _compiled_part(fn_or_model)
    if earlier and options is None:
        compiled = Compiled(earlier.target, earlier.options, earlier.engine, explaining=True)
    else:
        target = earlier.target if earlier else fn_or_model
        compiled = Compiled(target, options or {}, explaining=True)
    with torch.no_grad(), recording() as report:
        compiled(*args, **kwargs)
    return report


def _require_compiled(model: object) -> Compiled:
    compiled = _compiled_part(model)
    if compiled is None:
        raise TypeError(f"this {type(model).__name__} does not come from tensorweld.compile")
    return compiled


def refresh(model: object = None) -> None:
    """Has weights packed again at the next call: those of `model`, or else of all that is compiled.

    A change that PyTorch counts is noticed without this. A write through `.data` or NumPy, or to a
    weight made under `inference_mode`, is not. Given a decoder, this also has it traced again,
    which a change to its configuration or to its modules' attributes needs.
    """
    if isinstance(model, torch._dynamo.OptimizedModule) or model is None:
        for engine in Engine.living():
            engine.drop_packed()
    else:
        _require_compiled(model).refresh()


def release_weights(model: object) -> int:
    """Frees the weights of which a compiled model's calls so far have needed only packed copies,
    and returns their bytes. The original model shares them: it can no longer run or be saved."""
    return _require_compiled(model).release_weights()


@dataclass(frozen=True)
class Stats:
    """How a compiled model runs, and what it holds now."""

    kernel_set: str
    threads: int
    packed_bytes: int
    workspace_bytes: int
    graphs: int  # compiled so far


def stats(model: object) -> Stats:
    """For a model or function from `compile`."""
    engine = _require_compiled(model).engine
    return Stats(*_native.engine_facts(engine.handle), engine.graphs)
