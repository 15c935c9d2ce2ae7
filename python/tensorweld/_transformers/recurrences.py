"""An operator in the place of each function that Transformers has for a recurrence.

Those are loops over the tokens, which no symbolic trace holds. An entry takes its function's
arguments by their names. stand_ins.py puts it in place, once it has agreed with that function.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from .._ops import library as _registered  # noqa: F401
from .fast_path import Untraceable
from .states import WithStates

_ops = torch.ops.tensorweld
_NORM_EPS = 1e-6

# Gives a tensor of the shape, with the tokens at the axis whose size is None.
Sampler = Callable[..., Tensor]


class Recurrence(NamedTuple):
    run: Callable[..., Any]  # takes the cache first
    samples: Callable[[Sampler], list[dict[str, Any]]]  # calls that try all of its arguments
    # They only choose how it computes, or give a state, which the model is told that it lacks.
    ignored: tuple[str, ...] = ()


def _convolution(
    cache: WithStates,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Any,
    activation: str | None,
    dilation: int = 1,
) -> Tensor:
    if dilation != 1:
        raise Untraceable("its causal convolution is dilated")
    x, (channels, taps) = hidden_states, weight.shape
    own = "silu" if activation in ("silu", "swish") else None
    out, _ = cache.carry(
        lambda state: _ops.causal_conv(x.mT.to(weight.dtype), weight, bias, state, activation=own),
        x, weight.dtype, (taps, channels), (channels, taps), is_transposed=True, convolves=True,
    )  # fmt: skip
    if activation is not None and own is None:
        out = ACT2FN[activation](out)
    return out.to(x.dtype).mT


def _convolution_samples(sample: Sampler) -> list[dict[str, Any]]:
    plain = {"hidden_states": sample(2, 5, None), "weight": sample(5, 4)}
    return [plain, plain | {"bias": sample(5), "activation": "silu"}]


def _delta_rule(
    cache: WithStates,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[Tensor, Tensor | None]:
    shape = (value.shape[2], key.shape[3], value.shape[3])
    operands = query, key, value.to(query.dtype), g.float(), beta
    eps = _NORM_EPS if use_qk_l2norm_in_kernel else None
    out, state = cache.carry(
        lambda state: _ops.gated_delta_rule(*operands, state, eps=eps),
        value, torch.float32, shape, shape, is_transposed=False,
    )  # fmt: skip
    return out, state if output_final_state else None


def _delta_rule_samples(sample: Sampler, decays: tuple[int, ...] = ()) -> list[dict[str, Any]]:
    plain = {
        "query": sample(2, None, 3, 4),
        "key": 0.3 * sample(2, None, 3, 4),
        "value": sample(2, None, 3, 6),
        "g": -sample(2, None, 3, *decays).abs(),
        "beta": sample(2, None, 3).sigmoid(),
        "output_final_state": True,
    }
    small = {"query": 1e-3 * sample(2, None, 3, 4)}  # so that eps shows
    return [plain, plain | small | {"use_qk_l2norm_in_kernel": True}]


def _steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if softplus else dt


def _scan_by_channels(
    cache: WithStates,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    return_last_state: bool,
) -> Any:
    """Mamba's, which has its tokens last, and is a scan of one head."""
    x, (channels, rows) = hidden_states.mT, A.shape
    steps = _steps(dt.mT, delta_bias, delta_softplus).float()
    operands = x[:, :, None], steps[:, :, None], A.float().T[None], *(
        each.mT[:, :, None] for each in (B, C))  # fmt: skip
    out, state = cache.carry(
        lambda state: _ops.selective_scan(*operands, state),
        x, torch.float32, (1, rows, channels), (channels, rows), is_transposed=True,
    )  # fmt: skip
    out = out[:, :, 0].to(x.dtype)
    out = out if D is None else out + x * D
    out = out if z is None else out * functional.silu(z.mT)
    return (out.mT, state) if return_last_state else out.mT


def _by_channels_samples(sample: Sampler) -> list[dict[str, Any]]:
    plain = {
        "hidden_states": sample(2, 5, None),
        "dt": sample(2, 5, None).abs(),
        "A": -sample(5, 3).abs(),
        "B": sample(2, 3, None),
        "C": sample(2, 3, None),
        "return_last_state": True,
    }
    gated = {"D": sample(5), "z": sample(2, 5, None), "delta_bias": sample(5)}
    return [plain, plain | gated | {"delta_softplus": True}]


