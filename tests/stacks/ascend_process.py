"""Importing vllm-ascend's real compilation code where there is neither an NPU nor vLLM.

Its passes, its compiler interface and its operators' registrations are imported from the given
source, and torch-npu's operators get the schemas and shape functions in that package's files. Every
other module of the three projects is a blank that answers to any name.
"""

import ast
import contextlib
import enum
import importlib
import importlib.abc
import importlib.machinery
import logging
import math
import re
import sys
from collections import namedtuple
from types import ModuleType, SimpleNamespace

import torch
from torch._inductor import pattern_matcher

NPU_OPERATORS = [
    "npu_rms_norm",
    "npu_add_rms_norm",
    "npu_add_rms_norm_quant",
    "npu_add_rms_norm_dynamic_quant",
    "npu_dynamic_quant",
    "npu_dynamic_mx_quant",
    "npu_rms_norm_dynamic_mx_quant",
    "npu_add_rms_norm_dynamic_mx_quant",
]
COMMUNICATOR = "hccl:7"

_BLANK = ("vllm", "vllm_ascend", "torch_npu", "npugraph_ex", "torchair")
_KERNELS = "vllm_ascend.ops.triton."
_REGISTRATIONS = (
    "vllm_ascend.ops.register_custom_ops",
    _KERNELS + "linearnorm.split_qkv_rmsnorm_rope",
    _KERNELS + "linearnorm.split_qkv_rmsnorm_rope_simt",
)
_REAL = (
    *_REGISTRATIONS,
    _KERNELS + "muls_add",
    "vllm_ascend.ops.rotary_embedding",
    "vllm_ascend.device.device_op",
)

Range = namedtuple("Range", "start end")
DeviceType = enum.Enum("DeviceType", "A2 A3 _310P A5")

# What the blanks answer from.
machine = SimpleNamespace(
    tp=1, device=DeviceType.A2, tokens=None, is_moe=False, attention=None, own_kernels=True
)
schemas = {}
_libraries = {}


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)


def _anything(name):
    """It can be a base class, a decorator, a type or a function."""
    return _Anything(name, (), {"__init__": lambda *_, **__: None})


class _Blank(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, source):
        self.source = source

    def find_spec(self, name, path, target=None):
        is_real = name in _REAL or name.startswith("vllm_ascend.compilation")
        if is_real or name.partition(".")[0] not in _BLANK:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(self.source.joinpath(*name.split(".")))]
        return spec

    def create_module(self, spec):
        return _Blank(spec.name)

    def exec_module(self, module):
        pass


def _fill(module, **names):
    vars(importlib.import_module(module)).update(names)


# Operators


def _define(space, schema, fake):
    name = schema.partition("(")[0]
    library = _libraries.setdefault(space, torch.library.Library(space, "FRAGMENT"))
    library.define(schema)
    torch.library.register_fake(f"{space}::{name}", fake, lib=library)
    schemas[f"{space}.{name}"] = schema.removeprefix(name)


def _register_custom_op(op_name, op_func, fake_impl, mutates_args=(), **_):
    _define(
        "vllm", op_name + torch.library.infer_schema(op_func, mutates_args=mutates_args), fake_impl
    )


def _define_npu_operators(package):
    listing = (package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text("utf-8")
    module = ast.parse((package / "op_plugin/meta/_meta_registrations.py").read_text("utf-8"))
    scope = dict(torch=torch, math=math, torch_npu=sys.modules["torch_npu"])
    for statement in module.body:
        if isinstance(statement, ast.Assign) and "TORCH_DTYPE" in ast.unparse(statement.targets):
            exec(ast.unparse(statement), scope)
        marks = [ast.unparse(each) for each in getattr(statement, "decorator_list", ())]
        for name in (name for name in NPU_OPERATORS if f"impl(m, '{name}')" in marks):
            statement.decorator_list = []
            exec(ast.unparse(statement), scope)
            _define("npu", re.search(rf"func: ({name}\(.*)", listing)[1], scope[statement.name])


def _define_own_kernels(source):
    """A checkout has their schemas in C++, and a wheel in its compiled module."""
    binding = source / "csrc/torch_binding.cpp"
    if binding.exists():
        text = re.sub(r'"\s*"|\\\n', "", binding.read_text("utf-8"))
    else:
        libraries = source.glob("vllm_ascend/vllm_ascend_C*.so")
        text = "".join(each.read_bytes().decode("latin-1") for each in libraries)
    like = torch.empty_like
    fakes = dict(
        npu_add_rms_norm_bias=lambda x, *_, **__: (like(x), like(x[..., :1]).float(), like(x)),
        matmul_allreduce_add_rmsnorm=lambda x, w, residual, *_: (like(residual), like(residual)),
    )
    for name, fake in fakes.items():
        if found := re.search(rf'\b{name}\(Tensor [^"\0]*', text):
            _define("_C_ascend", " ".join(found[0].split()), fake)


def _define_vllms_operators():
    def rows(x, count):
        return x.new_empty(count, *x.shape[1:])

    blocks = "(Tensor tensor, SymInt dim, SymInt world_size, str group_name) -> Tensor"
    for schema, fake in {
        "all_reduce(Tensor tensor, str group_name) -> Tensor": lambda x, _: torch.empty_like(x),
        f"all_gather{blocks}": lambda x, _, ranks, __: rows(x, x.shape[0] * ranks),
        f"reduce_scatter{blocks}": lambda x, _, ranks, __: rows(x, x.shape[0] // ranks),
        "sequence_parallel_chunk_impl(Tensor x) -> Tensor": lambda x: rows(
            x, (x.shape[0] + machine.tp - 1) // machine.tp
        ),
        "unquantized_gemm(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor": (
            lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], weight.shape[0])
        ),
    }.items():
        _define("vllm", schema, fake)


