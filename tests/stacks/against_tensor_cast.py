"""TensorCast's estimates with its own passes, and with ours in their place."""

import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import recording
import torch
from tally import calls, heading, row, show
from tensorweld.integrations.tensor_cast import install

CONFIGS = "tests/assets/model_config"
MODELS = {"dense": "qwen3_dense_0_6b", "experts": "qwen3_moe_30b_a3b", "vl": "qwen3_vl_tiny"}
SCHEMES = {"unquantised": "DISABLED", "W8A8": "W8A8_DYNAMIC", "MXFP4": "MXFP4"}
TESTS = ("pattern_match", "swiglu_fusion_pass", "matmul_allreduce_pass", "sequence_parallel_pass")
ON_THE_HUB = {
    "Qwen/Qwen3-32B": "qwen3_dense_32b",
    "Qwen/Qwen3-235B-A22B": "qwen3_moe_235b_a22b",
    "deepseek-ai/DeepSeek-V3.1": "deepseek_v31",
}

# What a fusion may take in, or only adapts its operands with.
_PARTS = ("all_reduce", "all_gather", "quantize", "static_quant_linear", "mxfp4_linear")


@dataclass(frozen=True)
class Case:
    """With sequence parallelism the embedding is sharded, or TensorCast would not use it. Without,
    linears fuse with their all-reduces."""

    model: str
    tp: int
    scheme: str
    sp: bool
    unrolled: bool = False  # every layer is traced, and none stands for others

    def __str__(self):
        return (
            f"{self.model}-tp{self.tp}-{self.scheme}"
            + "-sp" * self.sp
            + "-unrolled" * self.unrolled
        )


CASES = [Case(*each) for each in itertools.product(MODELS, (1, 2), SCHEMES, (False, True))]
CASES += [Case(model, 2, "unquantised", sp, True) for model in MODELS for sp in (False, True)]
RECORDED = [
    Case("dense", 2, "unquantised", True),
    Case("dense", 2, "W8A8", False),
    Case("dense", 2, "MXFP4", False),
]


def _copy_models(source, folder, experts):
    """Each expert is traced by itself, so all 128 take minutes."""
    for name in MODELS.values():
        config = json.loads((source / CONFIGS / name / "config.json").read_text())
        config.update({"num_experts": experts} if "num_experts" in config else {})
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder


def _estimate(models, case, layers):
    """The seconds, and the calls of TensorCast's operators."""
    from tensor_cast.core.compilation_config import apply_compilation_config
    from tensor_cast.core.input_generator import generate_inputs
    from tensor_cast.core.model_runner import ModelRunner
    from tensor_cast.core.quantization.datatypes import QuantizeLinearAction
    from tensor_cast.core.user_config import UserInputConfig
    from tensor_cast.model_config import WordEmbeddingTPMode

    switch = "enable_sequence_parallel" if case.sp else "enable_matmul_allreduce"
    image = dict(image_batch_size=1, image_height=224, image_width=224)
    torch.compiler.reset()
    apply_compilation_config([switch])
    settings = UserInputConfig(
        model_id=str(models / MODELS[case.model]),
        num_queries=1, query_len=1024, num_hidden_layers_override=layers, do_compile=True,
        world_size=case.tp, tp_size=case.tp, disable_repetition=case.unrolled,
        quantize_linear_action=QuantizeLinearAction[SCHEMES[case.scheme]],
        word_embedding_tp=WordEmbeddingTPMode.row if case.sp and case.tp > 1 else None,
        **{switch: True}, **(image if case.model == "vl" else {}),
    )  # fmt: skip
    called = Counter()

    def observe(runtime):
        names = (str(event.op_invoke_info.func) for event in runtime.event_list)
        called.update(n.removesuffix(".default") for n in names if n.startswith("tensor_cast."))

    metrics = ModelRunner(settings).run_inference(
        generate_inputs_func=generate_inputs, runtime_observer=observe
    )
    return next(iter(metrics.execution_time_s.values())), called


