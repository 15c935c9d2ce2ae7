"""The step of a Transformers decoder: one traced graph for all sizes (see _trace.py), on a cache
that is written in place (see _cache.py)."""

import inspect
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from . import _cache
from ._backend import NEEDS_GRADIENTS
from ._cache_keyword import CACHE_KEYWORDS
from ._engine import Engine
from ._graph import CompiledGraph
from ._trace import (
    FEATURE_MASK,
    FEATURES,
    TRACED_FEATURES,
    TRACED_SIZES,
    StepFacts,
    StepForm,
    Untraceable,
    find_cache_layout,
    named_tensors,
    trace_step,
)
from ._translate import Known

_MOST_TRACES = 8  # of one form, whose model branches on its sizes

_STEP_ARGUMENTS = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache",
    "logits_to_keep", "return_dict", FEATURES, FEATURE_MASK,
}  # fmt: skip


def _is_ours(hook: object) -> bool:
    """Transformers' own hooks do nothing in a plain step, and nor do ours."""
    return getattr(hook, "__module__", "").startswith(("transformers.", "tensorweld."))


def _features(given: dict[str, Any]) -> list[Any]:
    """The mask of the tokens that image features are added to, and then those; or nothing."""
    return [given.get(FEATURE_MASK), *given[FEATURES]] if given.get(FEATURES) is not None else []


def _fit_source(features: list[Any], source: torch.Tensor) -> bool:
    mask, *layers = features
    return (
        source.dim() == 3
        and bool(layers)
        and all(isinstance(each, torch.Tensor) and each.is_cpu for each in features)
        and (mask.dtype, mask.shape) == (torch.bool, source.shape[:2])
        and all(each.shape == (*layers[0].shape[:1], source.shape[2]) for each in layers)
    )


