"""Rewriting FX graphs in place."""

import contextlib
import copy
import gc
import math
import pickle

import pytest
import tensorweld
import torch
from checks import F32, assert_matches, observe, rand, rms, rotate_half
from rewriting import assert_sound, calls, reasons, rewrite, trace, trace_model
from tensorweld import PassManager
from torch._subclasses import FakeTensorMode


def add_norm(x, r, w):
    h = x + r
    return rms(h, w), h


def xrw(*leading):
    return rand(*leading or [5], 96), rand(*leading or [5], 96), rand(96)


def among_others(x, r, w, m):
    y, h = add_norm(torch.special.i0e(x).clone().view(5, 96), r.pow(2), w)
    return (y.view(1, 5, 96) @ m.t()).relu() * 1.0, h.softmax(-1)


def test_untouched_nodes_are_the_same_objects():
    inputs = (*xrw(), rand(7, 96))
    module = trace(among_others, *inputs)
    for index, node in enumerate(module.graph.nodes):
        node.meta |= {"mine": index, "stack_trace": f'File "model.py", line {index}, in f'}
    before = {node: (node.target, dict(node.meta)) for node in module.graph.nodes}
    counts = calls(module)
    report = PassManager()(module)

    assert report.formed == {"rms_norm": 1, "add_rms_norm2": 1} and not report.misses
    assert calls(module) - counts == {"tensorweld.add_rms_norm2": 1, "getitem": 2}
    assert set(counts - calls(module)) == {
        "aten.add", "aten._to_copy", "aten.pow", "aten.mean", "aten.rsqrt", "aten.mul",
    }  # fmt: skip
    kept = [node for node in module.graph.nodes if node in before]
    assert kept == [node for node in before if node in kept], "their order has changed"
    assert all((node.target, node.meta) == before[node] for node in kept)
    fused, *items = [node for node in module.graph.nodes if node not in before]
    assert "model.py" in fused.meta["stack_trace"] and "mine" not in fused.meta
    assert [item.meta["val"].shape for item in items] == [(5, 96)] * 2
    assert_matches(observe(module, inputs), observe(among_others, inputs))


@pytest.mark.parametrize("collects", [True, False])
@pytest.mark.parametrize("fails", [False, True])
def test_garbage_collection_is_left_as_it_was(collects, fails):
    def refuse(match):
        raise KeyError("mine")

    manager = PassManager()
    if fails:
        sides = lambda x, y: x + y, lambda x, y: y + x
        manager.register_replacement(*sides, xrw()[:2], extra_check=refuse)
    module = trace(add_norm, *xrw())
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(KeyError, match="mine") if fails else contextlib.nullcontext():
            manager(module)
        assert gc.isenabled() == collects
    finally:
        gc.enable()


def test_a_graph_without_fusions_is_left_alone():
    def function(x, m):
        q = (x.clone() @ m.t()).view(1, 1, 5, 7).pow(2) * 1
        return torch.nn.functional.scaled_dot_product_attention(q, q, q), x @ m.t()

    module = trace(function, rand(5, 96), rand(7, 96))
    code = module.code
    report = PassManager()(module)
    assert module.code == code and not report.formed and not report.misses


@pytest.mark.parametrize("name", ["qwen3", "phi3", "gemma3", "qwen3_moe"])
def test_model(name):
    pytest.importorskip("transformers")
    import models

    module, inputs = trace_model(models.build(name, num_hidden_layers=2), models.tokens(2, 7))
    expected, products = module(*inputs), calls(module)["aten.mm"]
    report = PassManager()(module)
    assert_sound(module)
    counts = calls(module)
    assert not report.misses and counts["aten.rsqrt"] == 0 and counts["aten.mm"] == products
    assert counts["tensorweld.add_rms_norm2"] == 3 and counts["tensorweld.add_rms_norm"] == 1
    assert counts["tensorweld.qkv_rmsnorm_rope"] == (0 if name == "phi3" else 2)
    torch.testing.assert_close(module(*inputs), expected, atol=3e-2, rtol=3e-2)
    code = module.code
    assert not PassManager()(module).formed and module.code == code


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_needs_no_real_tensors(device):
    with FakeTensorMode():
        inputs = [
            torch.empty(shape, dtype=torch.bfloat16, device=device)
            for shape in [(5, 8), (5, 8), (8,)]
        ]
    module = torch.fx.experimental.proxy_tensor.make_fx(add_norm, tracing_mode="fake")(*inputs)
    assert PassManager()(module.graph).formed["add_rms_norm2"] == 1
    assert {node.meta["val"].device.type for node in module.graph.output_node().args[0]} == {device}


