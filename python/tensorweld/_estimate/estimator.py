"""`tensorweld.estimate`, and the objects that it is made of."""

import itertools
import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._files.hub import HUB_KEYWORDS, Checkpoint
from .._options import is_list, is_model, option_pairs
from .._report import Report, parse_report
from .deployment import Serving
from .graph_cache import graph_of_config, graph_of_model
from .stored_scheme import NEAREST_COMPILED, scheme_of_checkpoint, stored_scheme

# In the order in which a sweep nests them, so that neighbouring cases share a rewrite.
_AXES = ("quantize", "tp", "device", "batch", "tokens", "context")
_SETTINGS = ("host_ms", "ranks_per_host", "sizes")


@dataclass(frozen=True)
class OperatorEstimate:
    operator: str
    count: int
    ms: float
    ops: float
    bytes: float
    bound: str


@dataclass
class Estimate:
    """One case, with the keys of `tensorweld estimate --json`. Printing it gives the tables."""

    device: str
    tp: int
    quantize: str
    batch: int
    tokens: int
    context: int
    step_ms: float
    device_ms: float
    host_ms: float
    tokens_per_s: float
    tokens_per_s_per_device: float
    bound: str
    lacking: str
    weight_bytes: int
    cache_bytes: int
    activation_bytes: int
    memory_bytes: int
    capacity_bytes: int
    fits: bool
    excess_bytes: int
    least_tp: int | None
    thresholds: dict[str, int | None]
    operators: list[OperatorEstimate] = field(repr=False)
    _text: str = field(repr=False, compare=False)
    _ask: Callable[[Callable[..., str]], str] = field(repr=False, compare=False)
    fusions: dict[str, float] = field(default_factory=dict)
    unfused_ms: float | None = None

    def report(self) -> Report:
        """What fused, and what nearly did."""
        return parse_report(self._ask(_native.estimate_report))

    def trace(self) -> str:
        """The step's timeline as the JSON of a Chrome trace, which Perfetto opens."""
        return self._ask(_native.estimate_trace)

    def __str__(self) -> str:
        return self._text.rstrip()


def _file_of(graph: Any, dtype: str, hub: Mapping[str, Any]) -> AbstractContextManager[Any]:
    name = os.fspath(graph) if isinstance(graph, str | os.PathLike) else None
    if name is not None and is_model(name):
        return graph_of_model(Checkpoint(name, **hub), dtype)
    if hub:
        raise _native.OptionError(f"{min(hub)} is for a model's name or folder")
    if name is None:
        return graph_of_config(getattr(graph, "config", graph).to_json_string(), dtype)
    if dtype != "auto":
        raise _native.OptionError("dtype is for a model: a graph's file keeps its own")
    os.stat(name)  # for the usual FileNotFoundError
    return nullcontext(name)


def _scheme_of(graph: Any, hub: Mapping[str, Any]) -> str | None:
    """That of a model's own config."""
    if not isinstance(graph, str | os.PathLike):
        return stored_scheme(json.loads(getattr(graph, "config", graph).to_json_string()))
    name = os.fspath(graph)
    return scheme_of_checkpoint(Checkpoint(name, **hub)) if is_model(name) else None


def _count(name: str, value: int | None) -> int:
    """To C, 0 is the default."""
    if value is not None and value < 1:
        raise _native.OptionError(f"{name} must be 1 or more, not {value}")
    return value or 0


