"""`tensorweld run` on what a user's own torch.export.save writes, whole or damaged."""

import copy
import json
import os
import resource
import zipfile

import pytest
import torch
from exporting import command, refusal, run, small, try_run
from models import tokens
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim, export
from torch.nn import functional
from torch.utils._pytree import tree_leaves

ANY = Dim.DYNAMIC


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=name != "scratch")

    def forward(self, x):
        return self.function(self, x)


def saved(module, x, folder, sizes=None, functional=False):
    shapes = sizes and (sizes,)
    program = torch.export.export(copy.deepcopy(module).eval(), (x.clone(),), dynamic_shapes=shapes)
    path = folder / "module.pt2"
    torch.export.save(program.run_decompositions({}) if functional else program, path)
    return path


def check(module, path, x, name="x", **tolerances):
    """The outputs in their order, and all that the call leaves in its input and its buffers."""
    results = run(path, {name: x})
    module, before, x = copy.deepcopy(module).eval(), module, x.clone()
    untouched = {name: x.clone()} | dict(before.named_buffers())
    with torch.no_grad():
        wanted = tree_leaves(module(x))
    for key, tensor in ({name: x} | dict(module.named_buffers())).items():
        torch.testing.assert_close(results.pop(key, untouched[key]), tensor, **tolerances)
    names = ["output"] if "output" in results else [f"output.{i}" for i in range(len(wanted))]
    assert sorted(results) == sorted(names)
    torch.testing.assert_close([results[key] for key in names], wanted, **tolerances)


# Ordinary modules


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_transformers_model(name, tmp_path):
    model = small(name)
    sizes = {"input_ids": {0: ANY, 1: ANY}, "use_cache": None}
    program = torch.export.export(
        model, (tokens(2, 9),), {"use_cache": False}, dynamic_shapes=sizes
    )
    torch.export.save(program, tmp_path / "model.pt2")
    for ids in (tokens(1, 1), tokens(2, 9), tokens(3, 40)):
        logits = run(tmp_path / "model.pt2", {"input_ids": ids})["logits"]
        torch.testing.assert_close(logits, model(ids).logits)
    assert "1 attention" in command("explain", tmp_path / "model.pt2").stdout


def layers():
    stack = nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Dropout(), nn.LayerNorm(32), nn.GELU(),
        nn.Linear(32, 32), nn.GLU(), nn.RMSNorm(16), nn.LeakyReLU(), nn.BatchNorm1d(16), nn.ELU(),
        nn.Unflatten(1, (2, 8)), nn.LayerNorm((2, 8)),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten(), nn.Linear(16, 16),
        nn.Softplus(), nn.Linear(16, 16), nn.Hardswish(), nn.ReLU6(), nn.LogSoftmax(-1),
    )  # fmt: skip
    stack[17].weight = stack[15].weight
    for tensor in stack.state_dict().values():
        tensor += torch.rand_like(tensor) / 4 if tensor.is_floating_point() else 0
    return stack


def test_layers(tmp_path):
    stack = layers()
    path = saved(stack, torch.randn(5, 16), tmp_path, {0: Dim("rows")})
    for rows in (1, 5, 33):
        check(stack, path, torch.randn(rows, 16), "input", atol=1e-4, rtol=1e-5)