def test_a_copy_between_devices_is_no_identity():
    with FakeTensorMode():
        inputs = torch.empty(5, 8), torch.empty(5, 8), torch.empty(8, device="meta")
    trace_fake = torch.fx.experimental.proxy_tensor.make_fx
    module = trace_fake(lambda x, r, w: rms((x + r).to("meta"), w), tracing_mode="fake")(*inputs)
    assert PassManager()(module).formed == {"rms_norm": 1}


def heads(qkv, q_weight, k_weight, cos, sin):
    q, k, v = (part.view(qkv.shape[0], -1, 16) for part in qkv.split([64, 32, 32], -1))
    q, k = rms(q, q_weight), rms(k, k_weight)
    q, k = (x * cos + rotate_half(x) * sin for x in (q, k))
    return q.transpose(0, 1).reshape(4, -1), k, v + 1


def test_symbolic_sizes():
    def inputs(tokens):
        return rand(tokens, 128), rand(16), rand(16), rand(tokens, 1, 16), rand(tokens, 1, 16)

    dynamic = torch.export.Dim("tokens")
    model = type(
        "Heads", (torch.nn.Module,), {"forward": lambda _, a, b, c, d, e: heads(a, b, c, d, e)}
    )()
    shapes = ({0: dynamic}, None, None, {0: dynamic}, {0: dynamic})
    module = torch.export.export(model, inputs(5), dynamic_shapes=shapes).module()
    assert PassManager()(module).formed["qkv_rmsnorm_rope"] == 1
    assert calls(module)["aten.rsqrt"] == 0
    other = inputs(9)
    assert_matches(observe(module, other), observe(heads, other))


def test_users_of_a_result_keep_its_strides():
    def function(x, w):
        return rms(x.transpose(0, 1), w).transpose(0, 1).view(-1), rms(x.exp().transpose(0, 1), w)

    inputs = rand(3, 4, 8), rand(8)
    module, report = rewrite(function, *inputs)
    assert report.formed["rms_norm"] == 2
    assert module(*inputs)[1].stride() == function(*inputs)[1].stride()


def test_equal_outputs_keep_their_own_memory():
    module, _ = rewrite(lambda x, w: (rms(x, w), rms(x, w)), rand(5, 8), rand(8))
    assert calls(module)["tensorweld.rms_norm"] == 1


def test_an_operand_is_moved_up():
    def function(x, r, w):
        h = x + r
        early = h.tanh()
        return rms(h, w.exp()), early

    assert rewrite(function, *xrw())[1].formed["add_rms_norm2"] == 1


def test_a_quantising_norm_gives_the_norm_on_request():
    def function(x, r, w):
        normed = add_norm(x, r, w)[0]
        return *torch.ops.tensorweld.dynamic_quantize_symmetric(normed, [-1])[1:], normed

    module, report = rewrite(function, *xrw())
    assert report.formed["add_rms_norm_dynamic_quant_symmetric"] == 1
    assert set(calls(module)) == {"tensorweld.add_rms_norm_dynamic_quant_symmetric", "getitem"}


# Writes in place and streams


def operand_written(x, r, w):
    h = x + r
    r.zero_()
    return rms(h, w)


def view_written(x, r, w):
    h = x + r
    r[1:].t()[0].mul_(2)
    return rms(h, w)


def base_written(x, r, w):
    h = x + r.view(1, 5, 96)[0]
    r.add_(1)
    return rms(h, w)


def weight_written(x, r, w):
    h = x + r
    w.mul_(2)
    return rms(h, w)


def sum_written(x, r, w):
    h = x + r
    h[0].zero_()
    return rms(h, w)


def out_written(x, r, w):
    h = x + r
    torch.neg(x, out=r)
    return rms(h, w)


@pytest.mark.parametrize(
    "function",
    [operand_written, view_written, base_written, weight_written, sum_written, out_written],
)
def test_no_match_crosses_a_write(function):
    _, report = rewrite(function, *xrw())
    assert report.formed == {"rms_norm": 1}
    assert "in place" in reasons(report)["add_rms_norm"]


def written_before_and_after(x, r, w):
    r.mul_(2)
    y, h = add_norm(x, r, w)
    r.zero_()
    h.add_(1)
    return y.mul_(3), h


def copy_outlives_its_source(x, r, w):
    kept = r.clone()
    r.zero_()
    return add_norm(x, kept, w)


def twins_part(x, r, w):
    first, second = x.tanh(), x.tanh()
    first.zero_()
    return add_norm(second, r, w), first


def one_of_two_results_written(x, r, w):
    first, second = add_norm(x, r, w)[0], add_norm(x, r, w)[0]
    first.zero_()
    return first + second


