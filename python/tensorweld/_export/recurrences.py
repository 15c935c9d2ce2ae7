"""One call in the place of each recurrence, for a graph that is only estimated.

Transformers writes a recurrence as a Python loop over the tokens, which no symbolic trace holds.
Its cost follows from its operands and from the size of its state, and these calls have both.
"""

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("tensorweld_estimated", "DEF")
_library.define("recurrence(Tensor x, Tensor[] others, int[] state) -> (Tensor, Tensor)")
_library.define("convolution(Tensor x, Tensor weight) -> Tensor")
_calls = torch.ops.tensorweld_estimated


def _fake_recurrence(x: Tensor, others: list[Tensor], state: list[int]) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((x.shape[0], *state), dtype=torch.float32)


torch.library.register_fake(_calls.recurrence.default, _fake_recurrence)
torch.library.register_fake(_calls.convolution.default, lambda x, weight: torch.empty_like(x))


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> Any:
    return _calls.recurrence(value, [query, key, g, beta], [*key.shape[2:], value.shape[3]])


def _scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, *_: Any, **keywords: Any) -> Any:
    results = _calls.recurrence(x, [dt, a, b, c], [*x.shape[2:], b.shape[3]])
    return results if keywords.get("return_final_states") else results[0]


def _convolution(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Any:
    return _calls.convolution(x, weight)


# By the names that Transformers' models give these functions.
_STAND_INS = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _scan,
    "causal_conv1d_fn": _convolution,
}


def _without_cache(function: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    kept = {k: None if k in ("cache_params", "past_key_values") else v for k, v in kwargs.items()}
    return function(module, *args, **kept)


def stand_in_for_recurrences(model: torch.nn.Module) -> bool:
    """Returns whether it has any. Only this model changes, and not its classes."""
    found = False
    for module in model.modules():
        own = inspect.unwrap(type(module).forward)
        if not _STAND_INS.keys().isdisjoint(own.__code__.co_names):
            changed = FunctionType(
                own.__code__, own.__globals__ | _STAND_INS, None, own.__defaults__, own.__closure__
            )
            module.forward = MethodType(functools.partial(_without_cache, changed), module)
            found = True
    return found
