"""A model with a decoder inside it, such as a vision-language one.

Its own code runs eagerly: the encoders, the merging of their features and the positions, all of
which depend on data and keep state. The decoder and the head, which take the time, are compiled.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ._backend import NEEDS_GRADIENTS
from ._engine import Engine, Program
from ._text import HEADER, type_text


def inner_decoder(model: Any) -> Any:
    """The text model of a Transformers model that has other parts too, or None."""
    config: Any = getattr(model, "config", None)
    if not hasattr(model, "get_decoder") or not hasattr(config, "get_text_config"):
        return None
    if "forward" in vars(model) or config.is_encoder_decoder or config.get_text_config() is config:
        return None
    decoder = model.get_decoder()
    return decoder if decoder is not model and hasattr(decoder, "config") else None


class _Head:
    """A linear layer as one program for all sizes, under the names that the options know."""

    def __init__(self, layer: torch.nn.Linear, name: str, engine: Engine) -> None:
        self._layer, self._name, self._engine = layer, re.sub(r"[^\w.]", "_", name), engine
        self._programs: dict[str, Program] = {}

    def __call__(self, x: Tensor) -> Tensor:
        parts = {f"{self._name}.{key}": part for key, part in self._layer.named_parameters()}
        if torch.is_grad_enabled() and any(each.requires_grad for each in [x, *parts.values()]):
            raise RuntimeError(NEEDS_GRADIENTS)
        lines = [
            f"param {name}: {type_text(part.dtype, [str(size) for size in part.shape])}"
            for name, part in parts.items()
        ]
        lines.append(f"input x: {type_text(x.dtype, ['tokens', str(x.shape[-1])])}")
        lines += [f"logits = linear(x, {', '.join(parts)})", "return logits"]
        text = "\n".join([HEADER, "graph {", *lines, "}"])
        if text not in self._programs:
            self._programs[text] = Program(self._engine, text, len(parts))
        logits = self._programs[text].run([*parts.values(), x.reshape(-1, x.shape[-1])])[0]
        return logits.view(*x.shape[:-1], logits.shape[-1])


def _is_ours(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("tensorweld.")


class Multimodal:
    """Calls the model with `decode` in the place of its decoder's forward."""

    def __init__(self, model: Any, decode: Callable[..., Any], engine: Engine) -> None:
        self._model, self.decoder = model, inner_decoder(model)
        paths = {module: path for path, module in model.named_modules()}
        self._forwards = {paths[self.decoder]: decode}
        self._head = model.get_output_embeddings()
        if type(self._head) is torch.nn.Linear:
            self._forwards[paths[self._head]] = _Head(self._head, paths[self._head], engine)

    def eager_weights(self) -> list[Tensor]:
        """Those that PyTorch may read, which a tied head's is too."""
        compiled = {*self.decoder.modules(), self._head} - {self._model.get_input_embeddings()}
        modules = [module for module in self._model.modules() if module not in compiled]
        return [weight for module in modules for weight in module.parameters(recurse=False)]

    def _twins(self) -> dict[Module, Module]:
        """Of the modules on the way to the compiled ones. The model itself stays eager."""
        twins: dict[Module, Module] = {}

        def twin_of(module: Module) -> Module:
            if module not in twins:
                twins[module] = copy.copy(module)
                vars(twins[module])["_modules"] = dict(module._modules)
            return twins[module]

        for path, forward in self._forwards.items():
            module = self._model
            for name in path.split("."):
                parent, module = module, module._modules[name]
                twin_of(parent)._modules[name] = twin_of(module)
            # Ours refuse an eager call once weights are released.
            hooks = {key: h for key, h in module._forward_pre_hooks.items() if not _is_ours(h)}
            vars(twins[module]).update(forward=forward, _forward_pre_hooks=hooks)
        return twins

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        twins = self._twins()
        before = {module: dict(vars(twin)) for module, twin in twins.items()}
        output = type(self._model).forward(twins[self._model], *args, **kwargs)
        for module, twin in twins.items():  # such as the offsets of multimodal positions
            old = before[module]
            vars(module).update({k: v for k, v in vars(twin).items() if old.get(k, old) is not v})
        return output
