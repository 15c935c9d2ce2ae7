"""tensorweld in the place of vllm-ascend's GraphFusionPassManager.

With TENSORWELD_VLLM_ASCEND=1 in the environment, vLLM installs it in each of its processes.
"""

import importlib
import importlib.util
import json
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._options import with_disabled
from .._report import Report
from ._vllm import compile_range

if TYPE_CHECKING:
    from .._rewrite.manager import PassManager

_SWITCH = "TENSORWELD_VLLM_ASCEND"
_OPTIONS = "TENSORWELD_VLLM_ASCEND_OPTIONS"
_HOME = "vllm_ascend.compilation.graph_fusion_pass_manager"
_MX_FUSIONS = ("npu.npu_rms_norm_dynamic_mx_quant", "npu.npu_add_rms_norm_dynamic_mx_quant")
_OWN_KERNELS = ("_C_ascend.npu_add_rms_norm_bias", "_C_ascend.matmul_allreduce_add_rmsnorm")

_log = logging.getLogger("vllm.tensorweld")  # vLLM shows only its own loggers
_theirs: list[type] = []  # the class that `install` has replaced


def _has_int4_activations(config: Any) -> bool:
    schemes = getattr(getattr(config, "quant_config", None), "quant_description", None) or {}
    return any(each in ("W4A4_DYNAMIC", "W4A4_FLATQUANT_DYNAMIC") for each in schemes.values())


def _device_type(utils: Any) -> str:
    """Such as "A2", "A5" or "_310P"."""
    if getattr(utils, "is_310p", bool)():
        return "_310P"
    return "A5" if utils.get_ascend_device_type() == utils.AscendDeviceType.A5 else "A2"


def _sequence_options(config: Any, utils: Any) -> dict[str, Any]:
    """Only the releases that have the pass pad the tokens for it."""
    passes = config.compilation_config.pass_config
    if not getattr(passes, "enable_sp", False):
        return dict(enable_sp=False)
    if not importlib.util.find_spec("vllm_ascend.compilation.passes.sequence_parallelism"):
        return dict(enable_sp=False)
    given = getattr(passes, "sp_min_token_num", None)
    return dict(sp_threshold=given) if given else dict(moe=bool(utils.is_moe_model(config)))


def _options_for(config: Any, utils: Any) -> dict[str, Any]:
    import torch

    switches = (config.additional_config or {}).get("ascend_compilation_config", {})
    keys = ("fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add", "fuse_allreduce_rms")
    options: dict[str, Any] = {key: bool(switches.get(key, True)) for key in keys}
    if _device_type(utils) == "_310P":
        options.update(fuse_norm_quant=False, fuse_muls_add=False)
    is_half = config.model_config.dtype in (torch.bfloat16, torch.float16)
    if not is_half or _has_int4_activations(config):
        options.update(fuse_norm_quant=False)
    return options | _sequence_options(config, utils)


def _uses_npugraph_ex() -> bool:
    settings = importlib.import_module("vllm_ascend.ascend_config").get_ascend_config()
    return getattr(settings.ascend_compilation_config, "enable_npugraph_ex", False) is True


class GraphFusionPassManager:
    """The options are a PassManager's, and win over vllm-ascend's switches. After `configure`,
    `manager` is that PassManager, which takes rules of your own. `reports` has the range of token
    counts and the report for each graph."""

    manager: "PassManager"

    def __init__(self, **options: Any) -> None:
        self._options = json.loads(os.environ.get(_OPTIONS, "{}")) | options
        self.passes: list[Any] = []
        self.reports: list[tuple[Any, Report]] = []

    def configure(self, config: Any) -> None:
        from .._rewrite.manager import PassManager

        utils = importlib.import_module("vllm_ascend.utils")
        # A routed scaling factor of 1 is still a product, which muls_add saves.
        options = with_disabled(self._options, ["times_one", "merge_projections"])
        self.manager = PassManager(**_options_for(config, utils) | options, dialect="vllm_ascend")
        if _device_type(utils) == "A5":
            self.manager.rule_out("vllm.qkv_rmsnorm_rope", "an A5 takes the kernel's SIMT form")
        else:
            for name in (*_MX_FUSIONS, "vllm.qkv_rmsnorm_rope_simt"):
                self.manager.rule_out(name, f"{name} needs an A5")
        for name in () if utils.enable_custom_op() else _OWN_KERNELS:
            self.manager.rule_out(name, "vllm-ascend's custom operators are not enabled")
        if _theirs and _uses_npugraph_ex():
            _log.warning(
                "npugraph_ex calls no pass manager, so vllm-ascend's own patterns stay in use. For "
                "tensorweld's, set enable_npugraph_ex to false in ascend_compilation_config."
            )
            _theirs[0]().configure(config)  # that registers them with npugraph_ex

    def add(self, pass_: Callable[[Any], Any]) -> None:
        """It runs after the fusions, in the ranges that it is applicable for."""
        self.passes.append(pass_)

    def __call__(self, graph: Any) -> Any:
        if not hasattr(self, "manager"):
            raise RuntimeError("call configure(vllm_config) before the manager gets a graph")
        tokens = compile_range()
        report = self.manager(getattr(graph, "graph", graph), tokens)
        self.reports.append((tokens, report))
        _log.info("tensorweld, for %s tokens:\n%s", tokens, report)
        for each in self.passes:
            if getattr(each, "is_applicable_for_range", lambda _: True)(tokens):
                each(graph)
        if hasattr(graph, "recompile"):
            graph.recompile()
        return graph

    def uuid(self) -> str:
        return self.manager.uuid()


def install(**options: Any) -> None:
    """From now on vllm-ascend uses our manager, here and in the processes that start later. They
    get the options through the environment, so JSON must be able to hold those."""
    if options:
        os.environ[_OPTIONS] = json.dumps(options, default=os.fspath)
    os.environ[_SWITCH] = "1"
    home: Any = importlib.import_module(_HOME)
    if home.GraphFusionPassManager is not GraphFusionPassManager:
        _theirs[:] = [home.GraphFusionPassManager]
        home.GraphFusionPassManager = GraphFusionPassManager


def plugin() -> None:
    """vLLM calls this as each of its processes starts."""
    setting = os.environ.get(_SWITCH) or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"{_SWITCH} takes 0 or 1, not '{setting}'")
    if setting == "1":
        install()
