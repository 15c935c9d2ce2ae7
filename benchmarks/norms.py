"""Each fused norm beside Inductor, ONNX Runtime and a copy of as many bytes. Prints a table.

Ours is timed by `tensorweld bench`, with all that a call from C costs. The others are called from
Python, so the time of the same call on a tiny row is taken off theirs.
"""

import argparse
import ctypes
import functools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime
import torch
import torch._inductor
from exported import command, file_for
from timing import figure, median_ratio, processor
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

WIDTH, HEAD, TINY_WIDTH, EPS = 4096, 128, 16, 1e-6
TOKENS = (1, 64, 2048)
PEER_TARGET, COPY_TARGET = 1.5, 0.85

Call = Callable[[], object]


def rms_norm(x: Tensor, w: Tensor) -> tuple[Tensor]:
    wide = x.float()
    return (w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype),)


def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return *rms_norm(total, w), total


def add_layer_norm(x: Tensor, residual: Tensor, w: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return torch.nn.functional.layer_norm(total, w.shape, w, bias, EPS), total


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Inductor gets the plain arithmetic, which it can fuse."""
    if torch.compiler.is_exporting():
        return tuple(torch.ops.tensorweld.dynamic_quantize_symmetric(x, [-1]))
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale


def rms_norm_quant(x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    return _quantise(*rms_norm(x, w))


def add_rms_norm_quant(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    normed, total = add_rms_norm(x, residual, w)
    return *_quantise(normed), total


def qkv_norm_rope(qkv: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    quarter = qkv.shape[1] // 4
    parts = qkv.split([2 * quarter, quarter, quarter], -1)
    q, k, v = (each.unflatten(1, (-1, cos.shape[1])) for each in parts)
    return rotate(*rms_norm(q, weights[0])), rotate(*rms_norm(k, weights[1])), v.contiguous()


@dataclass
class Operator:
    """`operands` has x for a row of each token, w for a vector, and c and h for those of a head."""

    name: str
    function: Callable[..., tuple[Tensor, ...]]
    operands: str
    onnx_name: str | None = None  # ONNX Runtime has these for f32, and none for bf16

    def inputs(self, dtype: torch.dtype, tokens: int, width: int) -> list[Tensor]:
        head = min(HEAD, width // 4)
        shapes = {"x": (tokens, width), "w": (width,), "c": (tokens, head), "h": (head,)}
        return [torch.randn(shapes[kind], dtype=dtype) for kind in self.operands]


OPERATORS = [
    Operator("rms_norm", rms_norm, "xw", "SimplifiedLayerNormalization"),
    Operator("add_rms_norm2", add_rms_norm, "xxw", "SkipSimplifiedLayerNormalization"),
    Operator("add_layer_norm2", add_layer_norm, "xxww", "SkipLayerNormalization"),
    Operator("rms_norm_dynamic_quant_symmetric", rms_norm_quant, "xw"),
    Operator("add_rms_norm_dynamic_quant2_symmetric", add_rms_norm_quant, "xxw"),
    Operator("qkv_rmsnorm_rope", qkv_norm_rope, "xcchh"),
]


def inductor(operator: Operator, inputs: list[Tensor]) -> Call:
    compiled = torch._inductor.compile(make_fx(operator.function)(*inputs), list(inputs))
    return functools.partial(compiled, *inputs)


def onnx_runtime(operator: Operator, inputs: list[Tensor]) -> Call:
    assert operator.onnx_name
    adds, make = operator.onnx_name.startswith("Skip"), onnx.helper
    given = {f"in{index}": each for index, each in enumerate(inputs)}
    made = {name: torch.empty_like(inputs[0]) for name in ["out", "sum"][: 1 + adds]}
    results, domain = (["out", "", "", "sum"], "com.microsoft") if adds else (["out"], "")
    node = make.make_node(operator.onnx_name, list(given), results, domain=domain, epsilon=EPS)
    edges = [
        [make.make_tensor_value_info(n, onnx.TensorProto.FLOAT, t.shape) for n, t in each.items()]
        for each in (given, made)
    ]
    opsets = [make.make_opsetid("", 17), make.make_opsetid("com.microsoft", 1)]
    graph = make.make_graph([node], "norm", edges[0], edges[1])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = make.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    binding = session.io_binding()
    for tensors, bind in ((given, binding.bind_input), (made, binding.bind_output)):
        for name, tensor in tensors.items():
            bind(name, "cpu", 0, onnx.TensorProto.FLOAT, tuple(tensor.shape), tensor.data_ptr())
    return lambda: (session.run_with_iobinding(binding), given, made)  # which must stay alive


def copy(operator: Operator, inputs: list[Tensor]) -> Call:
    moved = sum(each.nbytes for each in [*inputs, *operator.function(*inputs)])
    source = torch.rand(moved // 8)
    return functools.partial(torch.empty_like(source).copy_, source)


def microseconds(calls: Sequence[Call], runs: int) -> float:
    """The first call's median time, less the second's."""
    time.sleep(0.1)  # for the threads of the engine before to stop spinning
    medians = []
    for call in calls:
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return max(1e6 * (medians[0] - medians[1]), 1e-3)


def ours(operator: Operator, inputs: list[Tensor], runs: int) -> Callable[[], float]:
    class Module(torch.nn.Module):
        def forward(self, *operands: Tensor) -> tuple[Tensor, ...]:
            return operator.function(*operands)

    path = file_for("norm.pt2")
    torch.export.save(torch.export.export(Module(), tuple(inputs)), path)

    def measure() -> float:
        flags = ["--runs", runs, "--threads", torch.get_num_threads()]
        report = json.loads(command("bench", path, "--json", *flags))
        if operator.name not in report["formed"]:
            raise RuntimeError(f"{operator.name} did not form: {report['formed']}")
        return 1e3 * float(report["runs"][0]["fused_ms"])

    return measure


def compare(operator: Operator, dtype: torch.dtype, rounds: int) -> list[str]:
    engines = [copy, inductor, *[onnx_runtime] * (dtype == torch.float32)]
    empty_calls = [engine(operator, operator.inputs(dtype, 1, TINY_WIDTH)) for engine in engines]
    cells = []
    for tokens in TOKENS:
        inputs, runs = operator.inputs(dtype, tokens, WIDTH), max(3000 // tokens, 9)
        measures: list[Any] = [ours(operator, inputs, runs)]
        for engine, empty in zip(engines, empty_calls, strict=True):
            measures.append(
                functools.partial(microseconds, [engine(operator, inputs), empty], runs)
            )
        turns = [[measure() for measure in measures] for _ in range(rounds)]
        own, copies, *peers = map(list, zip(*turns, strict=True))
        lead = median_ratio(min(peers, key=statistics.median), own)
        share = median_ratio(copies, own)
        cell = f"{figure(statistics.median(own))} µs, {lead:.2f}, {share:.0%}"
        cells.append(cell if lead >= PEER_TARGET or share >= COPY_TARGET else f"**{cell}**")
    return cells


def keep_freed_memory() -> None:
    """Or glibc would map Inductor's large results afresh at every call."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=[each.name for each in OPERATORS])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    print(f"{processor()}; our time, our lead over the better peer, our share of a copy's speed\n")
    print(f"| Operator | Dtype | {' | '.join(map(str, TOKENS))} |\n|---|---|--:|--:|--:|")
    for operator in OPERATORS:
        dtypes = {"bf16": torch.bfloat16} | ({"f32": torch.float32} if operator.onnx_name else {})
        for name, dtype in dtypes.items():
            if operator.name in (arguments.only or [operator.name]):
                cells = compare(operator, dtype, arguments.rounds)
                print(f"| `{operator.name}` | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
