"""What commit c18de31 stored still opens whole, and what was written against it still works."""

import json
import os
import re
from pathlib import Path

import pytest
import released
import tensorweld
import torch
from released import FOLDER, unpacked

RECORD = json.loads((FOLDER / "record.json").read_text())
ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("TENSORWELD_BUILD", ROOT / "build" / "test")).resolve()


def lost(old, new):
    return [each for each in old if each not in new]


@pytest.mark.parametrize("scheme", released.SCHEMES)
def test_an_exported_model(scheme, kernel_set, tmp_path):
    got, want = released.answers(unpacked(f"{scheme}.pt2", tmp_path)), RECORD["answers"][scheme]
    logits = [torch.tensor(list(map(float, each["logits"].split()))) for each in (got, want)]
    # Another order of summing may move a bf16 logit by a step or two.
    torch.testing.assert_close(*logits, rtol=0, atol=2**-6 * logits[1].abs().max().item())
    assert (got["tokens"], got["text"]) == (want["tokens"], want["text"])
    assert not lost(want["formed"].items(), got["formed"].items())


@pytest.mark.parametrize("name", released.GRAPHS)
def test_a_graph_and_the_names_in_its_reports(name):
    got, want = released.graph_facts(FOLDER / name), RECORD["graphs"][name]
    assert (got["statements"], got["weight_bytes"]) == (want["statements"], want["weight_bytes"])
    for kind, names in want["names"].items():
        assert not lost(names, got["names"][kind])


def test_its_rules_fuse_as_they_did(tmp_path):
    fired = released.fired_by_its_rules(RECORD["rules"], tmp_path)
    assert not lost(RECORD["fired"].items(), fired.items())


def test_a_c_program_and_the_devices(tmp_path):
    program = released.compiled(FOLDER / "program.c", ROOT / "include", BUILD, tmp_path)
    for device, printed in RECORD["program"].items():
        got = released.output_of(program, unpacked("bf16.pt2", tmp_path), FOLDER / device)
        assert not lost(printed.splitlines(), got.splitlines())


def test_the_c_declarations(tmp_path):
    """A function that is declared again with another type does not compile."""
    members = released.c_declarations(ROOT / "include")["members"]
    for name, old in RECORD["c"]["members"].items():
        assert members[name][: len(old)] == old
    functions = RECORD["c"]["functions"]
    uses = "".join(
        f"(void (*)(void)){re.search(r'(tw_[a-z_]+)[(]', each)[1]}," for each in functions
    )
    (tmp_path / "all.c").write_text(
        f"#include <tensorweld/tensorweld.h>\n{' '.join(functions)}\n"
        f"void (*all[])(void) = {{{uses}}};\n"
        "int main(void) { return TW_MAX_RANK < 8 || TW_NO_TOKEN != -1; }\n"
    )
    released.output_of(released.compiled(tmp_path / "all.c", ROOT / "include", BUILD, tmp_path))


def test_the_python_names_and_signatures():
    names = released.python_names()
    assert not lost(RECORD["python"], names)
    for name, old in RECORD["python"].items():
        new = names[name] or []
        positional = [each for each in old or () if each.startswith("POSITIONAL")]
        assert new[: len(positional)] == positional and not lost(old or (), new), name
        added = lost(new, old) if old is not None else []
        assert all("=" in each or each.startswith("VAR") for each in added), name


def test_the_operators_schemas():
    schemas = {(each.name, each.overload_name): each for each in released.schemas()}
    for old in map(torch._C.parse_schema, RECORD["schemas"]):
        assert schemas[old.name, old.overload_name].is_backward_compatible_with(old), old


def test_the_options_and_the_names_of_passes():
    for options in [*released.OPTIONS, dict(disable=RECORD["passes"])]:
        tensorweld.compile(torch.neg, **options)


@pytest.mark.parametrize("name", RECORD["flags"])
def test_the_flags(name):
    assert not lost(RECORD["flags"][name], released.flags(name))