@pytest.mark.parametrize(
    "function",
    [written_before_and_after, copy_outlives_its_source, twins_part, one_of_two_results_written],
)
def test_other_writes_are_no_obstacle(function):
    module, report = rewrite(function, *xrw())
    assert calls(module)["aten.rsqrt"] == 0 and not report.misses
    assert report.formed["add_rms_norm2"] + report.formed["add_rms_norm"] == 1


def test_reads_on_both_sides_of_a_write_stay_apart():
    def function(x, w):
        before = rms(x, w)
        x.add_(1)
        return before, rms(x, w)

    assert calls(rewrite(function, rand(5, 8), rand(8))[0])["tensorweld.rms_norm"] == 2


def test_inputs_that_share_memory():
    def function(x, r, w, alias):
        h = x + r
        alias.zero_()
        return rms(h, w)

    x, r, w = xrw()
    assert rewrite(function, x, r, w, r[0])[1].formed == {"rms_norm": 1}


@pytest.mark.parametrize("key", ["stream_label", "custom"])
def test_no_match_crosses_a_stream_label(key):
    def label(nodes, stream):
        for node in nodes:
            node.meta[key] = stream if key == "stream_label" else {"stream": stream}

    module = trace(add_norm, *xrw())
    add, *norm = [node for node in module.graph.nodes if node.op == "call_function"]
    label(norm, 1)
    report = PassManager()(module)
    assert report.formed == {"rms_norm": 1}
    assert reasons(report) == {
        "add_rms_norm2": "the add is on the stream 'default', and the rms_norm on '1'"
    }
    label([add], 1)
    assert PassManager()(module).formed == {"add_rms_norm2": 1}
    assert all(key in node.meta for node in module.graph.nodes if node.op == "call_function")


def test_equal_nodes_of_two_streams_stay_two():
    module = trace(lambda x, w: (rms(x, w), rms(x, w)), rand(5, 8), rand(8))
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    for node in nodes[len(nodes) // 2 :]:
        node.meta["stream_label"] = "side"
    PassManager()(module)
    assert [node.meta.get("stream_label") for node in module.graph.output_node().args[0]] == [
        None,
        "side",
    ]


@pytest.mark.parametrize(
    ("count", "fusion"),
    [(4, "matmul_all_reduce"), (600, "matmul_all_reduce_add_rms_norm"), (1000, "reduce_scatter")],
)
def test_functional_collectives(count, fusion):
    import torch.distributed as dist
    from torch.distributed._functional_collectives import all_reduce
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def layer(x, w, residual, weight):
        return rms(all_reduce(x @ w.t(), "sum", dist.group.WORLD) + residual, weight)

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        module = trace(layer, rand(count, 16), rand(8, 16), rand(count, 8), rand(8))
        PassManager()(module)
    finally:
        dist.destroy_process_group()
    (node,) = [each for each in module.graph.nodes if f".{fusion}." in str(each.target)]
    assert node.args[-2:] == (1, [0, 1]) and "c10d_functional.all_reduce" not in module.code


def test_auto_thresholds_follow_the_device(tmp_path):
    import torch.distributed as dist
    from torch.distributed._functional_collectives import all_reduce
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def layer(x, w, residual, weight):
        return rms(all_reduce(x @ w.t(), "sum", dist.group.WORLD) + residual, weight)

    def splits(figures):
        (device := tmp_path / "mine.device").write_text(f'like = "h200" {figures}')
        module = trace(layer, rand(6, 16), rand(8, 16), rand(6, 8), rand(8))
        return PassManager(sp_threshold="auto", device=device)(module).formed["reduce_scatter"]

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        assert (splits("vector_top_s = 1e-9"), splits("")) == (1, 0)
    finally:
        dist.destroy_process_group()


# Passes, ranges and Inductor


class Recorder:
    def __init__(self, least=1):
        self.least, self.seen, self.ranges = least, [], []

    def is_applicable_for_range(self, compile_range):
        self.ranges.append(tuple(compile_range))
        return compile_range.start >= self.least

    def __call__(self, graph):
        self.seen.append(
            {str(node.target) for node in graph.nodes if "tensorweld" in str(node.target)}
        )


def test_added_passes_run_in_their_places():
    manager, last, middle, first = PassManager(), Recorder(), Recorder(), Recorder()
    manager.add(last)
    manager.add(middle, before="add_norm")
    manager.add(first, before="recognise")
    report = rewrite(add_norm, *xrw(), manager=manager)[1]
    assert first.seen + middle.seen + last.seen == [
        set(), {"tensorweld.rms_norm.default"}, {"tensorweld.add_rms_norm2.default"},
    ]  # fmt: skip
    assert report.formed == {"rms_norm": 1, "add_rms_norm2": 1}
    with pytest.raises(tensorweld.OptionError, match="unknown pass 'add_nrom'"):
        manager.add(last, before="add_nrom")


def test_a_pass_need_not_give_its_nodes_metadata():
    def subtraction_to_sum(graph):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.sub.Tensor)
        with graph.inserting_before(node):
            negated = graph.call_function(torch.ops.aten.neg.default, node.args[1:])
            node.replace_all_uses_with(
                graph.call_function(torch.ops.aten.add.Tensor, (node.args[0], negated))
            )
        graph.erase_node(node)

    manager = PassManager()
    manager.add(subtraction_to_sum, before="import")
    report = rewrite(lambda x, r, w: rms(x - r, w), *xrw(), manager=manager)[1]
    assert report.formed["add_rms_norm"] == 1