def _scan_by_heads(
    cache: WithStates,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
) -> Any:
    """Mamba-2's."""
    x, rows, (heads, width) = hidden_states, B.shape[3], hidden_states.shape[2:]
    steps = _steps(dt, dt_bias, dt_softplus).clamp(*dt_limit).float()
    out, state = cache.carry(
        lambda state: _ops.selective_scan(x, steps, A.float(), B, C, state),
        x, torch.float32, (heads, rows, width), (heads, width, rows), is_transposed=True,
    )  # fmt: skip
    out = out if D is None else out + D[..., None] * x.float()
    return (out, state) if return_final_states else out


def _by_heads_samples(sample: Sampler) -> list[dict[str, Any]]:
    plain = {
        "hidden_states": sample(2, None, 4, 5),
        "dt": sample(2, None, 4).abs(),
        "A": -sample(4).abs(),
        "B": sample(2, None, 2, 3),
        "C": sample(2, None, 2, 3),
        "chunk_size": 4,
        "dt_limit": (0.0, math.inf),
        "return_final_states": True,
    }
    others = {"D": sample(4), "dt_bias": sample(4), "dt_softplus": True, "dt_limit": (0.5, 1.5)}
    return [plain, plain | others]


def _matrix_lstm(
    cache: WithStates,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    fgate: Tensor,
    igate: Tensor,
    c_initial: Tensor,
    n_initial: Tensor,
    m_initial: Tensor,
    return_last_states: bool,
    eps: float,
) -> Any:
    """The mLSTM's, which is given its states. It has no operator: each token attends to the step's
    earlier ones and to the state, with weights whose greatest logarithm is `m`."""
    q, k, v, c, n = (each.float() for each in (query, key, value, c_initial, n_initial))
    q, decays = q * q.shape[3] ** -0.5, -functional.softplus(-fgate.float())[..., None]
    places = torch.arange(q.shape[2], device=q.device)
    # Summed from each token on, since a difference of two long sums would lose their last digits.
    between = torch.where(places[:, None] > places, decays, 0).cumsum(2)
    logs = torch.where(places[:, None] >= places, between + igate.float()[:, :, None], -math.inf)
    carried = decays.cumsum(2) + m_initial.float()[..., None]
    m = torch.maximum(carried, logs.amax(3, keepdim=True))
    weights, kept = (logs - m).exp(), (carried - m).exp()
    scores = q @ k.mT * weights
    total = scores.sum(3, keepdim=True) + kept * (q @ n[..., None])
    out = (scores @ v + kept * (q @ c)) / (torch.maximum(total.abs(), (-m).exp()) + eps)
    added, kept = k * weights[:, :, -1, :, None], kept[:, :, -1]
    states = kept[..., None] * c + added.mT @ v, kept * n + added.sum(2), m[:, :, -1]
    return (out.to(query.dtype), states) if return_last_states else out.to(query.dtype)


def _matrix_lstm_samples(sample: Sampler) -> list[dict[str, Any]]:
    tokens = {"query": (4,), "key": (4,), "value": (6,), "fgate": (), "igate": ()}
    states = {"c_initial": (4, 6), "n_initial": (4,), "m_initial": (1,)}
    call: dict[str, Any] = {name: sample(2, 3, None, *rest) for name, rest in tokens.items()}
    call |= {name: sample(2, 3, *rest) for name, rest in states.items()}
    return [call | {"chunk_size": 4, "eps": 0.1}]


_CHUNKED = ("chunk_size", "initial_state")

RECURRENCES = {
    "causal_conv1d_fn": Recurrence(_convolution, _convolution_samples),
    "torch_chunk_gated_delta_rule": Recurrence(_delta_rule, _delta_rule_samples, _CHUNKED),
    "chunk_kimi_delta_attention": Recurrence(
        _delta_rule, lambda sample: _delta_rule_samples(sample, (4,)), _CHUNKED
    ),
    "mamba_selective_scan": Recurrence(
        _scan_by_channels, _by_channels_samples, ("use_mambapy", "use_associative_scan")
    ),
    "mamba2_chunk_scan": Recurrence(
        _scan_by_heads, _by_heads_samples, ("chunk_size", "initial_states")
    ),
}

_KERNELS = tuple(f"mlstm_{kind}_kernel" for kind in ("chunkwise", "sequence", "step"))

# Functions that a module holds with some arguments bound. Each is checked with those.
BOUND_RECURRENCES = {
    "wrap_chunkwise_arbitrary_sequence_length": Recurrence(
        _matrix_lstm,
        _matrix_lstm_samples,
        (*_KERNELS, "chunk_size", "autocast_kernel_dtype", "enable_logging"),
    ),
}
