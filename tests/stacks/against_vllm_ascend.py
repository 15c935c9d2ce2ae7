"""Our manager beside vllm-ascend's, each through its real `fusion_pass_compile`."""

import copy
import functools
import gc
import importlib
import itertools
import operator
import statistics
import sys
import time
from types import SimpleNamespace
from unittest import mock

import ascend_process
import recording
import torch
from ascend_model import Layers
from ascend_process import Range, config_for, machine
from tally import calls, heading, row, show
from tensorweld.integrations import vllm_ascend as ours
from torch._inductor import pattern_matcher

# These only adapt the operands of a fusion, and we need fewer of them.
_HELPERS = ("aten.", "prims.", "vllm.maybe_chunk_residual")
_BY_THRESHOLD = ("_C_ascend.matmul_allreduce_add_rmsnorm", "vllm.reduce_scatter")


def _module(name):
    return importlib.import_module(f"vllm_ascend.compilation.{name}")


def _has_pass(name):
    return f"vllm_ascend.compilation.passes.{name}" in sys.modules


def _configured(kind, config):
    """It registers each pattern once in a process, for the first manager that asks."""
    vars(_module("passes.base_pattern"))["_registered_patterns"].clear()
    manager = kind()
    manager.configure(config)
    return manager


def _theirs(config):
    return _configured(_module("graph_fusion_pass_manager").GraphFusionPassManager, config)


def _ours(config):
    return _configured(ours.GraphFusionPassManager, config)


def _compile(function, inputs, manager):
    """The calls before and after the manager. The rewritten graph is then run, on meta tensors."""
    counts = []

    def watch(module):
        counts.append(calls(module.graph))
        module = manager(module)
        counts.append(calls(module.graph))
        return module

    def backend(module, examples):
        compile_ = _module("compiler_interface").fusion_pass_compile
        return compile_(module, examples, {"graph_fusion_manager": watch}, machine.tokens)[0]

    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return counts


def _change(before, after):
    made, gone = (
        {k: n for k, n in each.items() if not k.startswith(_HELPERS[:2])}
        for each in (after - before, before - after)
    )
    return f"removes {show(gone)}" if gone and not made else show(made)


def _compare(label, function, inputs, managers, must_fire=False):
    (before, theirs), (_, own) = (_compile(function, inputs, each) for each in managers)
    fused, formed = (
        {name: n for name, n in (after - before).items() if not name.startswith(_HELPERS)}
        for after in (theirs, own)
    )
    holds = all(formed.get(name, 0) >= count for name, count in fused.items())
    holds &= all(
        own[name] == 0 for name in before if not theirs[name] and not name.startswith(_HELPERS)
    )
    holds &= all((name in fused) == (name in formed) for name in _BY_THRESHOLD)
    holds &= before not in (theirs, own) or not must_fire
    row(*label, _change(before, theirs), _change(before, own), "yes" if holds else "NO")
    return holds


def _set_machine(device, tp, start, own_kernels=True):
    ascend_process.choose_device(device)
    machine.own_kernels = own_kernels
    machine.tp, machine.tokens = tp, Range(start, 8192)
    machine.attention = SimpleNamespace(head_size=128, num_heads=64 // tp, num_kv_heads=8 // tp)


def _their_patterns(config):
    """Their manager, and one function with its example inputs for each of its pattern classes."""
    patterns, register = {}, pattern_matcher.register_replacement

    def note(pattern, replacement, inputs, *rest, scalar_workaround=None):
        example = pattern, inputs
        if scalar_workaround:  # its own sizes do not fit two ranks, which 7 tokens padded to 8 do
            rows = [inputs[0][:4], *(each[:7] if each.dim() > 1 else each for each in inputs[1:])]
            example = functools.partial(pattern, num_tokens=7), [each.clone() for each in rows]
        patterns.setdefault(pattern.__qualname__.partition(".")[0], example)
        return register(pattern, replacement, inputs, *rest, scalar_workaround=scalar_workaround)

    with mock.patch.object(pattern_matcher, "register_replacement", note):
        return _theirs(config), patterns


def _thresholds():
    """The switches that bring each threshold into play, and the token count that it starts at."""
    if _has_pass("allreduce_rmsnorm_fusion_pass"):
        yield {}, 513
    if _has_pass("sequence_parallelism"):
        yield dict(enable_sp=True, fuse_allreduce_rms=False), 1000


def compare_patterns():
    """Each pattern class on its own pattern, at TP 1 and 2, and on both sides of its threshold."""
    heading("Pattern class", "Device", "TP", "From tokens", "Theirs", "Ours", "Holds")
    holds, seen = [], set()
    settings = [("A5", 1, {}, 1), ("A2", 2, {}, 1)]
    settings += [("A5", 2, switches, start) for switches, start in _thresholds()]
    for device, tp, switches, start in settings:
        _set_machine(device, tp, start)
        config = config_for(**switches)
        theirs, patterns = _their_patterns(config)
        managers = theirs, _ours(config)
        for name, (pattern, inputs) in patterns.items():
            is_collective = "AllReduce" in name or "gather" in name.lower()
            if (name in seen or not is_collective) if start > 1 else is_collective:
                continue
            seen.add(name)
            for tokens in {max(start - 1, 1), start}:
                machine.tokens = Range(tokens, 8192)
                label = name, device, tp, tokens
                call = functools.partial(lambda *args, f: f(*args), f=pattern)
                holds.append(_compare(label, call, inputs, managers, must_fire=tokens == start))
    print(f"\n{len(seen)} pattern classes")
    return all(holds)


def _model(layers, tp, **settings):
    with torch.device("meta"):
        inputs = torch.empty(1024, 5120, dtype=torch.bfloat16), torch.empty(1024, dtype=torch.long)
        model = Layers(layers, tp=tp, **settings)
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 0)
    return model, inputs


