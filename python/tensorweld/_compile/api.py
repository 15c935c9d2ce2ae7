"""The package's functions that need PyTorch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from .. import _native
from .._files.hub import HUB_KEYWORDS, Checkpoint
from .._options import Options
from .._report import Report, recording
from .._runtime.engine import Engine
from .._torch import OptimizedModule
from .._transformers.model_options import compiler_options
from .._transformers.shallow_copy import ShallowCopy
from .compiled import Compiled, Generate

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
    if earlier and earlier.copy:
        earlier.copy.follow()
    copy = ShallowCopy(target, cast(Any, model)) if isinstance(target, torch.nn.Module) else None
    compiled = Compiled(target, options, copy)
    if copy:
        own = vars(copy.model)
        own.update(forward=compiled, train=copy.train)
        if not hasattr(target, "refresh"):
            own.update(refresh=compiled.refresh)
        if callable(getattr(target, "generate", None)):
            own.update(generate=Generate(compiled))
        # Pickling goes in this order, and the forward prepares the modules for it.
        copy.model.__dict__ = {"forward": compiled} | own
    compiled.calibrate()
    return cast(Target, copy.model if copy else compiled)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    keep_weights: bool = False,
    **options: Any,
) -> Any:
    """Loads the class that a checkpoint's `architectures` names, and compiles it.

    It takes the hub's keywords: `revision`, `token`, `cache_dir`, `local_files_only`, `subfolder`,
    `trust_remote_code` and `gguf_file`. A quantised checkpoint or a GGUF file keeps its narrow
    weights. Unless `keep_weights` is set, the first call is followed by `release_weights`, so that
    memory holds one copy of them.
    """
    from .._checkpoints.loading import load_model  # Transformers takes seconds to import

    hub = {key: options.pop(key) for key in HUB_KEYWORDS if key in options}
    Engine(compiler_options(options))  # fail early
    model = compile(load_model(Checkpoint(os.fspath(name_or_folder), **hub), dtype), **options)
    _require_compiled(model).releases_weights = not keep_weights
    return model


def load_tokenizer(name_or_folder: str | os.PathLike[str], **hub: Any) -> Any:
    """The Transformers tokenizer of what `from_pretrained` loads, with the same hub keywords. From
    a GGUF file, it gives llama.cpp's tokens, which `AutoTokenizer` does not always do."""
    from .._checkpoints.loading import require_tokenizer

    return require_tokenizer(Checkpoint(os.fspath(name_or_folder), **hub))


def explain(
    fn_or_model: Callable[..., Any], *args: Any, options: Options | None = None, **kwargs: Any
) -> Report:
    """Compiles `fn_or_model`, runs it once without gradients, and reports what fused.

    Without `options`, a model from `compile` keeps its own.
    """
    earlier = _compiled_part(fn_or_model)
    target, copy = (earlier.target, earlier.copy) if earlier else (fn_or_model, None)
    if earlier and options is None:
        earlier.calibrate()
        compiled = Compiled(target, earlier.options, copy, earlier.engine, explaining=True)
    else:
        compiled = Compiled(target, options or {}, copy, explaining=True)
        compiled.calibrate()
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

    Nearly every change is noticed without this. What is not is a write to a few scattered elements
    that PyTorch does not count, as through `.data` or NumPy. Given a decoder, this also has its
    attributes and code studied again.
    """
    if isinstance(model, OptimizedModule) or model is None:
        for engine in Engine.living():
            engine.weights.drop_packed()
    else:
        _require_compiled(model).refresh()


def release_weights(model: object) -> int:
    """Gives back the memory of the weights of which a compiled model's calls so far have needed
    only packed copies, and returns their bytes. They keep their values, in a file."""
    return _require_compiled(model).release_weights()


@dataclass(frozen=True)
class Stats:
    """How a compiled model runs, and what it holds now."""

    kernel_set: str
    threads: int
    packed_bytes: int
    workspace_bytes: int
    graphs: int  # compiled so far
    left_fast_path: tuple[str, ...] = ()  # each reason for which a call did


def stats(model: object) -> Stats:
    """For a model or function from `compile`."""
    compiled = _require_compiled(model)
    engines, reasons = compiled.context.engines, tuple(compiled.context.departures.reasons)
    kernel_sets, threads, packed, workspace = zip(
        *(_native.engine_facts(engine.handle) for engine in engines), strict=True
    )
    graphs = sum(engine.graphs for engine in engines)
    return Stats(kernel_sets[0], threads[0], sum(packed), sum(workspace), graphs, reasons)