def test_passes_are_asked_about_the_range():
    manager, recorder = PassManager(), Recorder(least=6)
    manager.add(recorder)
    manager(trace(add_norm, *xrw()), compile_range=(1, 512))
    manager(trace(add_norm, *xrw()), compile_range=(513, None))
    manager(trace(add_norm, *xrw(2, 3)))
    manager(trace(add_norm, *xrw(), mode="symbolic"))
    assert recorder.ranges == [(1, 512), (513, math.inf), (6, 6), (1, math.inf)]
    assert len(recorder.seen) == 2


def test_uuid_follows_rules_options_and_passes(tmp_path):
    def with_rules(text):
        (tmp_path / "mine.rules").write_text(text)
        return PassManager(rules=tmp_path / "mine.rules")

    def with_pass(graph_pass):
        manager = PassManager()
        manager.add(graph_pass)
        return manager

    def with_replacement(factor, limit):
        manager = PassManager()
        manager.register_replacement(
            lambda x: x.neg(), lambda x: x * factor, [rand(2)], extra_check=lambda _: limit > 0
        )
        return manager

    def managers():
        yield from (
            PassManager(),
            PassManager(disable="muls_add"),
            PassManager(dialect="tensor_cast"),
        )
        yield from (
            with_rules(f"rule a {{ y = neg(x) }} => {{ y = mul(x, {n}) }}") for n in (-1, 1)
        )
        yield from map(
            with_pass, [Recorder(1), Recorder(2), lambda graph: None, lambda graph: graph.lint()]
        )
        yield from (with_replacement(-1, 1), with_replacement(-2, 1), with_replacement(-1, 0))

    uuids = [manager.uuid() for manager in managers()]
    assert len(set(uuids)) == len(uuids)
    assert uuids == [manager.uuid() for manager in managers()]
    manager = with_pass(Recorder())
    assert (
        pickle.loads(pickle.dumps(manager)).uuid()
        == copy.deepcopy(manager).uuid()
        == manager.uuid()
    )


def test_as_inductors_post_grad_pass(monkeypatch):
    """Inductor's own passes run, and the graph that it would lower then runs as it is."""
    import torch._inductor.compile_fx as compile_fx

    def function(x, r, w):
        y, h = add_norm(x, r, w)
        return torch.nn.functional.silu(y) * h, torch.nn.functional.gelu(x)

    def run_passes(module, inputs, **_):
        with torch._inductor.virtualized.V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compile_fx._recursive_post_grad_passes(module, is_inference=True)
        graphs.append(module)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    graphs, manager, inputs = [], PassManager(), xrw()
    manager.register_replacement(
        lambda x: torch.nn.functional.gelu(x), lambda x: x,
        [rand(2, dtype=F32)],
        name="never", extra_check=lambda x: False,
    )  # fmt: skip
    backend = lambda module, inputs: compile_fx.compile_fx(module, inputs, inner_compile=run_passes)  # noqa: E731
    with torch._inductor.config.patch(
        post_grad_custom_post_pass=manager, force_disable_caches=True
    ):
        got = observe(torch.compile(function, backend=backend), inputs)
    assert_matches(got, observe(function, inputs))
    assert not any(name.startswith("tensorweld.") for name in calls(graphs[0]))
    assert reasons(manager.report) == {"never": "its extra_check returned False"}


def test_refusals():
    with pytest.raises(tensorweld.OptionError, match="did you mean 'dialect'"):
        PassManager(dialekt="tensor_cast")
    with pytest.raises(tensorweld.OptionError, match="tensor_cast, vllm_ascend, or tensorweld"):
        PassManager(dialect="vllm")
    with pytest.raises(ValueError, match='no meta\\["val"\\]'):
        PassManager()(torch.fx.symbolic_trace(lambda x: x + 1))
    with pytest.raises(ValueError, match="no range"):
        PassManager()(trace(add_norm, *xrw()), compile_range=(9, 3))