_MODELS = {
    "bf16": {},
    "static W8A8": dict(quantiser="static"),
    "dynamic W8A8": dict(quantiser="dynamic", own_kernels=False),
    "dynamic W8A8, norm bias": dict(quantiser="dynamic", bias=True),
    "MXFP8": dict(quantiser="mx", own_kernels=False),
}


def compare_models(layers):
    """A model with a symbolic token count."""
    heading("Model", "TP", "From tokens", "Theirs", "Ours", "Holds")
    cases = [(name, tp, {}, 1) for tp, name in itertools.product((1, 2), _MODELS)]
    cases += [("bf16", 2, s, n) for s, start in _thresholds() for n in (start - 1, start)]
    holds, managers = [], {}
    for name, tp, switches, start in cases:
        _set_machine("A5", tp, start)
        key, config = (tp, *switches), config_for(**switches)
        if key not in managers:
            managers[key] = _theirs(config), _ours(config)
        chunks = "vllm.maybe_chunk_residual" in ascend_process.schemas and not switches
        model, inputs = _model(layers, tp, chunks=chunks, **_MODELS[name])
        label = name + ", sequence parallel" * bool(switches), tp, start
        holds.append(_compare(label, model, inputs, managers[key]))
    return all(holds)


def _time_on(device, layers, runs):
    """The CPU time of `configure` and one call, in turns, each on a copy of the graph."""
    own_kernels = device != "A5"  # vllm-ascend never enables those there
    _set_machine(device, 2, 1, own_kernels)
    config, seconds = config_for(), {_theirs: [], _ours: []}

    def measure(module):
        for _, make in itertools.product(range(runs), seconds):
            graph = copy.deepcopy(module)
            gc.collect()
            start = time.process_time()
            with (
                torch._guards.tracing(None),
                torch._subclasses.fake_tensor.unset_fake_temporarily(),
            ):
                manager = make(config)
            manager(graph)
            seconds[make].append(time.process_time() - start)
        return graph

    model = _model(layers, 2, quantiser="static", own_kernels=own_kernels)
    before, after = _compile(*model, measure)
    theirs, own = map(statistics.median, seconds.values())
    ratio = statistics.median(map(operator.truediv, *seconds.values()))
    row(device, show(after - before), f"{theirs:.2f} s", f"{own:.3f} s", f"{ratio:.1f}")
    return ratio


def compare_time(layers, runs=7):
    heading("Device", "Formed", "Theirs", "Ours", "Ratio")
    return min(_time_on(device, layers, runs) for device in ("A2", "A5")) >= 20


def main(source, arguments):
    ascend_process.load(source, arguments.torch_npu)
    if arguments.record:
        recording.add_schemas(arguments.record, ascend_process.schemas)
        return True
    if arguments.time:
        return compare_time(arguments.layers or 64)
    parts = dict(patterns=compare_patterns, models=lambda: compare_models(arguments.layers or 2))
    verdicts = [compare() for name, compare in parts.items() if arguments.only in name]
    return all(verdicts) if verdicts else sys.exit("--only takes patterns or models")
