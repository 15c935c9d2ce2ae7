"""The fast path of a Transformers decoder: one traced graph for all sizes (see trace.py), on a
cache that is written in place (see cache.py). It takes only what it knows, and guards the rest."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from .. import _native
from .._report import recording
from .._runtime.engine import Engine, continuing_cache
from .cache import StepCache, step_mask
from .cross import keep_fresh_pairs
from .fast_path import CannotBeTraced, PoolsLongPrompt, has_own_cache_class
from .holder import HeldStates
from .lookahead import stop_looking_ahead
from .model_state import ModelState
from .next_step import NextStep, Steps, is_repeatable
from .step_call import CallReader, StepCall
from .stored_step import StoredGraph
from .studied import Studied
from .traces import FormTraces

# A step's mask is its tokens by the cache's capacity, so a longer prompt is read in chunks.
_CHUNK_TOKENS = 2048
_SAMPLE_TOKENS = 8

# Takes a call, its mask over the capacity, the tokens cached, and the cache's buffers.
Run = Callable[[StepCall, Tensor, int, list[Tensor]], dict[str, Tensor]]


def _pools(traces: FormTraces, call: StepCall) -> bool:
    """Whether an output is of the whole sequence, as a classifier's is."""
    fields = traces.outputs.shapes.keys() - ({"logits"} if call.form.last_logits_only else set())
    return not all(map(traces.is_per_token, fields))


def _is_causal(run: Run, traces: FormTraces, call: StepCall) -> bool:
    """Whether other tokens at the end of a sample change no bit before them."""
    sample, half = call.chunk(0, _SAMPLE_TOKENS), _SAMPLE_TOKENS // 2
    changed = sample.source.clone()
    changed[:, half:] = -changed[:, half:] if changed.dim() == 3 else changed[:, half:] == 0
    capacity = 2 * _SAMPLE_TOKENS
    mask = step_mask(len(changed), capacity, range(_SAMPLE_TOKENS))
    starts = []
    for each in (sample, replace(sample, source=changed)):
        types = traces.layout.buffer_types(len(changed), capacity)
        scratch = [torch.zeros(shape, dtype=dtype, device="cpu") for dtype, shape in types]
        with recording():  # a report is of the prompt itself
            fields = run(each, mask, 0, scratch)
        outputs = [value[:, :half] for name, value in fields.items() if traces.is_per_token(name)]
        cached = scratch[: len(scratch) - len(traces.layout.states)]
        starts.append([*outputs, *(buffer[:, :, :half] for buffer in cached)])
    return all(map(torch.equal, *starts))


def _run_in_chunks(
    run: Run, traces: FormTraces, call: StepCall, mask: Tensor, cache: StepCache | HeldStates
) -> dict[str, Tensor]:
    tokens, buffers = call.source.shape[1], cache.buffers(len(mask))
    is_whole = tokens <= _CHUNK_TOKENS or call.masks or _pools(traces, call)
    if is_whole or not _is_causal(run, traces, call):
        return run(call, mask, cache.past, buffers)
    whole: dict[str, Tensor] = {}
    end = 0
    while end < tokens:
        start, end = end, _native.chunk_end(tokens, end, _CHUNK_TOKENS)
        for name, part in run(call.chunk(start, end), mask, cache.past + start, buffers).items():
            if not traces.is_per_token(name):
                whole[name] = part
                continue
            if name not in whole:
                whole[name] = part.new_empty(len(part), tokens, *part.shape[2:])
            whole[name][:, start:end] = part
    return whole


