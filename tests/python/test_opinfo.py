"""Each imported operator, on PyTorch's own samples: it is right, falls back, or is refused.

`make test` runs a slice. `make test-operators` sets TENSORWELD_SWEEP, to a seed, and runs it all.
"""

import json
import os
import random
import re
import zipfile

import opinfo
import pytest
import torch
from exporting import command, try_run
from opinfo import DTYPES, IN_PLACE, aten, packet_of
from safetensors.torch import load_file
from torch import fx

SWEEP = os.environ.get("TENSORWELD_SWEEP")
PACKETS, OTHERS = opinfo.imported()

# All other operators must give PyTorch's bits, but for a sum with `alpha`: PyTorch rounds its
# product in the last elements of a row only.
APPROXIMATED = """exp exp2 expm1 log log1p log2 log10 sin cos tan tanh erf erfinv sigmoid silu pow
    rsqrt sqrt elu softplus glu log_sigmoid log_sigmoid_forward mish"""
SUMMED = """sum mean cumsum softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp var
    std linalg_vector_norm layer_norm native_layer_norm rms_norm _fused_rms_norm batch_norm gelu
    _native_batch_norm_legit_no_training dot mv mm bmm matmul einsum linear addmm baddbmm conv1d
    convolution scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _grouped_mm"""
UNDEFINED = "empty empty_like new_empty"

# The first is tried as a form of copy. The second imports only what is made from reals.
ONLY_IN_CONTEXT = {aten.copy_.default, aten.view_as_real.default}


def is_among(case, packets):
    packet = packet_of(case.overload)
    return (packet.removesuffix("_") if case.form == IN_PLACE else packet) in packets.split()


def compare(case, got, want):
    floats = [x for x in (want, *case.args) if torch.is_tensor(x) and x.is_floating_point()]
    rtol = atol = 0
    if is_among(case, "gelu"):  # PyTorch gives infinity or NaN for infinity, by the tensor's size
        got, want = (x.masked_fill(case.args[0] == torch.inf, 0) for x in (got, want))
    if is_among(case, UNDEFINED):
        got, want = got.zero_(), want.zero_()
    elif want.is_floating_point() and is_among(case, APPROXIMATED):
        rtol = torch.finfo(want.dtype).eps * (4 if want.dtype == torch.float32 else 1)
        atol = torch.finfo(want.dtype).tiny
    elif want.is_floating_point() and (is_among(case, SUMMED) or "alpha" in case.kwargs):
        rtol = max(torch.finfo(want.dtype).eps * 2, 1e-5)
        sizes = [x.nan_to_num(0, 0, 0).abs().max().item() for x in floats if x.numel()]
        atol = rtol * max(sizes, default=0)
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def faults(cases, outputs):
    outputs, found = iter(outputs), []
    for case in cases:
        pairs = [(next(outputs), want) for want in case.wanted]
        try:
            for got, want in pairs:
                compare(case, got, want)
        except AssertionError as error:
            found.append(f"{case}: {' '.join(str(error).split())}")
    return found


def module_of(cases):
    """One graph for them all, and its inputs."""
    graph, inputs, outputs = fx.Graph(), [], []
    start = graph.call_function(tuple)

    def give(tensor):
        inputs.append(tensor)
        with graph.inserting_before(start):
            return graph.placeholder(f"x{len(inputs) - 1}")

    for case in cases:
        outputs += case.play(lambda f, *args, **kwargs: graph.call_function(f, args, kwargs), give)
    graph.erase_node(start)
    graph.output(tuple(outputs))
    return fx.GraphModule({}, graph), tuple(inputs)


def halves(attempt, cases):
    """PyTorch cannot trace every call that it can run. Those that it cannot are left out."""
    try:
        return [(cases, attempt(cases))] if cases else []
    except Untraceable:
        middle = len(cases) // 2
        return halves(attempt, cases[:middle]) + halves(attempt, cases[middle:]) if middle else []


class Untraceable(Exception):
    pass


# By torch.compile


def compiled_outputs(cases, dynamic):
    module, inputs = module_of(cases)
    torch.compiler.reset()
    with torch.no_grad():
        try:
            return torch.compile(module, backend="tensorweld", fullgraph=True, dynamic=dynamic)(
                *inputs
            )
        except torch._dynamo.exc.TorchDynamoException as error:
            raise Untraceable from error  # our backend compiles only once it is called


def faults_by_compile(cases, dynamic=False):
    batches = halves(lambda some: compiled_outputs(some, dynamic), cases)
    return [f"compiled {fault}" for batch in batches for fault in faults(*batch)]


# By a .pt2 file


