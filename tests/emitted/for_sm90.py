"""Compiles the kernel of each case for an H100, which needs no GPU. Run by test_kernels.py."""

import re
import sys

import torch
import triton
from cases import cases, results_of
from tensorweld._fx.operators import OPERATORS
from tensorweld._ops import triton as ours
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

compiled = []


def compile_only(kernel, *arguments, grid, warmup, num_warps, enable_fp_fusion, **constants):
    """It specialises as a launch does: on 1, and on multiples of 16."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
    signature, fixed, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = given[parameter.name]
        if parameter.is_constexpr or (type(value) is int and value == 1):
            signature[parameter.name], fixed[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value) or (type(value) is int and value % 16 == 0):
            aligned[(index,)] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, fixed, aligned)
    options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
    compiled.append(triton.compile(source, GPUTarget("cuda", 90, 32), options))


JITFunction.run = compile_only
part, parts = map(int, sys.argv[1:])
for name, args, kwargs in cases(torch.bfloat16, width=4096)[part::parts]:
    ours.run_in_triton(OPERATORS[name], OPERATORS[name].bind(args, kwargs), results_of(name))
    made = compiled.pop()
    assert made.asm["cubin"], name
    if name in ("add_rms_norm2", "muls_add"):
        assert not re.search(r"\bfma\.", made.asm["ptx"]), f"{name} has lost a rounding"
        assert re.search(r"ld\.global\S*\.v4\.b32", made.asm["ptx"]), f"{name} reads narrowly"
