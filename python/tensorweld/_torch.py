"""PyTorch's private interfaces, from version 2.10 on. No other module of the package touches them.

This module is imported along with PyTorch, so what is slow to import is fetched on first use.
"""

import importlib
import logging
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Node
from torch.fx.passes.shape_prop import _extract_tensor_metadata as tensor_metadata
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes

if TYPE_CHECKING:
    from torch._dynamo import OptimizedModule
    from torch._dynamo import config as dynamo_config
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.source import ConstantSource
    from torch._export.verifier import TrainingIRVerifier
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

__all__ = [
    "ConstantSource", "CustomGraphPass", "FakeTensor", "FakeTensorMode",
    "FunctionalTensorMode", "HigherOrderOperator", "OpOverload", "OperatorBase",
    "OptimizedModule", "TorchDispatchMode", "TrainingIRVerifier", "UnsupportedOperatorException",
    "ValueRanges",
    "aot_autograd", "compile_fx", "dispatch_functionalize", "dynamo_config",
    "enable_python_dispatcher", "fast_detach", "int_oo", "pytree", "tensor_metadata",
    "without_modes",
]  # fmt: skip
_SLOW = dict(
    ConstantSource="torch._dynamo.source:ConstantSource",
    CustomGraphPass="torch._inductor.custom_graph_pass:CustomGraphPass",
    OptimizedModule="torch._dynamo:OptimizedModule",
    TrainingIRVerifier="torch._export.verifier:TrainingIRVerifier",
    ValueRanges="torch.utils._sympy.value_ranges:ValueRanges",
    aot_autograd="torch._dynamo.backends.common:aot_autograd",
    compile_fx="torch._inductor.compile_fx:compile_fx",
    dynamo_config="torch._dynamo:config",
    int_oo="torch.utils._sympy.numbers:int_oo",
)


def __getattr__(name: str) -> Any:
    if name not in _SLOW:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _SLOW[name].split(":")
    return getattr(importlib.import_module(module), attribute)


# Operators, nodes and tensors


def schema(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def is_erased(node: Node) -> bool:
    return node._erased


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


# No function of Python's, since each step asks this of each weight.
version_counter: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def owner_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or else itself. No mode sees this question."""
    with torch._C.DisableTorchFunction():
        return tensor if tensor._base is None else tensor._base


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def has_kernel(operator: str, device: torch.device) -> bool:
    """Whether an operator, as in "space::name", has a kernel for just that kind of device."""
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


def has_general_kernel(operator: str) -> bool:
    """Whether it has one for every device."""
    keys = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator, key) for key in keys)


def runs_on_cpu(operator: OpOverload) -> bool:
    """By a kernel for the CPU, or by one for every device."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU")


def qualified_name(operator: Any) -> str:
    """Of an operator, of what `custom_op` returns, or of a string that names one."""
    return str(getattr(operator, "_qualname", operator))


def has_symbolic_layout(tensor: torch.Tensor) -> bool:
    return bool(tensor._has_symbolic_sizes_strides)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The value that the size was traced with. Asking adds no guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


def size_expression(size: torch.SymInt | torch.SymFloat | torch.SymBool, raw: bool = False) -> Any:
    """In SymPy. The raw one is quick to get, but ignores what guards have shown since."""
    return size.node._expr if raw else size.node.expr


def sizes_key(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """Equal only for equal sizes, and quick to make. A symbolic size has no hash."""
    return tuple([size if type(size) is int else size.node._expr for size in sizes])


def assume(condition: Any) -> None:
    """Tells a trace what holds of a number that it has read from data."""
    torch._check(condition)


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def collective_backend(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


# Tracing


def outside_tracing() -> AbstractContextManager[Any]:
    """For a trace of our own in the middle of a compilation."""
    return torch._guards.tracing(None)


def compile_session() -> AbstractContextManager[Any]:
    """Makes `torch.compiler.is_compiling` true, in the versions where only Dynamo otherwise can."""
    return getattr(torch.compiler, "_compile_session_context", nullcontext)()


@contextmanager
def without_fake_errors() -> Iterator[None]:
    """PyTorch logs an error for types that an operator refuses, even where that is expected."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


# Inductor

INDUCTOR_LOWERING = "torch._inductor.lowering"


def is_inductor_loaded() -> bool:
    return "torch._inductor.compile_fx" in sys.modules


def is_inside_inductor() -> bool:
    """There, a new node may call only what Inductor can lower."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    if virtualized is None or "torch._inductor.decomposition" not in sys.modules:
        return False
    return isinstance(virtualized.V.fake_mode, FakeTensorMode)


def inductors_lowering() -> Any:
    """The module with its table `lowerings`, `fallback_handler` and `constrain_to_fx_strides`."""
    return importlib.import_module(INDUCTOR_LOWERING)


def inductors_state() -> Any:
    """It has the `graph` that is being lowered, and the `fake_mode`."""
    return importlib.import_module("torch._inductor.virtualized").V


def inductors_decompositions() -> Any:
    return importlib.import_module("torch._inductor.decomposition").select_decomp_table()