def save(cases, path, dynamic):
    """Each node's source line is the number of its case, so that refusals name that."""
    module, inputs = module_of(cases)
    sizes = [[torch.export.Dim.AUTO] * x.dim() for x in inputs] if dynamic else None
    try:
        program = torch.export.export(module, inputs, dynamic_shapes=sizes)
        outputs = iter(program.graph.output_node().args[0])
        lasts, number = [[next(outputs) for _ in case.wanted][-1] for case in cases], 0
        for node in program.graph.nodes:
            if node.op == "call_function":
                node.meta["stack_trace"] = f'File "case", line {number}'
                number += node is lasts[number]
        program.example_inputs = None
        torch.export.save(program, path)
    except Exception as error:
        raise Untraceable from error
    return {f"x{i}": x for i, x in enumerate(inputs)}


def leave_out(path, cases, refused):
    """Takes cases out of the file, which is far quicker than exporting the others again."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in members if name.endswith("models/model.json"))
    program = json.loads(members[name])
    graph, signature = (program["graph_module"][key] for key in ("graph", "signature"))
    graph["nodes"] = [
        node
        for node in graph["nodes"]
        if int(node["metadata"]["stack_trace"].split()[-1]) not in refused
    ]
    numbers = [number for number, case in enumerate(cases) for _ in case.wanted]
    for number, spec in zip(numbers, signature["output_specs"], strict=True):
        if number in refused:
            spec["user_output"]["arg"] = {"as_int": 0}
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in (members | {name: json.dumps(program)}).items():
            archive.writestr(member, data)


def cases_named(text):
    return set(map(int, re.findall(r"case:(\d+)", text)))


def run_file(cases, path, dynamic):
    """The cases that are not refused, and their outputs."""
    inputs, refused = save(cases, path, dynamic), set()
    while True:
        done = command("opt", path, "--print-after", "import")
        foreign = re.findall(r"\w\.\w+\(.*", done.stdout)
        if done.returncode == 0 and not foreign:
            done, output = try_run(path, inputs, "--threads=1")
            if done.returncode == 0:
                break
        assert done.returncode in (0, 1) and "Sanitizer" not in done.stderr, done.stderr
        named = cases_named("".join([done.stderr, *foreign]))
        assert named - refused, done.stderr
        refused |= named
        leave_out(path, cases, refused)
    results = load_file(output)
    kept = [number not in refused for number, case in enumerate(cases) for _ in case.wanted]
    outputs = [results[f"output.{i}"].clone() for i, is_kept in enumerate(kept) if is_kept]
    return [case for number, case in enumerate(cases) if number not in refused], outputs


def faults_by_file(cases, folder, dynamic=False):
    """Also gives the cases that ran."""
    batches = halves(lambda some: run_file(some, folder / "cases.pt2", dynamic), cases)
    found = [f"exported {fault}" for _, batch in batches for fault in faults(*batch)]
    return found, [case for _, (ran, _) in batches for case in ran]


# The tests


def seed(*parts):
    random.seed(repr(parts))
    torch.manual_seed(random.getrandbits(32))


def some_of(cases, count):
    return random.sample(cases, min(count, len(cases)))


@pytest.mark.skipif(not SWEEP, reason="make test-operators runs it")
@pytest.mark.parametrize("packet", PACKETS if SWEEP else ["all"])
def test_an_operator(packet, tmp_path):
    seed(SWEEP, packet)
    cases = opinfo.cases(packet, DTYPES[:1], 12) + opinfo.cases(packet, DTYPES[1:], 1)
    found, ran = faults_by_file(cases, tmp_path)
    found += faults_by_file(some_of(cases, 2), tmp_path, dynamic=True)[0]
    found += faults_by_compile(some_of(cases, 12))
    print(f"{packet}: {len(ran)} of {len(cases)} cases ran from a file")
    assert not found, "\n".join(found)
    untried = set(PACKETS[packet]) - {case.overload for case in ran}
    assert not {overload for overload in untried if overload.namespace == "aten"} - ONLY_IN_CONTEXT


def test_a_slice_of_the_operators(tmp_path):
    seed("slice")
    packets = ["log2", "logical_and", "clamp", "squeeze", *random.sample(sorted(PACKETS), 12)]
    dtypes = [torch.float32, torch.bfloat16, torch.int32]
    cases = [case for each in packets for case in some_of(opinfo.cases(each, dtypes, 2), 8)]
    found, ran = faults_by_file(cases, tmp_path)
    assert not found + faults_by_compile(some_of(cases, 32))
    assert len(ran) > len(cases) / 2


def test_every_other_imported_name_is_accounted_for():
    """These are in no namespace of ATen's, or exist only in place, and have tests of their own."""
    spaces = ("_c10d_functional.", "tensorweld.", "transformers.")
    assert {name for name in OTHERS if not name.startswith(spaces)} <= {"requires_grad"}
