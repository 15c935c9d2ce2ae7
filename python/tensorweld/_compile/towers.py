"""The encoders of images and sound in a multimodal model."""

import functools
import weakref
from collections.abc import Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from .._options import Options
from .._runtime.engine import Engine, continuing_cache
from .._transformers.fast_path import Departures, LeavesFastPath
from .._transformers.inner_models import (
    Forwards,
    LinearProgram,
    is_encoder,
    own_forward,
    redirecting,
    towers_of,
)
from .._transformers.shallow_copy import ShallowCopy
from .fast_paths import make_encoder

if TYPE_CHECKING:
    from .._transformers.encoder import Encoder

_THEIR_OPTIONS = ("threads", "compact_weights", "fuse")


class _Tower:
    """One graph where the call suits the fast path. Many towers cut their attention by the sizes of
    each image, which no graph holds, and then only their linears are ours."""

    def __init__(
        self, tower: Module, engine: Engine, explaining: bool, departures: Departures
    ) -> None:
        self.module, self._engine, self._explaining = tower, engine, explaining
        self._departures = departures
        self._copy = ShallowCopy(tower)
        self._linears: dict[Module, LinearProgram] = {}

    @functools.cached_property
    def _encoder(self) -> "Encoder":
        return make_encoder(self._copy.model, self._engine, self._explaining, skips_padding=False)

    def is_at(self, model: Any, path: str) -> bool:
        for name in path.split("."):
            model = model._modules.get(name)
            if model is None:
                return False
        return model is self.module

    def _fast_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if own_forward(self.module) is not None:
            raise LeavesFastPath("its forward was replaced")
        if not is_encoder(self.module):
            raise LeavesFastPath("it is none of Transformers' own encoders")
        if self.module.training:
            raise LeavesFastPath("it is in training mode, which model.eval() ends")
        self._copy.follow()
        return self._encoder.call(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._fast_call(args, kwargs)
        except LeavesFastPath as error:
            reason = f"the tower {type(self.module).__name__} is not one graph, since {error}"
        self._departures.note(reason, "runs only a tower's linears")
        self._linears = {
            layer: self._linears.get(layer) or LinearProgram(layer, path, self._engine)
            for path, layer in self.module.named_modules()
            if LinearProgram.fits(layer)
        }
        with continuing_cache(False), redirecting(self._linears):
            eager = own_forward(self.module) or MethodType(type(self.module).forward, self.module)
            return eager(*args, **kwargs)


class Towers:
    """They have an engine of their own, since they are neither quantised nor sharded."""

    def __init__(self, options: Options, explaining: bool, departures: Departures) -> None:
        self._options = {key: options.get(key) for key in _THEIR_OPTIONS}
        self._explaining, self._departures = explaining, departures
        self._known: dict[Module, dict[str, _Tower]] = {}  # each model's, by their paths
        self.engine: Engine | None = None

    def _make(self, tower: Module) -> _Tower:
        if self.engine is None:
            self.engine = Engine(self._options)
            weakref.finalize(self, self.engine.weights.drop_packed).atexit = False
        return _Tower(tower, self.engine, self._explaining, self._departures)

    def forwards_of(self, model: Module) -> Forwards:
        """Every step asks, so they are looked for again only if one has been replaced."""
        known = self._known.get(model)
        if known is None or not all(each.is_at(model, path) for path, each in known.items()):
            kept = {each.module: each for each in (known or {}).values()}
            known = self._known[model] = {
                path: kept.get(each) or self._make(each) for path, each in towers_of(model).items()
            }
        return {each.module: each for each in known.values()}

    def forget_traces(self) -> None:
        self._known = {}
