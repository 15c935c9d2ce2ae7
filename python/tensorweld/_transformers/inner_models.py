"""A model with another inside it: a vision-language model, an encoder-decoder, or a wrapper.

Its own code runs eagerly: the merging of features, positions and adapters' bookkeeping all
depend on data and keep state. The models inside it, which take the time, are compiled.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from .._fx.text import graph_text, type_text
from .._runtime.backend import NEEDS_GRADIENTS
from .._runtime.engine import Engine, Program
from .fast_path import cache_keyword, parameters_of

Forwards = Mapping[Module, Callable[..., Any]]

_redirected: ContextVar[Forwards | None] = ContextVar("redirected", default=None)
_switching = threading.Lock()


class _Switch:
    """A module's forward while some thread redirects it. To the others the module stays eager."""

    def __init__(self, module: Module) -> None:
        self.module, self.eager, self.users = module, module.forward, 0
        self.was_own = "forward" in vars(module)
        functools.update_wrapper(self, self.eager, updated=())  # generate() reads the signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forwards = None if torch.compiler.is_dynamo_compiling() else _redirected.get()
        return (forwards or {}).get(self.module, self.eager)(*args, **kwargs)


@contextmanager
def redirecting(forwards: Forwards) -> Iterator[None]:
    """A wrapper may reach its inner model by any route, so no copy of it would do."""
    with _switching:
        switches = [m.forward if isinstance(m.forward, _Switch) else _Switch(m) for m in forwards]
        for switch in switches:
            vars(switch.module)["forward"] = switch
            switch.users += 1
    token = _redirected.set({**(_redirected.get() or {}), **forwards})
    try:
        yield
    finally:
        _redirected.reset(token)
        with _switching:
            for switch in switches:
                switch.users -= 1
                if not switch.users and switch.was_own:
                    vars(switch.module)["forward"] = switch.eager
                elif not switch.users:
                    del vars(switch.module)["forward"]


def own_forward(module: Module) -> Any:
    """That which a user has set on the module itself, or None."""
    forward = vars(module).get("forward")
    if isinstance(forward, _Switch):
        forward = forward.eager
    if forward is None or type(forward).__module__.startswith("tensorweld."):
        return None
    return None if forward == MethodType(type(module).forward, module) else forward


def _is_transformers_own(model: Any) -> bool:
    return bool(type(model).forward.__module__.startswith("transformers.models."))


def suits_fixed_cache(model: Any) -> bool:
    """Transformers flags the models that it knows to. Its others are tried, and most do."""
    return bool(model._can_compile_fullgraph) or _is_transformers_own(model)


def _is_single_stack(model: Any) -> bool:
    """A model of Transformers' that is not an encoder together with a decoder."""
    return (
        hasattr(type(model), "_can_compile_fullgraph")
        and own_forward(model) is None
        and not ("encoder_outputs" in parameters_of(model) and model.config.is_encoder_decoder)
    )


def is_encoder(model: Any) -> bool:
    """One that keeps no cache. A class such as BERT's is either, as its config says."""
    if not _is_single_stack(model) or not _is_transformers_own(model):
        return False
    if cache_keyword(model) is None:
        return True
    config = model.config
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", True)
    return "encoder_hidden_states" in parameters_of(model) and not vars(model).get(
        "is_decoder", decodes
    )


def is_decoder(model: Any) -> bool:
    return (
        _is_single_stack(model)
        and suits_fixed_cache(model)
        and cache_keyword(model) is not None
        and not is_encoder(model)
    )


def both_stacks(model: Any) -> list[Module]:
    """Of an encoder-decoder for text."""
    if not hasattr(type(model), "get_encoder") or own_forward(model) is not None:
        return []
    if "encoder_outputs" not in parameters_of(model) or not model.config.is_encoder_decoder:
        return []
    encoder, decoder = model.get_encoder(), model.get_decoder()
    return [encoder, decoder] if is_encoder(encoder) and is_decoder(decoder) else []


def text_decoder(model: Any) -> Any:
    """That of a Transformers model that has other parts too, or None."""
    if not hasattr(type(model), "get_decoder") or own_forward(model) is not None:
        return None
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return None
    decoder = model.get_decoder()
    return decoder if decoder is not model and is_decoder(decoder) else None


def towers_of(model: Any) -> dict[str, Module]:
    """A multimodal model's encoders of images and of sound, by their paths."""
    found = [model.get_encoder(modality) for modality in ("image", "audio")]
    wholes = model, model.base_model
    return {
        path: each for path, each in model.named_modules() if each in found and each not in wholes
    }


def wrapped_models(model: Module) -> list[Module]:
    """Those of a wrapper. None if it has matrices of its own, which would then stay eager."""
    found, pending = [], [model]
    while pending:
        module = pending.pop()
        if module is not model and (
            is_decoder(module) or is_encoder(module) or text_decoder(module) is not None
        ):
            found.append(module)
            continue
        has_matrix = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
        if has_matrix and not isinstance(module, torch.nn.Embedding):
            return []
        pending += module.children()
    return found


def generating_models(model: Module) -> list[Module]:
    """Those inside it, to which its `generate` may hand the work."""
    inside = (module for module in model.modules() if module is not model)
    return [module for module in inside if hasattr(type(module), "prepare_inputs_for_generation")]


def inner_models(model: Module) -> list[Module]:
    """All that may be compiled apart from it."""
    found = [*wrapped_models(model), *both_stacks(model), *generating_models(model)]
    if is_decoder(model) and not hasattr(model, "generate"):
        found.append(cast(Module, model.base_model))
    found += [each for each in map(text_decoder, [model, *found]) if each is not None]
    return list(dict.fromkeys(found))


class LinearProgram:
    """A linear layer as one program for all sizes, under the names that the options know."""

    def __init__(self, layer: Module, name: str, engine: Engine) -> None:
        self._layer, self._name, self._engine = layer, re.sub(r"[^\w.]", "_", name), engine
        self._programs: dict[str, Program] = {}

    @staticmethod
    def fits(layer: Any) -> bool:
        is_linear = type(layer) is torch.nn.Linear and own_forward(layer) is None
        is_patched = torch.nn.Linear.forward.__globals__ is not vars(torch.nn.modules.linear)
        return is_linear and not is_patched and type(layer.weight) is torch.nn.Parameter

    def __call__(self, x: Tensor) -> Tensor:
        parts = {f"{self._name}.{key}": part for key, part in self._layer.named_parameters()}
        if torch.is_grad_enabled() and any(each.requires_grad for each in [x, *parts.values()]):
            raise RuntimeError(NEEDS_GRADIENTS)
        lines = [
            f"param {name}: {type_text(part.dtype, [str(size) for size in part.shape])}"
            for name, part in parts.items()
        ]
        lines.append(f"input x: {type_text(x.dtype, ['tokens', str(x.shape[-1])])}")
        lines += [f"y = linear(x, {', '.join(parts)})", "return y"]
        text = graph_text(lines)
        if text not in self._programs:
            self._programs[text] = Program(self._engine, text, len(parts))
        y = self._programs[text].run([*parts.values(), x.reshape(-1, x.shape[-1])])[0]
        return y.view(*x.shape[:-1], y.shape[-1])