class Decoder:
    """The traces of one model, for as long as its modules stay the same."""

    def __init__(self, model: Any, engine: Engine, with_sources: bool) -> None:
        self._model = model
        self._engine = engine
        self._with_sources = with_sources
        self._lock = threading.Lock()
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self.refresh()

    def refresh(self) -> None:
        modules = list(self._model.modules())
        self._tables = [t for m in modules for t in (m._modules, m._parameters, m._buffers)]
        self._children = [(m._modules, dict(m._modules)) for m in modules if m._modules]
        self._counts = list(map(len, self._tables))
        self._hooks = [t for m in modules[1:] for t in (m._forward_hooks, m._forward_pre_hooks)]
        self._places = named_tensors(self._model)
        self._types = [(t[name].dtype, t[name].shape) for t, name in self._places]
        self._layout: _cache.CacheLayout | None = None
        self._traces: dict[StepForm, list[tuple[StepFacts, CompiledGraph]]] = {}
        self._refused: set[StepForm] = set()

    def _current_tensors(self) -> list[torch.Tensor]:
        """The model's tensors, after starting afresh if it is no longer the one that was traced."""
        tensors = [table.get(name) for table, name in self._places]
        if (
            list(map(len, self._tables)) == self._counts
            and all(table == kept for table, kept in self._children)
            and [t is not None and (t.dtype, t.shape) for t in tensors] == self._types
        ):
            return tensors  # type: ignore[return-value]
        self.refresh()
        return self._current_tensors()

    def _form(self, given: dict[str, Any]) -> StepForm | None:
        """None unless the call is a plain step."""
        asked = [key for key, value in given.items() if value is not None and value is not False]
        sources = [key for key in asked if key in ("input_ids", "inputs_embeds")]
        if len(sources) != 1 or not _STEP_ARGUMENTS.issuperset(asked):
            return None
        source, cache = given[sources[0]], given["cache"]
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        keep = given["logits_to_keep"] if "logits_to_keep" in asked else 0
        tensors = [each for each in (source, mask, positions) if each is not None]
        if not all(isinstance(each, torch.Tensor) and each.is_cpu for each in tensors):
            return None
        if source.dim() != (2 if sources[0] == "input_ids" else 3) or not source.numel():
            return None
        if not (cache is None or _cache.is_adoptable(cache)) or not isinstance(keep, int):
            return None
        batch, tokens = source.shape[:2]
        past = 0 if cache is None else cache.get_seq_length()
        if mask is not None and mask.shape != (batch, past + tokens):
            return None
        if positions is not None and positions.shape[-2:] not in ((batch, tokens), (1, tokens)):
            return None
        features = _features(given)
        if features and not _fit_source(features, source):
            return None
        if (
            positions is not None
            and mask is None
            and cache is None
            and not self._setting(given, "use_cache")
        ):
            return None  # the positions may then mark sequences that are packed into one row
        return StepForm(
            sources[0],
            source.dtype,
            tuple(source.shape[2:]),
            positions is not None,
            last_logits_only=keep == 1,
            position_axes=() if positions is None else tuple(positions.shape[:-2]),
            feature_count=len(features[1:]),
        )

    def _setting(self, given: dict[str, Any], name: str) -> bool:
        chosen = given.get(name)
        return bool(getattr(self._model.config, name, True) if chosen is None else chosen)

    def _graph_for(self, form: StepForm, sizes: Sequence[int]) -> tuple[StepFacts, CompiledGraph]:
        assert self._layout is not None
        traces = self._traces.setdefault(form, [])
        while True:
            for facts, graph in traces:
                if facts.holds_for(sizes):
                    return facts, graph
            if len(traces) == _MOST_TRACES:
                raise Untraceable("it takes other branches at each size")
            traced_sizes = sizes if traces else (*TRACED_SIZES, TRACED_FEATURES)[: len(sizes)]
            trace = trace_step(self._model, form, self._layout, traced_sizes, self._with_sources)
            traces.append(
                (trace.facts, CompiledGraph(trace.module, Known(trace.weights), self._engine))
            )

    def _give_up(self, form: StepForm, error: Exception) -> None:
        self._refused.add(form)
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"tensorweld cannot trace {type(self._model).__name__} as one graph, and falls back "
            f"to torch.compile, which compiles more often: {reason}",
            stacklevel=2,
        )

    def step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The model's output, or None if this call is for `torch.compile`."""
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        caches = [given.pop(name) for name in CACHE_KEYWORDS if given.get(name) is not None]
        given["cache"] = caches[0] if caches else None
        with self._lock:
            tensors = self._current_tensors()
            form = self._form(given)
            hooked = any(self._hooks) and not all(
                _is_ours(h) for t in self._hooks for h in t.values()
            )
            if form is None or form in self._refused or hooked:
                return None
            source = given[form.source]
            if torch.is_grad_enabled() and any(each.requires_grad for each in [source, *tensors]):
                raise RuntimeError(NEEDS_GRADIENTS)
            cache = given["cache"]
            cache = DynamicCache() if cache is None else cache
            past, (batch, tokens) = cache.get_seq_length(), source.shape[:2]
            try:
                self._layout = self._layout or find_cache_layout(self._model, form)
            except Exception as error:
                self._give_up(form, error)
                return None
            layers = _cache.reserve(cache, self._layout, batch, past + tokens)
            capacity = layers[0].buffers[0].shape[2]
            features = _features(given)
            sizes = (batch, tokens, capacity, *(len(each) for each in features[1:2]))
            try:
                facts, graph = self._graph_for(form, sizes)
            except Exception as error:
                self._give_up(form, error)
                return None

        mask = torch.zeros(batch, capacity, dtype=torch.bool, device="cpu")
        seen = given.get("attention_mask")
        mask[:, : past + tokens] = True if seen is None else seen
        inputs = [*tensors, source, mask, torch.tensor(past, device="cpu")]
        if form.positions:
            positions = given["position_ids"].to(torch.int64)
            inputs.append(positions.expand(*form.position_axes, batch, tokens))
        inputs += [*features[:1], *(each.to(form.dtype) for each in features[1:])]
        results = graph([*inputs, *(buffer for layer in layers for buffer in layer.buffers)])
        for layer in layers:
            layer.length = past + tokens
        return self._output(facts, results, given, cache)

    def _output(self, facts: StepFacts, results: Any, given: dict[str, Any], cache: Any) -> Any:
        fields = dict(zip(facts.output_fields, results, strict=True))
        if (given.get("logits_to_keep") or 0) > 1:
            fields["logits"] = fields["logits"][:, -given["logits_to_keep"] :]
        keeps_cache = self._setting(given, "use_cache") or given["cache"] is not None
        output = facts.output_type(
            **fields, **dict.fromkeys(facts.cache_fields * keeps_cache, cache)
        )
        return output if self._setting(given, "return_dict") else output.to_tuple()