def composites(self, x):
    y = x.movedim(0, 2)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scaled = x * x.shape[0] ** -0.5 / x.shape[0]
    return (
        scaled, y, x.var(-1), x.std(1, keepdim=True, correction=0), x.var(0, unbiased=False),
        functional.normalize(x, dim=1), x.argmax(1), x.relu().argmax(), x.relu().argmax(-1, True),
        x.diff(dim=1, prepend=x[:, :2]), torch.outer(x[0, 0], x[1, :, 1]), x @ self.v,
        x.repeat_interleave(2, 1), functional.pad(x, (1, 2), value=0.5), x[0].T, x.swapaxes(0, 1),
        torch.einsum("abc,bdc->da", x, x.transpose(0, 1)), torch.einsum("...i,...j->...ji", x, x),
        torch.einsum("abc->ca", x), functional.hardtanh(x), functional.hardsigmoid(x),
        functional.softplus(x * 20), functional.elu(x / 1e4) * 1e4, x[: x.shape[0] // 2],
        torch.arange(0, x.shape[0], 2), x + torch.tensor([1.0, 2, 3, 4]), self.v @ x.mT,
    )  # fmt: skip


def test_composite_operators(tmp_path):
    module = Function(composites, v=torch.randn(8)[1::2])
    path = saved(module, torch.randn(6, 3, 4), tmp_path, {0: ANY})
    for rows in (4, 9):
        check(module, path, torch.randn(rows, 3, 4))


def test_names_and_integers(tmp_path):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("f32", torch.ones(2))
            self.größe = nn.Parameter(torch.randn(2))

        def forward(self, f32, pair, n, flag):
            self.f32 += 1
            sums = [pair[0] * n + self.größe, None, pair[1] + flag]
            return {'a"<b>': f32 * self.f32, "sums": sums, "rows": f32.shape[0] * 2}

    inputs = torch.randn(3, 2), [torch.randn(2), torch.randn(2)], 3, True
    sizes = {0: ANY}, [None, None], ANY, None
    module = Named()
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=sizes), tmp_path / "a.pt2")
    x, (first, second) = torch.randn(5, 2), inputs[1]
    results = run(tmp_path / "a.pt2", {"f32": x, "pair_0": first, "pair_1": second, "n": 7})
    wanted = {'a"<b>': x * 2, "sums.0": first * 7 + module.größe, "sums.2": second + 1}
    wanted |= {"rows": torch.tensor(10), "self.f32": torch.full((2,), 2.0)}
    torch.testing.assert_close(results, wanted)


# Writes in place


def through_views(self, x):
    before = x[1]  # it sees the writes that follow
    x[:, 1:3] *= 2
    x.t()[0].add_(1)
    x.view(-1)[::3].neg_()
    x[-2:].zero_()
    halves = x.chunk(2, 1)
    halves[1].copy_(halves[0] + 1)
    self.state.permute(2, 0, 1).unbind(1)[1].narrow(0, 1, 2).fill_(7)
    self.state[0, :, -1] += x[0, :3]
    self.scratch.index_copy_(0, torch.tensor([2, 0]), x[:2])
    self.scratch[torch.tensor([1])] = 5.0
    return before * 1, self.state.sum(0), self.scratch


def views_or_copies(self, x):
    y = x + 1
    y.reshape(-1).add_(1), y.t().reshape(-1).add_(2)
    y.contiguous().add_(4), y.t().contiguous().add_(8), y[:, :2].flatten().add_(16)
    y.to(torch.float32).add_(32), y.to(torch.float16).add_(64), y.to(y.dtype, copy=True).add_(128)
    y.clone().add_(256), y.detach().add_(512), functional.dropout(y, 0.5, False).add_(1024)
    y[:, :2].reshape(-1, 2, 1).add_(2048), y.expand(-1, 4).add_(4096)
    repeated = y[:1].expand(3, 4)
    with torch.no_grad():
        y.clamp_(max=7717.5).mul_(2)
    mask = x > 0
    mask |= x < -1
    z = (x * 2).unsqueeze_(0).masked_fill_(mask, 3)
    return y, repeated * 1, z, x.bfloat16().add_(x * 1.37)


@pytest.mark.parametrize(
    ("function", "functional"),
    [(through_views, False), (through_views, True), (views_or_copies, False)],
)
def test_writes_in_place(function, functional, tmp_path):
    module = Function(
        function, state=torch.randn(4, 3, 2).permute(2, 1, 0), scratch=torch.ones(3, 4)
    )
    path = saved(module, torch.randn(6, 4), tmp_path, {0: ANY}, functional)
    for rows in (6, 11):
        check(module, path, torch.randn(rows, 4), atol=0, rtol=0)


