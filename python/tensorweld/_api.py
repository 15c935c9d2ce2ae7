"""The package's functions that need PyTorch."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from . import _native
from ._backend import compile_with
from ._engine import Engine
from ._options import Options
from ._report import Report, recording

Target = TypeVar("Target", bound=Callable[..., Any])


def _is_decoder(target: Any) -> bool:
    """Transformers sets the flag on the models that work with a cache of fixed capacity."""
    return (
        getattr(target, "_can_compile_fullgraph", False)
        and "forward" not in vars(target)
        and "past_key_values" in inspect.signature(target.forward).parameters
        and not target.config.is_encoder_decoder
    )


class Compiled:
    """A compiled function, or the forward of a compiled module."""

    def __init__(self, target: Any, options: Options, *, explaining: bool = False) -> None:
        self.target, self.options = target, dict(options)
        self.engine = Engine(options)
        function = target.forward if isinstance(target, torch.nn.Module) else target
        functools.update_wrapper(self, function, updated=())  # generate() reads the signature
        self.decoder = None
        if _is_decoder(target):
            from ._decoder import Decoder  # Transformers takes seconds to import

            self.decoder = Decoder(target, self.engine, with_sources=explaining)
        self._general = torch.compile(  # type: ignore[call-overload]
            function,
            backend=functools.partial(compile_with, self.engine),
            dynamic=True if self.decoder else None,
            isolate_recompiles=True,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.decoder and not (self.target.training or torch.is_autocast_enabled("cpu")):
            output = self.decoder.step(args, kwargs)
            if output is not None:
                return output
        with torch._dynamo.config.patch(specialize_float=True):  # else epsilon comes as a tensor
            return self._general(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.target, self.options)

    def refresh(self) -> None:
        self.engine.release_weights()
        if self.decoder:
            self.decoder.refresh()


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
    name_or_folder: str | os.PathLike[str], *, dtype: torch.dtype | str = "auto", **options: Any
) -> Any:
    """Loads a causal language model from the Hugging Face hub or a folder, and compiles it."""
    from transformers import AutoModelForCausalLM

    Engine(options)  # a mistake in them should not wait for a download
    model = AutoModelForCausalLM.from_pretrained(name_or_folder, dtype=dtype)
    return compile(model.eval().requires_grad_(False), **options)


def explain(
    fn_or_model: Callable[..., Any], *args: Any, options: Options | None = None, **kwargs: Any
) -> Report:
    """Compiles `fn_or_model`, runs it once without gradients, and reports what fused.

    Without `options`, a model from `compile` keeps its own.
    """
    earlier = _compiled_part(fn_or_model)
    if options is None:
        options = earlier.options if earlier else {}
    compiled = Compiled(earlier.target if earlier else fn_or_model, options, explaining=True)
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
            engine.release_weights()
    else:
        _require_compiled(model).refresh()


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
