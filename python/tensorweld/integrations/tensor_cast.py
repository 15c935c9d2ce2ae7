"""tensorweld in the place of TensorCast's pattern, sequence-parallel and freezing-pattern passes.

`python -m tensorweld.integrations.tensor_cast MODULE ARGUMENTS...` runs one of TensorCast's
commands that way, and then prints what fused.
"""

import runpy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._options import with_disabled
from .._report import Miss, Report, add_up
from .._rewrite.manager import PassManager

_Stage = Callable[[GraphModule], None]

# What each of its switches turns off.
_SWITCHES = dict(
    enable_rms_norm=["rms_norm"],
    enable_rms_norm_quant=["norm_quant"],
    enable_add_rms_norm=["add_norm"],
    enable_layer_norm=["tensor_cast.out.layer_norm", "tensor_cast.modulated_layer_norm"],
    enable_modulated_layer_norm=["tensor_cast.modulated_layer_norm"],
    enable_rope=["rope"],
    enable_swiglu=["swiglu"],
    enable_gelu=["tensor_cast.gelu"],
    enable_silu=["tensor_cast.silu"],
)
# It has no operators for these, or a pass of its own that comes later.
_UNUSED = ["merge_projections", "qkv_rmsnorm_rope", "muls_add", "allreduce_rms"]
# It prices what a model computes twice, and leaves a residual stream whole that starts so.
_UNUSED += ["canonicalise.repeats", "quantize_before_gather", "sequence_parallel.slices"]

# Not in the dialect: any product that is added to something would match, so TensorCast has it off.
_GATED_RESIDUAL = """operands strided
rule gated_residual_add level 99 {
  gated = mul(update, gate)
  out = add(residual, gated)
  when is_tensor(update) and is_tensor(gate) and is_tensor(residual)
} => {
  out = tensor_cast.gated_residual_add(residual, update, gate)
}"""


def _calls(module: GraphModule, name: str) -> list[Node]:
    """Of one of TensorCast's operators."""
    target = getattr(torch.ops.tensor_cast, name).default
    return list(module.graph.find_nodes(op="call_function", target=target))


def _communicates(module: GraphModule) -> bool:
    return any(_calls(module, name) for name in ("all_reduce", "reduce_scatter", "all_gather"))


def _own_sharded_layer(module: GraphModule) -> str | None:
    """Around these operators it shards by changing what a layer computes, which no rewrite may."""
    names = ("moe_gating_top_k_softmax", "mla_sparse_attention", "mla_sparse_attention_quant")
    return next((name for name in names if _calls(module, name)), None)


def _entry_sum(module: GraphModule) -> Node | None:
    """The all-reduce of a sharded embedding, if a plain norm follows it."""
    own = torch.ops.tensor_cast
    between = (own._internal_mark_region_begin, torch.ops.aten.view, torch.ops.aten.reshape)
    for norm in _calls(module, "rms_norm"):
        source: Any = norm.args[0]
        while getattr(source.target, "overloadpacket", None) in between:
            source = source.args[0]
        if source.target is own.all_reduce.default:
            return source  # type: ignore[no-any-return]
    return None


def _why_not_shard(module: GraphModule) -> str | None:
    entry: Any = _entry_sum(module)
    if entry is None:
        return "the first norm does not follow an all-reduce, or has fused with its quantiser"
    if entry.meta["val"].shape[-2] % len(entry.args[2]) != 0:  # this guards a symbolic count
        return "the ranks must divide the tokens"
    return None