class Decoder(Studied):
    def __init__(self, model: Any, engine: Engine, with_sources: bool) -> None:
        super().__init__(model, engine, with_sources)
        self._last: object = None
        self._next: NextStep | None = None
        self._reader = CallReader(model)

    def _cache_for(self, call: StepCall, traces: FormTraces) -> tuple[Any, StepCache | HeldStates]:
        """The call's or a new one, and the part of it that the step writes."""
        cache, layout = call.cache, traces.layout
        if layout.holder:
            held = HeldStates(layout.holder, cache, len(call.source))
            return held.cache, held
        if cache is None:
            cache = DynamicCache(config=self._model.config)
            cache = EncoderDecoderCache(cache, DynamicCache()) if call.encoded else cache
        own = cache.self_attention_cache if call.encoded else cache
        written = StepCache(own, layout, None if call.masks else traces.windows)
        if call.masks:
            call.masks.require_keys(written.past, written.held())
        return cache, written

    def _run(
        self,
        state: ModelState,
        traces: FormTraces,
        call: StepCall,
        mask: Tensor,
        past: int,
        buffers: list[Tensor],
    ) -> dict[str, Tensor]:
        if call.form.exact_capacity:
            length = past + call.source.shape[1]
            mask = mask[:, :length].contiguous()
            buffers = traces.layout.cut_to(length, buffers)
        with self._lock:
            graph = traces.graph_for(state, call.sizes(capacity=mask.shape[1]))
        step = call.inputs(mask, past)
        is_short = call.source.shape[1] <= _SAMPLE_TOKENS
        with continuing_cache((past > 0 and is_short) or call.continues_cache()):
            results = graph.run([*state.tensors, *step, *buffers])
        return dict(zip(traces.outputs.shapes, results, strict=True))

    def _step(
        self, state: ModelState, call: StepCall, named: dict[str, Any], thorough: bool
    ) -> Any:
        with self._lock:
            traces = self._traces_for(state, call.form, thorough)
            traces.require_harmless(state, call.others)
        batch, tokens = call.source.shape[:2]
        has_head = self._model.base_model is not self._model
        if tokens > _CHUNK_TOKENS and _pools(traces, call) and has_head:
            raise PoolsLongPrompt("its head pools a long prompt")
        cache, written = self._cache_for(call, traces)
        is_token = call.is_token(written.past if written.layers else None)
        visible = range(written.first_visible, written.past + tokens)
        mask = step_mask(batch, written.reserve(batch, tokens, self._engine), visible, is_token)

        run = functools.partial(self._run, state, traces)
        fields = _run_in_chunks(run, traces, call, mask, written)
        written.advance(tokens)
        if is_repeatable(call, traces, written):
            with self._lock:
                graph = traces.graph_for(state, call.sizes(capacity=mask.shape[1])).run
            if isinstance(graph, StoredGraph):
                self._next = NextStep(named, call, state, traces, call.inputs(mask, 0), graph)
        keep_fresh_pairs(fields, cache)
        if call.logits_to_keep > 1:
            fields["logits"] = fields["logits"][:, -call.logits_to_keep :]
        caches = dict.fromkeys(traces.outputs.cache_fields * call.returns_cache, cache)
        output = traces.outputs.type(**fields, **caches)
        return output if call.returns_dict else output.to_tuple()

    def steps_after(self, named: dict[str, Any]) -> Steps | None:
        """`named` are the arguments of the step that was just made."""
        return self._next.steps_after(named) if self._next else None

    def step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The model's output. Raises LeavesFastPath before it has added a token to the cache."""
        named, following = self._reader.name(args, kwargs), self._next
        if following and self._last == (following.form, self._engine.weights.doubts):
            output = following.take(named)
            if output is not None:
                return output
        self._next = None
        call = self._reader.read(named)
        with self._lock:
            # A decode step that follows another of its form has no time for all the guards.
            step = call.form, self._engine.weights.doubts
            thorough, self._last = step != self._last or not call.continues_cache(), step
            state = self._current_state(thorough)
        inputs = [call.source, *call.features, *call.encoded]
        try:
            with self._attempt(state, call.form, inputs):
                return self._step(state, call, named, thorough)
        except CannotBeTraced:
            if has_own_cache_class(self._model):  # it has no capacity
                raise
        call = replace(call, form=replace(call.form, exact_capacity=True))
        stop_looking_ahead()  # a guess would change the length, and with it a token's bits
        with self._attempt(state, call.form, inputs):
            return self._step(state, call, named, thorough)