def test_in_place_operators_compute_in_their_own_dtypes(tmp_path):
    def function(self, x):
        other, narrow = x.flip(0), (x / 3).bfloat16()
        return (
            x.clone().logical_not_(), x.clone().logical_and_(other + 1),
            x.clone().logical_or_(other), x.clone().logical_xor_(other), x.clone().lt_(other / 2),
            narrow.addcmul_(x / 7, x / 0.3), x.to(torch.int8).clamp_max_(other * 200),
        )  # fmt: skip

    module, x = Function(function), torch.tensor([0, 1, 2, 1, -5, 7])
    check(module, saved(module, x, tmp_path), x, rtol=0, atol=0)


@torch.library.custom_op("tensorweld_test::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x *= 2


def under_autocast(self, x):
    with torch.autocast("cpu"):
        return x @ x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x.cummax(0).values, "aten.cummax.default at " + __file__),
        (lambda self, x: (x.diagonal().add_(1), x * 2)[1], "through the view aten.diagonal"),
        (lambda self, x: (double_(x), x + 1)[1], "tensorweld_test.double_"),
        (lambda self, x: (torch.add(x, 1, out=x), x * 2)[1], "aten.add.out"),
        (lambda self, x: (torch._foreach_add_([x], 1), x * 2)[1], "aten._foreach_add_"),
        (lambda self, x: (x.normal_(), x * 2)[1], "aten.normal"),
        (lambda self, x: (self.a.add_(1), self.b * x)[1], "'a', which shares memory with 'b'"),
        (lambda self, x: functional.dropout(x, 0.5, True), "aten.dropout"),
        (lambda self, x: x.nonzero() + 1, "depends on data"),
        (lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "higher_order.cond"),
        (under_autocast, "wrap_with_autocast"),
    ],
)
def test_what_cannot_run_is_named(function, message, tmp_path):
    both = torch.ones(5, 4)
    path = saved(Function(function, a=both[:4], b=both[1:]), torch.randn(4, 4), tmp_path)
    assert message in refusal(path, {"x": torch.randn(4, 4)})


# Sizes


def test_ranges_guards_and_derived_sizes(tmp_path):
    module = Function(lambda self, x: x.add_(1).sum(0) * (2 if x.shape[1] % 3 else 3))
    sizes = {0: 2 * Dim("half", min=3, max=10) + 1, 1: ANY}
    path = saved(module, torch.randn(9, 4), tmp_path, sizes)
    check(module, path, torch.randn(7, 5))
    check(module, path, torch.randn(21, 2))
    for shape, message in [((5, 4), ">= 3"), ((23, 4), "<= 10"), ((8, 4), "% 2"), ((9, 6), "% 3")]:
        stderr = refusal(path, {"x": torch.randn(shape)})
        assert message in stderr and f"= {shape[0]} (axis 0 of input 'x')" in stderr


@pytest.mark.parametrize(
    ("branch", "same", "other", "message"),
    [
        (lambda n: abs(n - 7) < 2, 8, 12, "abs("),
        (lambda n: n / 4 < 2.1, 6, 12, "cannot read the guard"),
        (lambda n: (n & 3) == 2, 6, 12, "exported for sizes"),
    ],
)
def test_no_guard_is_dropped(branch, same, other, message, tmp_path):
    module = Function(lambda self, x: x * (2 if branch(x.shape[0]) else 3))
    path = saved(module, torch.ones(6, 3), tmp_path, {0: Dim.AUTO})
    check(module, path, torch.randn(same, 3))
    assert message in refusal(path, {"x": torch.ones(other, 3)})
    (tmp_path / "a.tw").write_text(command("opt", path, check=True).stdout)
    assert message in refusal(tmp_path / "a.tw", {"x": torch.ones(other, 3)})