# vLLM's side


class _Group:
    unique_name, rank_in_group = "tp:0", 0
    world_size = property(lambda _: machine.tp)
    device_group = SimpleNamespace(
        _get_backend=lambda _: SimpleNamespace(get_hccl_comm_name=lambda _: COMMUNICATOR)
    )


class _Pass:
    def __init__(self, config=None):
        pass

    begin = end_and_log = __init__


def _fill_blanks():
    group = _Group()
    ranks = dict(
        get_tp_group=lambda: group,
        get_tensor_model_parallel_world_size=lambda: machine.tp,
        tensor_model_parallel_all_reduce=lambda x: torch.ops.vllm.all_reduce(x, "tp:0"),
    )
    _fill("vllm.distributed", **ranks)
    _fill("vllm.distributed.parallel_state", **ranks, _groups={"tp:0": lambda: group})
    _fill("vllm.logger", logger=logging.getLogger("vllm"))
    _fill("vllm.config", get_layers_from_vllm_config=lambda *_: {"0": machine.attention})
    _fill("vllm.utils.torch_utils", direct_register_custom_op=_register_custom_op)
    for package in ("vllm.compilation", "vllm.compilation.passes"):
        context = dict(get_pass_context=lambda: SimpleNamespace(compile_range=machine.tokens))
        _fill(f"{package}.inductor_pass", **context, InductorPass=_Pass)
        _fill(f"{package}.vllm_inductor_pass", VllmInductorPass=_Pass)
    _fill("torch_npu", npu_quantize=lambda x, *_: torch.empty_like(x, dtype=torch.int8))
    _fill(
        "vllm_ascend.utils",
        COMPILATION_PASS_KEY="graph_fusion_manager",
        AscendDeviceType=DeviceType,
        get_ascend_device_type=lambda: machine.device,
        is_310p=lambda: machine.device is DeviceType._310P,
        enable_custom_op=lambda: machine.own_kernels,
        is_moe_model=lambda _: machine.is_moe,
        get_rope_dim=lambda _: machine.attention.head_size,
    )
    forms = ("add_rms_norm_dynamic_mx_quant", "rms_norm_dynamic_mx_quant")
    _fill(
        "vllm_ascend.device.mxfp_compat",
        **{f"is_{f}_fusion_available": lambda: machine.device is DeviceType.A5 for f in forms},
    )


class _TorchWithoutNpu:
    """What the passes see as `torch`. Their example tensors ask for the device "npu"."""

    npu = SimpleNamespace(current_device=lambda: 0)
    distributed = SimpleNamespace(get_rank=lambda group: 0)

    def __getattr__(self, name):
        own = getattr(torch, name)
        if name == "device":
            return lambda _: own("meta")
        if name in ("randn", "ones", "zeros", "empty"):
            return lambda *args, **kwargs: own(*args, **kwargs | {"device": "meta"})
        return own


def load(source, torch_npu):
    """`source` holds the folder vllm_ascend, and `torch_npu` is that package's folder."""
    importlib.import_module("torch._inductor.compile_fx")
    # Inductor's matcher passes over meta tensors, which stand for the NPU's here.
    pattern_matcher.fallback_node_due_to_unsupported_type = lambda *_, **__: False
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, _Finder(source))
    _fill_blanks()
    _define_npu_operators(torch_npu)
    _define_own_kernels(source)
    _define_vllms_operators()
    triton = {name: _Blank(name) for name in ("triton", "triton.language")}
    sys.modules.update(triton)
    for name in _REGISTRATIONS:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    for name in triton:  # PyTorch must not find it
        del sys.modules[name]
    for path in sorted(source.glob("vllm_ascend/compilation/passes/[a-z]*.py")):
        module = importlib.import_module(f"vllm_ascend.compilation.passes.{path.stem}")
        module.torch = _TorchWithoutNpu()


def choose_device(device):
    machine.device = DeviceType[device]
    operators = sys.modules.get("vllm_ascend.device.device_op")
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm_ascend.compilation") and "DeviceOperator" in vars(module):
            module.DeviceOperator = operators.get_device_adaptor()


def config_for(dtype=torch.bfloat16, scale=2.5, enable_sp=False, **switches):
    """As much of a VllmConfig as the managers read."""
    text = SimpleNamespace(routed_scaling_factor=scale)
    return SimpleNamespace(
        model_config=SimpleNamespace(dtype=dtype, hf_text_config=text),
        additional_config={"ascend_compilation_config": switches},
        compilation_config=SimpleNamespace(
            pass_config=SimpleNamespace(enable_sp=enable_sp, sp_min_token_num=None)
        ),
        device_config=None,
        quant_config=None,
    )
