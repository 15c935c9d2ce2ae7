"""Checks how the integrations for vllm-ascend and vLLM are turned on, and what they read.
test_vllm_ascend.py runs it, with the folder of a release that has sequence parallelism."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import ascend_process
import torch
from ascend_model import Layers
from ascend_process import Range, config_for, machine
from tally import calls
from tensorweld.integrations import vllm_ascend
from torch.fx.experimental.proxy_tensor import make_fx

source = Path(sys.argv[1])
ascend_process.load(source, source / "torch_npu")
machine.tp, machine.attention = 2, SimpleNamespace(head_size=64, num_heads=2, num_kv_heads=1)
home = importlib.import_module("vllm_ascend.compilation.graph_fusion_pass_manager")
settings = SimpleNamespace(ascend_compilation_config=SimpleNamespace(enable_npugraph_ex=False))
importlib.import_module("vllm_ascend.ascend_config").get_ascend_config = lambda: settings


def traced():
    with torch.device("meta"):
        model = Layers(1, "static", tp=2, hidden=64, heads=4, kv_heads=2, head=64)
        inputs = torch.empty(8, 64, dtype=torch.bfloat16), torch.empty(8, dtype=torch.long)
    return make_fx(lambda *inputs: model(*inputs) * 1.0 + inputs[0])(*inputs)


def fused(start=1, device="A2", **switches):
    """What the installed manager forms."""
    machine.tokens, module = Range(start, 8192), traced()
    ascend_process.choose_device(device)
    before, manager = calls(module.graph), home.GraphFusionPassManager()
    manager.configure(config_for(**switches))
    seen = []
    manager.add(seen.append)
    assert manager(module) is module and seen == [module]
    return {name.partition(".")[2] for name in calls(module.graph) - before if "aten" not in name}


vllm_ascend.plugin()
assert home.GraphFusionPassManager is not vllm_ascend.GraphFusionPassManager
os.environ["TENSORWELD_VLLM_ASCEND"] = "1"
vllm_ascend.plugin()

QUANT, QKV, MULS = USUAL = "npu_add_rms_norm_quant", "qkv_rmsnorm_rope", "muls_add"
assert fused() == fused(512) == {*USUAL}
assert fused(fuse_norm_quant=False) == {QKV, MULS}
assert fused(fuse_qknorm_rope=False, fuse_muls_add=False) == {QUANT}
assert fused(device="A5") == {QUANT, f"{QKV}_simt", MULS} and fused(device="_310P") == {QKV}
assert fused(513) == fused(1000) == {*USUAL, "matmul_allreduce_add_rmsnorm"}
assert fused(513, fuse_allreduce_rms=False) == {*USUAL}
assert "reduce_scatter" in fused(1000, enable_sp=True) - fused(999, enable_sp=True)
machine.is_moe = True
assert "reduce_scatter" in fused(enable_sp=True)
vllm_ascend.install(disable="muls_add")
assert fused() == {QUANT, QKV}

settings.ascend_compilation_config.enable_npugraph_ex = True
fused()
assert sys.modules["vllm_ascend.compilation.passes.base_pattern"]._registered_patterns

custom = importlib.import_module("tensorweld.integrations.vllm").FusionPass
one, module = custom(dialect="vllm_ascend"), traced()
ids = {one.uuid(), custom(dialect="vllm_ascend").uuid(), custom().uuid()}
machine.tokens = Range(513, 600)
ids.add(one.uuid())
one.manager.add_rules("rule twice { a = neg(x)  b = neg(a) } => { b = x }")
assert len(ids | {one.uuid()}) == 4
one(module.graph)
assert one.manager.report.formed["matmul_all_reduce_add_rms_norm"] == 1
