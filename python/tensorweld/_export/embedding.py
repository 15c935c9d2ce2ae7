"""An encoder as `export` writes it: from token ids to one embedding for each sequence.

The checkpoint's files for sentence-transformers say how the tokens' states are pooled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from .._files.hub import Checkpoint, read_any_json, read_json
from .._transformers.encoder_trace import EncoderForm, TracedEncoder
from .._transformers.tracing import Trace
from .step import Exported

_MODULES, _SETTINGS = "modules.json", "sentence_bert_config.json"
_FORM = EncoderForm((("input_ids", torch.int64, ()),))


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, states.shape[1] + 1, dtype=states.dtype, device=states.device)
    return (states * weights[:, None]).sum(1) / weights.sum()


def _by_root(states: Tensor) -> Tensor:
    return states.sum(1) / torch.ones_like(states[:, :, :1]).sum(1).sqrt()


# By their names, each with its older flag, in the order in which those are joined.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states: states[:, 0]),
    "max": ("max_tokens", lambda states: states.amax(1)),
    "mean": ("mean_tokens", lambda states: states.mean(1)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", _by_root),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[:, -1]),
}


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str] = ("mean",)
    normalises: bool = False
    max_length: int | None = None
    is_stated: bool = False

    def __call__(self, states: Tensor) -> Tensor:
        pooled = torch.cat([_POOLINGS[mode][1](states.float()) for mode in self.modes], 1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalises else pooled


def _read_modules(path: str) -> list[tuple[str, str]]:
    """The kind and the folder of each."""
    modules = read_any_json(path)
    try:
        return [(each["type"].rpartition(".")[2], str(each["path"])) for each in modules]
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a list of modules, each with a type and a path") from None


def _read_modes(path: str) -> list[str]:
    config = read_json(path)
    flagged = [name for name, (flag, _) in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged
    modes = list(map(str, modes)) if isinstance(modes, list) else [str(modes)]
    if not modes or not set(modes) <= _POOLINGS.keys():
        raise ValueError(f"{path}: the pooling is {modes}, and not among {', '.join(_POOLINGS)}")
    return modes


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    if not (path := checkpoint.find(_MODULES)):
        return Pooling()
    modules = _read_modules(path)
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(
            f"{path}: only a Transformer, a Pooling and a Normalize can be exported, not "
            f"{', '.join(kinds)}; tensorweld.compile takes any"
        )
    modes = _read_modes(checkpoint.require(str(PurePosixPath(modules[1][1], "config.json"))))
    settings = read_json(found) if (found := checkpoint.find(_SETTINGS)) else {}
    if settings.get("do_lower_case"):
        raise ValueError(f"{found}: do_lower_case is for the tokenizer's own normaliser to do")
    length = settings.get("max_seq_length")
    if length is not None and (type(length) is not int or length < 1):
        raise ValueError(f"{found}: max_seq_length is {length!r}, and not a count of tokens")
    return Pooling(modes, len(kinds) == 3, length, is_stated=True)


class _Pooled(TracedEncoder):
    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__(model, _FORM)
        self._pooling = pooling

    def compute(self, model: Any, inputs: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Any]]:
        states = super().compute(model, inputs)[0]["last_hidden_state"]
        return {Embedding.output: self._pooling(states)}, []


class Embedding(Exported):
    output = "embeddings"

    def __init__(self, model: Any, pooling: Pooling, *, with_sources: bool = True) -> None:
        self._pooling = pooling
        super().__init__(model, with_sources)

    def _trace(self, model: Any, with_sources: bool) -> tuple[Trace, list[str]]:
        return _Pooled(model, self._pooling).trace(_FORM.first_sizes, with_sources), ["input_ids"]

    def first_inputs(self, ids: Tensor) -> list[Tensor]:
        return [ids]