class Installation:
    """`reports` has one report for each graph and stage. As a context, it uninstalls at the end."""

    def __init__(self, options: dict[str, Any]) -> None:
        from tensor_cast import config
        from tensor_cast.compilation.compile_backend import CompilerBackend

        self.reports: list[Report] = []
        self._options, self._config, self._backend = options, config.compilation, CompilerBackend
        self._manager("sequence_parallel")  # a mistake in the options shows now
        stages: dict[str, _Stage] = dict(
            apply_pattern_match_passes=self._match_patterns,
            apply_sequence_parallel_pass=self._split_sequence,
            apply_freezing_pattern_passes=self._fuse_sums,
        )
        self._theirs = {name: getattr(CompilerBackend, name) for name in stages}
        for name, stage in stages.items():
            setattr(CompilerBackend, name, self._as_method(stage, self._theirs[name]))
        torch.compiler.reset()

    def _as_method(self, ours: _Stage, theirs: Callable[..., None]) -> Callable[..., None]:
        def method(backend: Any, module: GraphModule, inputs: Any) -> None:
            sharded = self._config.passes.enable_sequence_parallel and _communicates(module)
            layer = _own_sharded_layer(module) if sharded else None
            if layer is None:
                return ours(module)
            reason = f"TensorCast's own passes ran, since only they shard a layer with {layer}"
            if ours == self._match_patterns:
                self.reports.append(Report(misses=[Miss("sequence_parallel", reason, None)]))
            return theirs(backend, module, inputs)

        return method

    def uninstall(self) -> None:
        while self._theirs:
            setattr(self._backend, *self._theirs.popitem())
        torch.compiler.reset()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()

    @property
    def report(self) -> Report:
        """All the reports in one."""
        total = Report()
        add_up(self.reports, total)
        return total

    def _manager(self, *disabled: str) -> PassManager:
        """Made for each graph, since TensorCast changes its switches between runs."""
        switches = self._config.fusion_patterns
        off = [n for key, names in _SWITCHES.items() if not getattr(switches, key) for n in names]
        options = with_disabled({"sp_threshold": 1} | self._options, [*_UNUSED, *off, *disabled])
        manager = PassManager(**options, dialect="tensor_cast")
        if switches.enable_gated_residual_add:
            manager.add_rules(_GATED_RESIDUAL)
        return manager

    def _match_patterns(self, module: GraphModule) -> None:
        from tensor_cast.compilation import patterns

        def has_plugins(level: Any) -> bool:
            homes = (getattr(p, "__module__", "") for p, *_ in level.pattern_replacements.values())
            return not all(home.startswith(patterns.__name__) for home in homes)

        # A plugin's pattern of the first level may span what we would fuse.
        for level in filter(has_plugins, patterns.all_passes[:1]):
            level(module)
        self.reports.append(self._manager("sequence_parallel", "matmul_allreduce")(module))
        for level in filter(has_plugins, patterns.all_passes):
            level(module)

    def _again(self, module: GraphModule, disabled: str) -> None:
        """The first stage has named all that the later ones would miss again."""
        report = self._manager(disabled)(module)
        report.misses = [
            each
            for each in report.misses
            if "all_reduce" in each.rule or each.rule == "sequence_parallel"
        ]
        report.unknown.clear()
        self.reports.append(report)

    def _split_sequence(self, module: GraphModule) -> None:
        if not (self._config.passes.enable_sequence_parallel and _calls(module, "all_reduce")):
            return
        if reason := _why_not_shard(module):
            self.reports.append(Report(misses=[Miss("sequence_parallel", reason, None)]))
        else:
            self._again(module, "matmul_allreduce")

    def _fuse_sums(self, module: GraphModule) -> None:
        self._again(module, "sequence_parallel")


def install(**options: Any) -> Installation:
    """From now on, TensorCast compiles with our passes, under its own switches. The options are a
    PassManager's, such as `rules` and `disable`."""
    return Installation(options)


def _main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(
            f"usage: python -m {__spec__.name} cli.inference.text_generate MODEL --compile ..."
        )
    del sys.argv[0]
    with install() as installation:
        try:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        finally:
            idle = "tensorweld saw no graph: TensorCast fuses only with --compile"
            print(installation.report if installation.reports else idle, file=sys.stderr)


if __name__ == "__main__":
    _main()