@pytest.mark.parametrize("strict", [False, True])
def test_a_guard_finds_a_nested_input(strict, tmp_path):
    class Nested(nn.Module):
        def forward(self, factor, parts):
            x = parts["Left-most"][1]
            return x * (factor if x.shape[0] % 3 else 0)

    inputs = 2, {"Left-most": [torch.ones(2), torch.ones(4)]}
    sizes = None, {"Left-most": [None, {0: Dim.AUTO}]}
    path = tmp_path / "a.pt2"
    torch.export.save(
        program := export(Nested(), inputs, dynamic_shapes=sizes, strict=strict), path
    )
    fixed, free = program.graph_signature.user_inputs[1:]
    assert run(path, {fixed: torch.ones(2), free: torch.ones(5)})["output"].tolist() == [2] * 5
    assert "% 3" in refusal(path, {fixed: torch.ones(2), free: torch.ones(6)})


def test_a_branch_on_checked_data_is_refused(tmp_path):
    def function(self, x):
        torch._check((count := x[0].item()) > 0)
        return x * (2 if count > 0 else 3)

    path = saved(Function(function), torch.tensor([1, 2]), tmp_path)
    assert "depends on data" in refusal(path, {"x": torch.tensor([-1, 2])})


# Damage


@pytest.fixture(scope="module")
def linear():
    return nn.Linear(64, 48)


@pytest.fixture(scope="module")
def original(linear, tmp_path_factory):
    return saved(linear, torch.randn(3, 64), tmp_path_factory.mktemp("linear"), {0: ANY})


INPUT = {"input": torch.ones(2, 64)}


def rewritten(original, folder, change, compression=zipfile.ZIP_STORED, start=0):
    """`change` edits the members, which are named without their folder."""
    with zipfile.ZipFile(original) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(members)
    with open(folder / "changed.pt2", "wb") as file:
        file.seek(start)
        with zipfile.ZipFile(file, "w", compression) as archive:
            for name, data in members.items():
                archive.writestr(f"modèle/{name}", data)
    return folder / "changed.pt2"


def replacing(name, old, new):
    def change(members):
        assert old in members[name]
        members[name] = members[name].replace(old, new)

    return change


PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replacing(PROGRAM, b'"major": 8', b'"major": 9'), "schema version 9."),
        (replacing("archive_version", b"0", b"1"), "archive_version is '1'"),
        (replacing("byteorder", b"little", b"big"), "byteorder is 'big'"),
        (lambda m: m.update({"extra/tensorweld.json": '{"version": 4}'}), "version 4 of tensorw"),
        (replacing(WEIGHTS, b'"use_pickle": false', b'"use_pickle": true'), "'weight' is pickled"),
        (replacing(WEIGHTS, b'"as_int": 0', b'"as_int": 1'), "'weight' does not fit"),
        (replacing(WEIGHTS, b'"dtype": 7', b'"dtype": 6'), "not stored as the f32[48, 64]"),
        (replacing(PROGRAM, b"aten.linear", b"aten.lineal"), "aten.lineal.default"),
        (lambda m: m.pop("data/weights/weight_0"), "weight_0: it is missing"),
        (lambda m: m.pop(PROGRAM), "no models/model.json"),
        (lambda m: m.update({PROGRAM: m[PROGRAM][:900]}), "model.json is not a JSON object"),
        *(
            (replacing(WEIGHTS, b"false", value), "config.json is not a JSON object")
            for value in (b"NaN", b"1e999", b"9" * 20, rb'"\u0000"', rb'"\ud800"', b'"\xff"')
        ),
        (lambda m: m.update({PROGRAM: b"[" * 10**6}), "nested deeper than 64"),
    ],
)
def test_damaged_members(original, change, message, tmp_path):
    assert message in refusal(rewritten(original, tmp_path, change), INPUT)


