"""A compiled function, or the forward of a compiled module."""

import fnmatch
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch

from . import _native
from ._backend import compile_with
from ._cache_keyword import cache_keyword
from ._distributed import local_part
from ._engine import RELEASED, Engine
from ._multimodal import Multimodal, inner_decoder
from ._options import Options, option_pairs


def _is_sharded(target: Any) -> bool:
    weights = target.parameters() if isinstance(target, torch.nn.Module) else []
    return any(local_part(weight) is not None for weight in weights)


def _is_decoder(target: Any) -> bool:
    """Transformers sets the flag on the models that work with a cache of fixed capacity."""
    return (
        getattr(target, "_can_compile_fullgraph", False)
        and "forward" not in vars(target)
        and cache_keyword(target) is not None
        and not target.config.is_encoder_decoder
    )


def _engine_options(target: Any, options: Options) -> Options:
    """A graph may know a tied weight by any of its names, so the patterns are given them all."""
    resolved = {key: value for key, value in options.items() if key != "calibration"}
    if not isinstance(target, torch.nn.Module):
        return resolved
    if _is_sharded(target):
        resolved.pop("tp", None)  # it has its ranks already
    named = list(target.named_parameters(remove_duplicate=False))
    inner = inner_decoder(target)  # whose graph knows them by shorter names
    named += [] if inner is None else inner.named_parameters(remove_duplicate=False)

    def names_of(weights: Iterable[Any]) -> list[str]:
        wanted = set(map(id, weights))
        return [name for name, weight in named if id(weight) in wanted]

    skipped = []
    for _, patterns in option_pairs({"quantize_skip": options.get("quantize_skip")}):
        for pattern in filter(None, patterns.decode().split(",")):
            found = [w for name, w in named if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
            if not found:  # a typo would quantise what it was meant to spare
                raise _native.OptionError(f"quantize_skip: no parameter's name has '{pattern}'")
            skipped += names_of(found)
    head = cast(Any, target).get_output_embeddings() if _is_decoder(target) or inner else None
    heads = names_of(head.parameters()) if head is not None else []
    return {"head_name": heads} | resolved | {"quantize_skip": skipped}


def _refuse_released(*_: object) -> None:
    if not torch.compiler.is_compiling():
        raise RuntimeError(RELEASED)


class Compiled:
    def __init__(
        self,
        target: Any,
        options: Options,
        engine: Engine | None = None,
        *,
        explaining: bool = False,
    ) -> None:
        self.target, self.options = target, dict(options)
        self.engine = engine or Engine(_engine_options(target, options))
        self._explaining = explaining
        self.releases_weights = False  # after the next call
        function = target.forward if isinstance(target, torch.nn.Module) else target
        functools.update_wrapper(self, function, updated=())  # generate() reads the signature
        self.decoder = None
        self._is_decoder = _is_decoder(target)
        modules = target.modules() if isinstance(target, torch.nn.Module) else []
        self._hooked = [module for module in modules if module._backward_hooks]
        self._multimodal = None
        inner = inner_decoder(target)
        if inner is not None and _is_decoder(inner) and not _is_sharded(target):
            self._inner = Compiled(inner, options, self.engine, explaining=explaining)
            self._multimodal = Multimodal(target, self._inner, self.engine)
        # Only Dynamo can trace DTensors, and a trace would not follow the offsets of positions.
        keeps_offsets = self._multimodal and any(
            hasattr(m, "rope_deltas") for m in target.modules()
        )
        if self._is_decoder and not _is_sharded(target) and not keeps_offsets:
            from ._decoder import Decoder  # Transformers takes seconds to import

            self.decoder = Decoder(target, self.engine, with_sources=explaining)
        self._function = function
        if engine is None:  # Dynamo's caches may keep the engine alive for longer than this
            weakref.finalize(self, self.engine.drop_packed).atexit = False
        if engine is None and options.get("calibration") is not None:
            self._calibrate(options["calibration"])

    @functools.cached_property
    def _general(self) -> Any:
        return torch.compile(  # type: ignore[call-overload]
            self._function,
            backend=functools.partial(compile_with, self.engine),
            # A report should not depend on the sizes of earlier calls, which Dynamo remembers.
            dynamic=True if self._is_decoder else False if self._explaining else None,
            isolate_recompiles=True,
        )

    def _dynamo_settings(self) -> Any:
        """Past its limits Dynamo runs a function eagerly, which would drop the quantisation."""
        return torch._dynamo.config.patch(
            specialize_float=self._is_decoder,  # a model's floats do not change
            recompile_limit=64,
            accumulated_recompile_limit=2**30,
            fail_on_recompile_limit_hit=self.options.get("quantize") not in (None, "none"),
        )

    @contextmanager
    def _without_backward_hooks(self) -> Iterator[None]:
        """Each would break the graph, and there is no backward pass for it to see."""
        hidden = [(module, module._backward_hooks) for module in self._hooked]
        hidden = [(module, hooks) for module, hooks in hidden if hooks]
        for module, hooks in hidden:
            module._backward_hooks = type(hooks)()
        try:
            yield
        finally:
            for module, hooks in hidden:
                module._backward_hooks = hooks

    def _calibrate(self, calls: Iterable[Any]) -> None:
        """Each call is a tensor, a tuple of arguments, or a mapping of keywords."""
        if self.options.get("quantize") is None:
            raise _native.OptionError("the option calibration needs quantize")
        _native.calibrate(self.engine.handle, True)
        try:
            with torch.no_grad():
                for call in [calls] if isinstance(calls, torch.Tensor | Mapping) else calls:
                    if isinstance(call, Mapping):
                        self(**call)
                    else:
                        self(*(call if isinstance(call, tuple | list) else [call]))
        finally:
            _native.calibrate(self.engine.handle, False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = None
        if (self.decoder or self._multimodal) and not (
            self.target.training or torch.is_autocast_enabled("cpu")
        ):
            output = self.decoder.step(args, kwargs) if self.decoder else None
            if output is None and self._multimodal:
                output = self._multimodal(args, kwargs)
        if output is None:
            with self._dynamo_settings(), self._without_backward_hooks():
                return self._general(*args, **kwargs)
        # Only here has one graph shown all uses of the weights, unless it was left to Dynamo.
        if self.releases_weights and not (self._multimodal and "_general" in vars(self._inner)):
            self.releases_weights = False
            self.release_weights()
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        if self.engine.has_released:
            raise RuntimeError(RELEASED)
        return Compiled, (self.target, self.options)

    def refresh(self) -> None:
        self.engine.drop_packed()
        if self.decoder:
            self.decoder.refresh()
        if self._multimodal:
            self._inner.refresh()

    def release_weights(self) -> int:
        if not isinstance(self.target, torch.nn.Module):
            raise TypeError("only a module's weights can be released")
        eager = set(map(id, self._multimodal.eager_weights())) if self._multimodal else set()
        weights = self.engine.only_packed(w for w in self.target.parameters() if id(w) not in eager)
        released = set(map(id, weights))
        for weight in weights:
            self.engine.release(weight)
        for module in self.target.modules():
            if released.intersection(map(id, module._parameters.values())):
                module.register_forward_pre_hook(_refuse_released)
                module.register_state_dict_pre_hook(_refuse_released)
                module.register_load_state_dict_pre_hook(_refuse_released)
        return sum(weight.nbytes for weight in weights)
