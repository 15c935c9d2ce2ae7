"""What each of two ranks does under torchrun, for test_processes.py."""

import sys

import models
import pytest
import tensorweld
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from checks import BF16, F32, rand, rms
from tensorweld._report import recording
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

ops = torch.ops.tensorweld
GROUP = [0, 1]


def everyones(tensor):
    parts = [torch.empty_like(tensor) for _ in GROUP]
    dist.all_gather(parts, tensor.contiguous())
    return parts


def compiled(function, *inputs, **options):
    with recording() as report:
        fast = torch.compile(function, backend="tensorweld", fullgraph=True, options=options)
        return fast(*inputs), report


def tp_uses_the_process_group(rank, _):
    model, ids = models.build("llama", F32, num_hidden_layers=1), models.tokens(2, 6)
    want = models.logits_by_step(model, ids, 4)
    results = []
    for shared in (True, False):
        split = tensorweld.compile(model, tp=2, sp_threshold=3, shared_memory=shared)
        results.append(models.logits_by_step(split, ids, 4))
        with open("/proc/self/maps") as maps:
            assert not shared or "memfd:tensorweld" in maps.read()
    torch.testing.assert_close(results[0], want, rtol=0, atol=1e-5)
    assert all(map(torch.equal, *results)) and torch.equal(*everyones(results[0][1]))
    linears = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert tensorweld.stats(split).packed_bytes < 0.52 * linears


def transformers_own_plan_is_one_graph(rank, folder):
    for name in ("llama", "qwen3"):
        whole = models.build(name, F32, vocab_size=512, num_hidden_layers=1)
        whole.save_pretrained(f"{folder}/{name}")
        dist.barrier()
        plan = DistributedConfig(tp_size=2)
        model = AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", distributed_config=plan)
        fast, ids = tensorweld.compile(model.eval()), models.tokens(1, 7)
        for _ in range(2):  # a change to a sharded weight is noticed
            with recording() as report:
                torch.testing.assert_close(fast(ids).logits, whole(ids).logits, rtol=0, atol=1e-5)
            for each in (model, whole):
                each.model.layers[0].mlp.down_proj.weight.mul_(2)
        assert report.formed["matmul_all_reduce"] == 2 and not report.fallbacks, report
        assert tensorweld.stats(fast).graphs == 1 and tensorweld.stats(fast).packed_bytes > 0


def functional_collectives_fuse_but_a_maximum_is_no_sum(rank, _):
    def layer(x, w, residual, weight, reduction):
        total = collectives.all_reduce(x @ w.t(), reduction, dist.group.WORLD) + residual
        rows = collectives.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD)
        return rms(total, weight), total, collectives.all_gather_tensor(rows, 1, dist.group.WORLD)

    torch.manual_seed(0)
    residual, weight = rand(4, 8, dtype=F32), rand(8, dtype=F32)
    torch.manual_seed(rank)
    inputs = rand(4, 16, dtype=F32), rand(8, 16, dtype=F32), residual, weight
    for reduction, options, form in [
        ("sum", {}, "matmul_all_reduce"),
        ("sum", {"sp_threshold": 4}, "reduce_scatter"),
        ("max", {"sp_threshold": 4}, None),
    ]:
        got, report = compiled(layer, *inputs, reduction, **options)
        torch.testing.assert_close(got, tuple(t + 0 for t in layer(*inputs, reduction)))
        fusions = {name for name in report.formed if "reduce" in name}
        assert fusions == ({form} if form else set()), report
        assert bool(report.fallbacks) == (form is None), report


def the_operators_match_their_definitions(rank, _):
    from tensorweld._ops import collective
    from tensorweld._ops.definitions import definition_of

    def round_trip(x):
        rows = ops.reduce_scatter(x, 0, rank, GROUP)
        return rows, ops.all_gather(rows * 2, 0, rank, GROUP, size=x.shape[0])

    torch.manual_seed(rank)
    for count in (1, 5):
        x = rand(count, 8)
        total = sum(part.float() for part in everyones(x)).to(BF16)
        want = total.tensor_split(2)[rank], total * 2
        for got in (round_trip(x), compiled(round_trip, x)[0]):
            assert all(map(torch.equal, got, want))
        for source in (ops, collective):
            assert torch.equal(source.all_reduce(x, rank, GROUP), total)
            assert torch.equal(source.reduce_scatter(x, 0, rank, GROUP), want[0])
            assert torch.equal(source.all_gather(want[0], 0, rank, GROUP), total)

    x, w, residual = rand(3, 16, dtype=F32), rand(16, 8, dtype=F32), torch.ones(3, 8)
    arguments = x, w, None, residual, None, 1e-6, rank, GROUP
    torch.testing.assert_close(
        ops.matmul_all_reduce_add_rms_norm(*arguments),
        definition_of("matmul_all_reduce_add_rms_norm")(*arguments),
    )
    narrow = x, (w * 20).to(torch.int8), torch.tensor(0.05), None, None, None, None, None
    torch.testing.assert_close(
        ops.static_quant_linear_all_reduce(*narrow, rank, GROUP),
        sum(everyones(ops.static_quant_linear(*narrow))),
    )


def other_options_are_an_error_on_both(rank, _):
    def layer(x, up, down):
        return (x @ up).relu() @ down

    with pytest.raises(RuntimeError, match=f"rank {1 - rank} has other options"):
        compiled(layer, rand(2, 8), rand(8, 8), rand(8, 8), tp=2, enable_sp=bool(rank))


CASES = [
    tp_uses_the_process_group,
    transformers_own_plan_is_one_graph,
    functional_collectives_fuse_but_a_maximum_is_no_sum,
    the_operators_match_their_definitions,
    other_options_are_an_error_on_both,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    with torch.no_grad():
        for case in CASES:
            case(dist.get_rank(), sys.argv[1])
            sys.stdout.write(f"rank {dist.get_rank()} held {case.__name__}\n")
            sys.stdout.flush()
    dist.destroy_process_group()