def _compare(models, case, layers):
    theirs, their_calls = _estimate(models, case, layers)
    with install() as installation:
        ours, our_calls = _estimate(models, case, layers)
    fewer, more = their_calls - our_calls, our_calls - their_calls
    lacks = [name for name in fewer if not name.endswith(_PARTS) or "_all_reduce" in name]
    # Only a further fusion can explain fewer calls, or a lower estimate.
    is_explained = more or (not fewer and ours >= 0.99 * theirs)
    holds = bool(installation.report.fired and not lacks and ours <= 1.01 * theirs and is_explained)
    times = f"{theirs * 1e3:.3f}", f"{ours * 1e3:.3f}", f"{ours / theirs - 1:+.2%}"
    row(case, *times, show(more), show(fewer), "yes" if holds else "NO")
    return holds


def _compare_apart(models, case, layers):
    """TensorCast wraps Qwen3-VL's methods again for each model, and Dynamo grows slower."""
    if case.model != "vl":
        return _compare(models, case, layers)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_compare, (models, case, layers))


def _record(source, folder):
    """Each graph as the pattern passes get it, with the fusions that its own passes then form."""
    from tensor_cast.compilation.compile_backend import CompilerBackend as Backend

    match, nodes, used = Backend.apply_pattern_match_passes, [], set()

    def note(backend, module, inputs):
        nodes[:] = recording.encode_graph(module.graph)
        used.update(calls(module.graph))
        match(backend, module, inputs)

    for case in RECORDED:
        with mock.patch.object(Backend, "apply_pattern_match_passes", note):
            formed = _estimate(source / CONFIGS, case, 1)[1]
        recording.write_graph(folder / f"{case}.json", nodes, theirs=dict(sorted(formed.items())))
    stems = ("norm", "quantize", "linear", "all_", "scatter", "rope", "_region", "residual_add")
    schemas = {}
    for name in torch._C._dispatch_get_all_op_names():
        space, _, short = name.partition("::")
        is_wanted = any(stem in short for stem in stems) or short in ("swiglu", "silu", "gelu")
        if space == "tensor_cast" and (is_wanted or f"{space}.{short}" in used or "cache" in short):
            schema = getattr(torch.ops.tensor_cast, short).default._schema
            schemas[f"{space}.{short}"] = str(schema).removeprefix(name)
    recording.add_schemas(folder, schemas)


def _run_tests(source, only):
    """They name models on the hub, whose configurations the checkout has too."""
    import pytest
    from tensor_cast.transformers.utils import AutoModelConfigLoader as Loader

    load = Loader.load_config

    def load_locally(self, name, *args, **kwargs):
        return load(
            self,
            str(source / CONFIGS / ON_THE_HUB[name]) if name in ON_THE_HUB else name,
            *args,
            **kwargs,
        )

    os.chdir(source)
    files = [f"tests/regression/tensor_cast/test_{name}.py" for name in TESTS]
    with install() as installation, mock.patch.object(Loader, "load_config", load_locally):
        status = pytest.main(
            ["-q", "-o", "addopts=", "-p", "no:cacheprovider", "--tb=short", "-k", only, *files]
        )
    print(f"tensorweld rewrote {len(installation.reports)} graphs")
    return status == 0 and bool(installation.reports)


def main(source, arguments):
    sys.path.insert(0, str(source))
    if arguments.record:
        _record(source, arguments.record)
        return True
    if arguments.tests:
        return _run_tests(source, arguments.only)
    cases = [case for case in CASES if arguments.only in str(case)]
    if not cases:
        sys.exit(f"no case has '{arguments.only}' in its name, as in {CASES[-1]}")
    heading("Case", "Theirs, ms", "Ours, ms", "Change", "We call more", "We call fewer", "Holds")
    with tempfile.TemporaryDirectory() as folder:
        models = _copy_models(source, Path(folder), arguments.experts)
        verdicts = [_compare_apart(models, case, arguments.layers or 2) for case in cases]
    return all(verdicts)