def test_damaged_bytes(original, linear, tmp_path):
    whole, path = original.read_bytes(), tmp_path / "bad.pt2"

    def flipped(place):
        at = whole.index(place) + 20
        return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]

    at = whole.rindex(b"module/" + PROGRAM.encode()) - 22  # its size, in the directory
    for data, message in [
        (b"", "is empty"),
        (b"version https://git-lfs", "not a ZIP archive"),
        (whole[: len(whole) // 2], "cut short"),
        (whole[:-1], "corrupt"),
        (flipped(linear.weight.detach().numpy().tobytes()), "weight_0: its bytes do not match"),
        (flipped(linear.bias.detach().numpy().tobytes()), "weight_1: its bytes do not match"),
        (flipped(b'"graph_module"'), "corrupt at its member models/model.json"),
        (whole[:at] + (2**30).to_bytes(4, "little") + whole[at + 4 :], "limit of 256 MiB"),
    ]:
        path.write_bytes(data)
        stderr = refusal(path, INPUT)
        assert f"{path}: " in stderr and message in stderr


def reformatted(members):
    members[PROGRAM] = json.dumps(json.loads(members[PROGRAM]), indent=1, sort_keys=True)
    members["data/sample_inputs/model.pt"] = b"this pickle is never read"


@pytest.mark.parametrize(
    "how", [{}, {"compression": zipfile.ZIP_DEFLATED}, {"start": 5 << 30}], ids=str
)
def test_an_archive_that_was_packed_again(original, linear, how, tmp_path):
    check(linear, rewritten(original, tmp_path, reformatted, **how), torch.randn(2, 64), "input")


def test_weights_may_come_from_another_file(original, linear, tmp_path):
    empty = dict.fromkeys(["data/weights/weight_0", "data/weights/weight_1"], b"")
    path = rewritten(original, tmp_path, lambda members: members.update(empty))
    assert "without weights, and no --input file has 'weight'" in refusal(path, INPUT)
    assert command("bench", path, "--runs=1").returncode == 0
    save_file(linear.state_dict(), tmp_path / "weights")
    results = run(path, INPUT, "--input", tmp_path / "weights")
    torch.testing.assert_close(results["output"], linear(INPUT["input"]))


def test_wrong_inputs(original, tmp_path):
    for inputs, message in [
        ({"input": torch.ones(2, 63)}, "input 'input' is f32[2, 63], but the graph takes f32[s"),
        ({"input": torch.ones(64)}, "input 'input' is f32[64]"),
        ({"input": torch.ones(2, 64).half()}, "input 'input' is f16[2, 64]"),
        ({"input": torch.ones(2, dtype=torch.uint16)}, "'input' has the dtype U16"),
        ({"x": torch.ones(2, 64)}, "no input 'x'"),
    ]:
        assert message in refusal(original, inputs)
    save_file(INPUT, tmp_path / "in")
    whole = (tmp_path / "in").read_bytes()
    for data, message in [
        (whole[:-1], "ends before 'input' does"),
        (whole[:20], "ends within its header"),
        (b"\xff" * 8 + whole[8:], "longer than the limit"),
        (whole.replace(b"[2,64]", b"[3,64]"), "bytes that its shape needs"),
        (original.read_bytes(), "not a safetensors file"),
    ]:
        (tmp_path / "in").write_bytes(data)
        done = command("run", original, "--input", tmp_path / "in")
        assert done.returncode == 1 and message in done.stderr


def test_an_output_is_never_half_written(original, tmp_path):
    done, output = try_run(original, {"input": torch.ones(100, 64)})
    assert done.returncode == 0
    (tmp_path / "out").write_text("old")
    words = "run", original, "--input", output.with_suffix(".in"), "--output", tmp_path / "out"
    done = command(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)))
    assert done.returncode == 1 and "File too large" in done.stderr
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "old"
    assert command(*words[:4]).stdout.startswith("output: f32[100, 48] = ")
