"""A compiled function, or the forward of a compiled module: it chooses each call's path."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from .._fx.distributed import is_sharded
from .._options import Options
from .._runtime.engine import Engine, continuing_cache
from .._transformers.capture import make_hooks_picklable
from .._transformers.fast_path import (
    CannotBeTraced,
    Departures,
    HasManySizes,
    LeavesFastPath,
    NeedsEagerMode,
    PoolsLongPrompt,
)
from .._transformers.inner_models import (
    Forwards,
    LinearProgram,
    both_stacks,
    generating_models,
    is_decoder,
    is_encoder,
    own_forward,
    redirecting,
    text_decoder,
    wrapped_models,
)
from .._transformers.lookahead import looking_ahead, step_ahead
from .._transformers.model_options import engine_options, skips_padding, speculates
from .._transformers.shallow_copy import ShallowCopy
from . import calibration
from .dynamo_path import DynamoPath
from .fast_paths import make_decoder, make_encoder, with_token_loop
from .towers import Towers

if TYPE_CHECKING:
    from .._transformers.decoder import Decoder
    from .._transformers.encoder import Encoder
    from .._transformers.token_loop import Step


@dataclass
class Context:
    """What a compiled model shares with the models inside it."""

    engine: Engine
    options: Options
    explaining: bool = False
    departures: Departures = field(default_factory=Departures)
    inner: dict[Module, "Forward"] = field(default_factory=dict)
    calls: int = 0

    @functools.cached_property
    def towers(self) -> Towers:
        return Towers(self.options, self.explaining, self.departures)

    @property
    def engines(self) -> list[Engine]:
        return [each for each in (self.engine, self.towers.engine) if each]

    @property
    def is_quantised(self) -> bool:
        return self.options.get("quantize") not in (None, "none")

    def forwards_of(self, models: Iterable[Module]) -> dict[Module, Callable[..., Any]]:
        def forward_of(model: Module) -> Forward:
            if model not in self.inner:
                self.inner[model] = Forward(model, ShallowCopy(model), self)
            return self.inner[model]

        return {model: forward_of(model) for model in models}


def _continues_cache(kwargs: dict[str, Any]) -> bool | None:
    """None where only the number of tokens can tell."""
    caches = (each for each in kwargs.values() if hasattr(each, "get_seq_length"))
    try:
        return None if any(cache.get_seq_length() for cache in caches) else False
    except ValueError:  # it holds only a recurrent state
        return None


class Forward:
    """Runs `target`, or its shallow copy if it has one."""

    def __init__(self, target: Any, copy: ShallowCopy | None, context: Context) -> None:
        self.target, self.copy, self.context = target, copy, context
        self._model = copy.model if copy else target
        self._is_module = isinstance(target, Module)
        self._is_sharded = is_sharded(target)  # only Dynamo can trace DTensors
        self._heads: dict[Module, LinearProgram] = {}
        self._take_forward(own_forward(target) if self._is_module else target)
        functools.update_wrapper(self, self._eager, updated=())  # generate() reads the signature

    def _take_forward(self, own: Any) -> None:
        """`own` is a function, or a forward that was set on the module itself."""
        target, self._own = self.target, own
        self._eager = MethodType(type(target).forward, self._model) if own is None else own
        self._is_decoder, self._is_encoder = is_decoder(target), is_encoder(target)
        self._has_both_stacks = not self._is_sharded and bool(both_stacks(target))
        self._is_multimodal = not self._is_sharded and text_decoder(target) is not None
        # A trace would not follow the offsets of multimodal positions.
        self._keeps_offsets = self._is_multimodal and any(
            hasattr(module, "rope_deltas") for module in target.modules()
        )
        self._is_wrapper = own is None and not (
            self._is_decoder or self._is_encoder or self._is_sharded
        )
        # A report should not depend on the sizes of earlier calls, which Dynamo remembers.
        context = self.context
        dynamic = True if self._is_decoder else False if context.explaining else None
        self._general = DynamoPath(
            self._eager, target, context.engine, dynamic=dynamic, is_quantised=context.is_quantised
        )

    @functools.cached_property
    def _decoder(self) -> "Decoder":
        return make_decoder(self._model, self.context.engine, self.context.explaining)

    @functools.cached_property
    def _encoder(self) -> "Encoder":
        context = self.context
        skips = skips_padding(context.options)
        return make_encoder(self._model, context.engine, context.explaining, skips)

    def _fast_step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._own is not None:
            raise LeavesFastPath("its forward was replaced")
        if not (self._is_decoder or self._is_encoder) or self._keeps_offsets:
            raise LeavesFastPath("it is no decoder that is known to suit a cache of fixed size")
        if self._is_sharded:
            raise LeavesFastPath("its weights are DTensors")
        if self._model.training:
            raise LeavesFastPath("it is in training mode, which model.eval() ends")
        if torch.is_autocast_enabled("cpu"):
            raise LeavesFastPath("autocast is on")
        if self._is_encoder:
            return self._encoder.call(args, kwargs)
        return step_ahead(self._decoder.step, args, kwargs)

    def _inner_forwards(self, departure: Exception | None) -> Forwards:
        """They are looked for at each call, since a model's parts can be replaced."""
        if torch.is_autocast_enabled("cpu"):
            return {}
        if isinstance(departure, PoolsLongPrompt):
            return self.context.forwards_of([self.target.base_model])
        if self._has_both_stacks:
            parts = both_stacks(self.target)
        elif self._is_multimodal:
            parts = [each for each in [text_decoder(self.target)] if each is not None]
        else:
            return self.context.forwards_of(wrapped_models(self.target) if self._is_wrapper else [])
        if not parts:
            return {}
        head = self.target.get_output_embeddings()
        is_inside = any(head in part.children() for part in parts)  # and so in that one's graph
        if is_inside or not LinearProgram.fits(head):
            self._heads = {}
        elif head not in self._heads:
            path = next(path for path, each in self.target.named_modules() if each is head)
            self._heads = {head: LinearProgram(head, path, self.context.engine)}
        towers = self.context.towers.forwards_of(self.target) if self._is_multimodal else {}
        return {**self.context.forwards_of(parts), **self._heads, **towers}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.context.calls += 1
        if self.copy:
            self.copy.follow()
        if self._is_module and (own := own_forward(self.target)) is not self._own:
            self._take_forward(own)
        departure = None
        generates = hasattr(type(self.target), "prepare_inputs_for_generation")
        if self._is_decoder or self._is_encoder or generates:
            try:
                return self._fast_step(args, kwargs)
            except LeavesFastPath as error:
                # An encoder has many other kinds of call, for which torch.compile is the rule.
                is_surprise = isinstance(error, CannotBeTraced | HasManySizes)
                is_usual = self._is_encoder and not (generates or is_surprise)
                departure = None if is_usual else error.with_traceback(None)
        try:
            return self._general_call(departure, args, kwargs)
        finally:
            if self.copy:
                self.copy.share_hooks()

    def _general_call(
        self, why: Exception | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        with continuing_cache(_continues_cache(kwargs)):
            if inner := self._inner_forwards(why):
                with redirecting(inner):
                    return self._eager(*args, **kwargs)
            return self._depart(why, args, kwargs)

    def _depart(self, why: Exception | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, note = type(self.target).__name__, self.context.departures.note
        if isinstance(why, NeedsEagerMode):
            if self.context.is_quantised:
                raise ValueError(f"tensorweld cannot run {name} quantised: {why}")
            note(str(why), f"runs {name} eagerly")
            return self._eager(*args, **kwargs)
        if why is not None:
            note(str(why), f"falls back to torch.compile for {name}, which compiles more often")
        return self._general(args, kwargs)

    def forget_traces(self) -> None:
        vars(self).pop("_decoder", None)
        vars(self).pop("_encoder", None)


class Compiled(Forward):
    """The outermost forward, which owns the engine unless it is given one."""

    def __init__(
        self,
        target: Any,
        options: Options,
        copy: ShallowCopy | None = None,
        engine: Engine | None = None,
        *,
        explaining: bool = False,
    ) -> None:
        self.options = dict(options)
        self._speculates = speculates(target, options)
        skips_padding(options)  # to fail early
        self.engine = engine or Engine(engine_options(target, options))
        super().__init__(target, copy, Context(self.engine, self.options, explaining))
        self.releases_weights = False  # after each call that may have packed some
        self._released_at: list[tuple[int, int]] | None = None
        self._is_calibrated = engine is not None
        if engine is None:  # Dynamo's caches may keep the engine alive for longer than this
            weakref.finalize(self, self.engine.weights.drop_packed).atexit = False

    def calibrate(self) -> None:
        if not self._is_calibrated:
            calibration.calibrate(self.engine, self.options, self.target, super().__call__)
            self._is_calibrated = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calibrate()  # a copy can be calibrated only once it is whole
        output = super().__call__(*args, **kwargs)
        self._keep_released()
        return output

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self.calibrate()
        with looking_ahead(self._speculates):
            return self._generate(*args, **kwargs)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        for engine in self.context.engines:
            engine.weights.doubt()
        generate = self.target.generate
        is_method = getattr(generate, "__self__", None) is self.target
        if self.copy:
            self.copy.follow()
        is_plain = is_method and generate.__module__ == "transformers.generation.utils"
        if is_plain and not self._has_both_stacks:  # it calls no other model than its own
            has_loop = self._is_decoder and not self._speculates and "custom_generate" not in kwargs
            model = with_token_loop(self._model, self._steps_after) if has_loop else self._model
            return generate.__func__(model, *args, **kwargs)
        if is_method:
            generate = MethodType(generate.__func__, self._model)
        calls = self.context.calls
        inner = self.context.forwards_of(generating_models(self.target) + both_stacks(self.target))
        with redirecting({self.target: self, **inner}):
            output = generate(*args, **kwargs)
        if self.context.calls == calls:
            reason = "its generate() calls no forward that tensorweld has compiled"
            self.context.departures.note(reason, f"runs {type(self.target).__name__} eagerly")
        self._keep_released()
        return output

    def _steps_after(self, kwargs: dict[str, Any]) -> "Step | None":
        decoder = vars(self).get("_decoder")
        is_called = vars(self._model).get("forward") is self
        steps = decoder.steps_after(kwargs) if decoder and is_called else None
        if steps is None:
            return None

        def step(tokens: list[int], guarded: bool) -> torch.Tensor | None:
            if self.copy and guarded:
                self.copy.follow()
            is_same = vars(self).get("_decoder") is decoder and own_forward(self.target) is None
            is_plain = is_same and not torch.is_autocast_enabled("cpu")
            return steps(tokens, guarded) if is_plain else None

        return step

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_module:
            make_hooks_picklable(self.target)
        return Compiled, (self.target, self.options, self.copy)

    def refresh(self) -> None:
        for engine in self.context.engines:
            engine.weights.drop_packed()
        self.context.towers.forget_traces()
        for forward in (self, *self.context.inner.values()):
            forward.forget_traces()

    def _keep_released(self) -> None:
        """Packing reads a weight's pages again. One that was written since stays in memory."""
        if self.releases_weights and self._released_at != self._packings():
            self.release_weights(may_write=self._released_at is None)
            self._released_at = self._packings()

    def _packings(self) -> list[tuple[int, int]]:
        return [(engine.graphs, engine.weights.epoch) for engine in self.context.engines]

    def release_weights(self, *, may_write: bool = True) -> int:
        if not isinstance(self.target, Module):
            raise TypeError("only a module's weights can be released")
        return sum(
            engine.weights.release(
                engine.only_packed(self.target.parameters()), may_write=may_write
            )
            for engine in self.context.engines
        )


class Generate:
    """A compiled model's `generate`, which has the original's signature."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        functools.update_wrapper(self, compiled.target.generate, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.generate(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self._compiled,)