class Estimator:
    """A graph, loaded once for any number of cases. It is a .pt2 file, a file of IR text, or a
    model: a hub name, a folder with a config.json, or a Transformers model or config. A name
    takes the hub's keywords, as in `from_pretrained`."""

    def __init__(self, graph: Any, *, dtype: str = "auto", **options: Any) -> None:
        hub = {key: options.pop(key) for key in HUB_KEYWORDS if key in options}
        self._stored = None if options.get("quantize") else _scheme_of(graph, hub)
        if self._stored:
            options["quantize"] = NEAREST_COMPILED.get(self._stored, self._stored)
        pairs = option_pairs(options)
        _native.create_engine(pairs)  # a mistake in these should not wait for a trace
        with _file_of(graph, str(dtype).removeprefix("torch."), hub) as path:
            self._handle = _native.create_estimator(os.fsencode(path), pairs)
        self._lock = threading.Lock()

    def _asker(
        self, device: str | os.PathLike[str], tp: int | None = None, quantize: str | None = None,
        batch: int | None = None, tokens: int | None = None, context: int = 0, host_ms: float = 0.0,
        ranks_per_host: int | None = None, sizes: Mapping[str, int] | None = None,
        fusions: bool = False,
    ) -> Callable[[Callable[..., Any]], Any]:  # fmt: skip
        """What it returns puts the case to a function of the C library."""
        counts = dict(tp=tp, ranks_per_host=ranks_per_host, batch=batch, tokens=tokens)
        case = (
            _native.load_device(os.fsencode(device)),
            quantize,
            *itertools.starmap(_count, counts.items()),
            context,
            host_ms,
            tuple((sizes or {}).items()),
            fusions,
        )

        def ask(question: Callable[..., Any]) -> Any:
            with self._lock:
                return question(self._handle, case)

        return ask

    def estimate(
        self,
        device: str | os.PathLike[str] = "host",
        *,
        tp: int | None = None,
        quantize: str | None = None,
        batch: int | None = None,
        tokens: int | None = None,
        context: int = 0,
        host_ms: float = 0.0,
        ranks_per_host: int | None = None,
        sizes: Mapping[str, int] | None = None,
        fusions: bool = True,
    ) -> Estimate:
        """`tokens` are the new ones of each sequence, and `context` those already cached. With
        `fusions`, the step is also estimated without each fusion."""
        ask = self._asker(
            device, tp, quantize, batch, tokens, context, host_ms, ranks_per_host, sizes, fusions
        )
        line, text = ask(_native.estimate_step).split("\n", 1)
        fields = json.loads(line)
        fields["operators"] = [OperatorEstimate(**row) for row in fields["operators"]]
        return Estimate(**fields, _text=text, _ask=ask)

    def serve(
        self,
        device: str | os.PathLike[str] = "host",
        engine: str | os.PathLike[str] | None = None,
        *,
        prompt_tokens: int = 0,
        output_tokens: int = 0,
        concurrency: int = 0,
        rate: float = 0.0,
        quantize: str | None = None,
        kv_cache: str | None = None,
        tp: int = 0,
        dp: int = 0,
        ep: int = 0,
        pp: int = 0,
        prefill_tp: int = 0,
        draft_tokens: int = 0,
        acceptance: float = 0.0,
        batch: int = 0,
        tokens: int = 0,
        context: int = 0,
    ) -> Serving:
        """A deployment under a load of requests or, with `tokens`, in one step. The arguments are
        the command's flags, and 0 leaves one out."""
        loaded = _native.load_device(os.fsencode(device))
        named = () if engine is None else (os.fsencode(engine),)
        where = loaded, _native.load_serving_engine(loaded, *named)
        split = (
            quantize or self._stored,
            kv_cache,
            tp,
            dp,
            ep,
            pp,
            prefill_tp,
            draft_tokens,
            acceptance,
        )
        load = (prompt_tokens, output_tokens, concurrency, rate, batch, tokens, context)
        with self._lock:
            line, text = _native.serve(self._handle, *where, split, load).split("\n", 1)
        return Serving(**json.loads(line), _text=text)

    def sweep(self, device: Any = "host", **case: Any) -> list[Estimate]:
        """As `estimate`, for each combination of the lists among `device`, `tp`, `quantize`,
        `batch`, `tokens` and `context`. Those that fit come first, from the most tokens a second
        for each device down."""
        case = {"device": device, "fusions": False} | case
        lists = {axis: list(case[axis]) for axis in _AXES if is_list(case.get(axis))}
        cases = (dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values()))
        estimates = [self.estimate(**case | chosen) for chosen in cases]
        return sorted(estimates, key=lambda e: (not e.fits, -e.tokens_per_s_per_device, e.tp))


def estimate(graph: Any, device: Any = "host", **arguments: Any) -> Any:
    """An `Estimate`, or with any list, a sweep's. The arguments are those of `Estimator.estimate`,
    and the compiler's options."""
    case = {key: arguments.pop(key) for key in (*_AXES, *_SETTINGS, "fusions") if key in arguments}
    case["device"] = device
    lists = {axis: list(case[axis]) for axis in _AXES if is_list(case.get(axis))}
    for name in lists.get("device", [device]):
        _native.load_device(os.fsencode(name))  # nor should an unknown device wait for a trace
    if "quantize" in lists:
        lists["quantize"] = [name or "none" for name in lists["quantize"]]
    named = lists.get("quantize", [case.get("quantize")])
    schemes = [name for name in named if name not in (None, "none")]
    estimator = Estimator(graph, **arguments, quantize=schemes[:1])  # its settings need one
    return estimator.sweep(**case | lists) if lists else estimator.estimate(**case)
