"""Holds random programs against eager PyTorch, and shrinks any that fails.

    python tests/python/differential.py FIRST_SEED COUNT [--route dynamo]

A tolerance on a whole program would have to allow for whatever amplifies a last bit, and so would
hide faults. Instead, a program is first compiled unfused, with every step's result as an output.
Eager PyTorch then follows it step by step: each result is compared, and replaced by ours. Last, the
program is compiled as it is, and must give the very bits that this replay ended with.
"""

import argparse
import contextlib
import functools
import gc
import operator
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field

import tensorweld
import torch
from random_graphs import SCOPE, Kind, Program, Step, compiled, random_program, without_dead_steps
from tensorweld._fx.for_running import Known
from tensorweld._report import recording
from tensorweld._runtime.engine import Engine
from tensorweld._runtime.graph import CompiledGraph
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

# To the runtime: straight; with its writes in place through a PassManager first; or through
# torch.compile with symbolic sizes, which takes seconds for each program.
ROUTES = ("direct", "rewritten", "dynamo")
MODERATE = 100


class Mismatch(AssertionError):
    pass


class Recorder(TorchDispatchMode):
    """Makes the FX graph of a call, many times faster than make_fx."""

    def __init__(self, inputs):
        super().__init__()
        self.graph, self.nodes, self.alive = Graph(), {}, []
        for index, value in enumerate(inputs):
            self.note(self.graph.placeholder(f"input{index}"), value)

    def note(self, node, value):
        node.meta["val"] = value
        self.alive.append(value)  # so that its id is not used again
        self.nodes[id(value)] = node

    def to_nodes(self, arguments):
        return map_aggregate(arguments, lambda a: self.nodes[id(a)] if torch.is_tensor(a) else a)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        recorded, (name, overload) = function, function.__name__.split(".")
        if name.endswith("_") and name != "copy_":  # some operators do so to their own temporaries
            recorded = getattr(getattr(torch.ops.aten, name[:-1]), overload)
            self.nodes[id(args[0])].meta["val"] = args[0].detach()
        result = function(*args, **kwargs or {})
        node = self.graph.call_function(recorded, *self.to_nodes((args, kwargs or {})))
        self.note(node, result)
        for index, item in enumerate(result if isinstance(result, tuple | list) else []):
            self.note(self.graph.call_function(operator.getitem, (node, index)), item)
        return result


def make_inputs(program):
    return [eval(compiled(step.source), SCOPE) for step in program.steps if step.is_input]


def is_watched(step):
    return not step.is_input and step.kind is not Kind.VIEW


def as_function(program, watching=False):
    """It returns the outputs, or if `watching`, a copy of each result as it was made."""
    lines = [f"def program({', '.join(step.name for step in program.steps if step.is_input)}):"]
    for step in program.steps:
        if not step.is_input:
            lines.append(f"{step.name} = {step.source}")
        if watching and is_watched(step):
            lines.append(f"{step.name}_then = {step.name}.clone()")
    copies = [f"{step.name}_then" for step in program.steps if is_watched(step)]
    lines.append(f"return [{', '.join(copies if watching else program.outputs)}]")
    exec("\n    ".join(lines), scope := dict(SCOPE))
    return scope["program"]


def record(function, inputs):
    with Recorder(inputs) as recorder:
        results = torch.func.functionalize(function)(*inputs)
    recorder.graph.output(recorder.to_nodes(results))
    recorder.graph.eliminate_dead_code()
    module = torch.nn.Module()  # a GraphModule would spend its time writing code
    module.graph = recorder.graph
    return module


@functools.cache
def engine(fuse):
    return Engine({"fuse": fuse, "threads": 2 if fuse else 1})


@functools.cache
def manager():
    return tensorweld.PassManager()


def run_compiled(program, route, watching):
    """The function's results, and then the inputs as it left them."""
    function, inputs = as_function(program, watching), make_inputs(program)
    if route == "dynamo":
        torch.compiler.reset()
        settings = dict(backend="tensorweld", options={"fuse": not watching}, dynamic=True)
        return [*torch.compile(function, **settings)(*inputs), *inputs]
    if route == "rewritten" and not watching:
        function = make_fx(function, tracing_mode="fake")(*inputs)
        manager()(function)
    module = record(function, make_inputs(program))
    steps = [step for step in program.steps if step.is_input]
    pairs = zip(module.graph.find_nodes(op="placeholder"), steps, strict=True)
    weights = {node: step.name for node, step in pairs if step.kind is Kind.WEIGHT}
    return [*CompiledGraph(module, Known(weights), engine(not watching))(inputs), *inputs]


def largest(values):
    return max((v.double().abs().max().item() for v in values if v.numel()), default=0)


def allowed_error(kind, want, operands):
    if kind not in (Kind.FUNCTION, Kind.SUM, Kind.WIDE) or not want.is_floating_point():
        return 0
    last_bits = max(torch.finfo(want.dtype).eps, 2e-6) * want.double().abs().nan_to_num(0, 0)
    if kind is Kind.FUNCTION:
        return last_bits + 1e-6
    return last_bits + 1e-5 * (1 + largest(operands)) * (1 + largest([want.nan_to_num(0, 0, 0)]))


