"""`torch.compile(backend="tensorweld")`, which PyTorch finds through an entry point."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _native
from .._ops import triton
from .._options import Options
from .._runtime.backend import compile_with, refuse_training
from .._runtime.engine import Engine
from .._torch import aot_autograd


def _for_accelerator(module: GraphModule, inputs: Sequence[Any], options: Options) -> Any:
    """Our kernels with PyTorch's own for the rest or, unless those are chosen, Inductor's."""
    from .._rewrite.manager import PassManager  # this imports Inductor, which is slow
    from .._torch import compile_fx

    if options.get("quantize"):
        raise _native.OptionError(
            "quantize is for the CPU: on another device, load a quantised checkpoint"
        )
    manager = PassManager(**options)
    if not triton.is_chosen():
        return compile_fx(module, inputs, config_patches={"post_grad_custom_post_pass": manager})

    def rewrite(graph: GraphModule, _inputs: object) -> GraphModule:
        manager(graph)
        return graph

    lower = aot_autograd(
        fw_compiler=refuse_training, inference_compiler=rewrite, keep_inference_input_mutations=True
    )
    return lower(module, inputs)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Options | None = None,
) -> Callable[..., Any]:
    """`mode` is accepted and changes nothing: there is no tuning to choose between."""
    devices = {each.device.type for each in inputs if isinstance(each, torch.Tensor)}
    if devices.difference(triton.WITHOUT_TRITON):
        return _for_accelerator(module, inputs, options or {})  # type: ignore[no-any-return]
    engine = Engine.shared(options or {})
    if _native.rounding_applies(engine.handle):
        warnings.warn(
            "as a backend, int4 rounds to nearest: tensorweld.compile calibrates it", stacklevel=1
        )
    return compile_with(engine, module, inputs)