def compare(what, got, want, kind=Kind.BITS, operands=()):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise Mismatch(f"{what} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
    fine = (got == want) | (got.isnan() & want.isnan())
    if kind in (Kind.BITS, Kind.WRITE):
        fine &= (got.signbit() == want.signbit()) | want.isnan()
    elif not fine.all():
        fine |= (got.double() - want.double()).abs() <= allowed_error(kind, want, operands)
        fine &= want.is_floating_point()
    if not fine.all():
        place = tuple((~fine).nonzero()[0].tolist())
        raise Mismatch(f"{what} has {got[place].item()} at {place}, not {want[place].item()}")


def is_moderate(value):
    return not value.is_floating_point() or bool((value.abs() <= MODERATE).all())


def judge_step(step, got, want, operands):
    if step.kind in (Kind.SUM, Kind.WIDE) and not all(map(is_moderate, operands.values())):
        return
    if step.kind is Kind.WIDE:
        wide = {name: value.float() for name, value in operands.items()}
        exact = eval(compiled(step.source), SCOPE, wide).to(want.dtype)
        with contextlib.suppress(Mismatch):
            return compare(step.name, got, exact, step.kind, operands.values())
    compare(step.name, got, want, step.kind, operands.values())


def replay(program, results):
    """The outputs and the inputs of eager mode, which takes over each of `results` that agrees."""
    values, results = {}, iter(results)
    for step in program.steps:
        operands = {name: values[name] for name in step.operands}
        want = values[step.name] = eval(compiled(step.source), SCOPE, operands)
        if is_watched(step):
            judge_step(step, got := next(results), want, operands)
            is_new = all(want is not operand for operand in operands.values())
            if is_new and step.kind not in (Kind.BITS, Kind.WRITE):
                want.copy_(got)
    names = [*program.outputs, *(step.name for step in program.steps if step.is_input)]
    return [(name, values[name]) for name in names]


def check(program, route="direct"):
    """Returns the report of the program as it is."""
    with torch.no_grad():
        wanted = replay(program, run_compiled(program, route, watching=True))
        with recording() as report:
            results = run_compiled(program, route, watching=False)
    for got, (name, want) in zip(results, wanted, strict=True):
        compare(f"in the end, {name}", got, want)
    return report


# Shrinking


def simpler_programs(program):
    """With an output fewer, without a write, or with an input or an operand in a step's place."""
    steps, outputs, values = program.steps, program.outputs, {}
    for step in steps:
        values[step.name] = eval(compiled(step.source), SCOPE, values)
    for index, step in reversed(list(enumerate(steps))):
        before, after, value = steps[:index], steps[index + 1 :], values[step.name]
        others = tuple(name for name in outputs if name != step.name)
        if step.is_input:
            continue
        if after:
            yield Program((*before, step), (step.name,))
        if others and others != outputs:
            yield Program(steps, others)
        if step.kind is Kind.WRITE and others:
            yield Program(before + after, others)
        fresh = Step(step.name, f"tensor(0, {list(value.shape)}, {value.dtype})", Kind.INPUT)
        yield Program((*before, fresh, *after), outputs)


def is_valid(program):
    """Whether PyTorch runs it, and alike with and without functionalising. That changes strides,
    and so whether a reshape is a view, which a write can show."""
    function, sides = as_function(program), []
    try:
        for side in (function, torch.func.functionalize(function)):
            inputs = make_inputs(program)
            sides.append([*side(*inputs), *inputs])
    except (RuntimeError, IndexError):
        return False
    pairs = zip(*sides, strict=True)
    return all(torch.allclose(a.double(), b.double(), 0.02, 0.02, True) for a, b in pairs)


def failure_of(program, judge):
    try:
        judge(program)
    except Exception as error:
        return error
    return None


def shrink(program, judge):
    """A program that `judge` raises the same type of error for, and none simpler does."""
    error = failure_of(program, judge)
    for simpler in map(without_dead_steps, simpler_programs(program)):
        if is_valid(simpler) and type(failure_of(simpler, judge)) is type(error):
            return shrink(simpler, judge)
    return program, error


@dataclass
class Tally:
    """The counters are of programs. Those that are not valid are in no count."""

    passed: int = 0
    native: int = 0  # of those, with no fallback
    failures: list[str] = field(default_factory=list)
    formed: Counter = field(default_factory=Counter)


def run_seeds(seeds, route="direct"):
    tally = Tally()
    for seed in seeds:
        program = random_program(seed)
        try:
            report = check(program, route)
        except Exception:
            if is_valid(program):
                small, error = shrink(program, functools.partial(check, route=route))
                tally.failures.append(f"seed {seed}: {type(error).__name__}: {error}\n{small}\n")
            continue
        tally.passed += 1
        tally.native += not report.fallbacks
        tally.formed.update(set(report.formed))
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first", type=int, metavar="FIRST_SEED")
    parser.add_argument("count", type=int, metavar="COUNT")
    parser.add_argument("--route", choices=ROUTES, default=ROUTES[0])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # PyTorch's, about what is drawn
    gc.freeze()
    seeds = range(arguments.first, arguments.first + arguments.count)
    tally = run_seeds(seeds, arguments.route)
    print(*tally.failures, f"programs that formed each operator: {dict(tally.formed)}", sep="\n")
    print(f"{tally.passed} passed, {tally.native} with no fallback; {len(tally.failures)} failed")
    return 1 if tally.failures else 0


if __name__ == "__main__":
    sys.exit(main())
