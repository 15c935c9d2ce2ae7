"""Describes the installed tensorweld. Run as a script, it writes tests/released: see the README."""

import dataclasses
import inspect
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorweld
import torch

FOLDER = Path(__file__).parents[1] / "released"
SCHEMES = ("bf16", "w8a8", "w4a8")
GRAPHS = ("primitive.tw", "fused.tw")
DEVICES = ("h100.device", "host.device")
PROMPT = [5, 6, 7, 30, 11]

OPTIONS = [
    dict(threads=2, compact_weights=False, disable=["elementwise"], compile_ranges="1-512,513-"),
    dict(fuse=False, enable_rms_norm=False, enable_add_rms_norm=False, fuse_qknorm_rope=False),
    dict(fuse_muls_add=False, fuse_norm_quant=False, enable_rms_norm_quant=False),
    dict(quantize="w4a8", group_size=32, activation_scales="tensor", asymmetric=True),
    dict(quantize="w8a8", quantize_head="w8a16", quantize_skip=["down_proj"], head_name="head"),
    *(
        dict(quantize=name)
        for name in ("w8a16", "w8a8_static", "fp8", "w4a16", "mxfp4", "mxfp4a16")
    ),
    dict(tp=2, threads=2, timeout=5, shared_memory=False, moe=True, device="a100-80gb"),
    dict(enable_sp=False, fuse_allreduce_rms=False, enable_matmul_allreduce="auto", device="h200"),
    dict(sp_threshold=8, allreduce_rms_threshold="never", matmul_allreduce_threshold=4),
    *(dict(device=name) for name in ("atlas-a2-376t", "atlas-a3-752t", "generic-cpu", "h100-80gb")),
    dict(dialect="tensorweld"),
]


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command(*words):
    return output_of(sys.executable, "-m", "tensorweld", *words)


def unpacked(name, folder):
    (folder / name).write_bytes(lzma.decompress((FOLDER / f"{name}.xz").read_bytes()))
    return folder / name


# Files


def answers(path):
    model = tensorweld.load(path, threads=1)
    return dict(
        logits=" ".join(f"{score:.4g}" for score in model.logits(PROMPT)),
        tokens=model.generate(PROMPT, max_new_tokens=6),
        text=model.generate([dict(role="user", content="w5 w6")], max_new_tokens=4),
        formed=dict(model.report().formed),
    )


def graph_facts(path):
    report = json.loads(command("explain", path, "--json"))
    estimate = json.loads(command("estimate", path, "--device=h100-80gb", "--json"))
    columns = command("estimate", path, "--device=h100-80gb", "--csv").splitlines()[0]
    return dict(
        names=dict(
            report=list(report),
            formed=list(report["formed"]),
            fired=list(report["fired"]),
            estimate=list(estimate),
            columns=columns.split(","),
        ),
        weight_bytes=estimate["weight_bytes"],
        statements=statements(command("opt", path, "--print-after", "import")),
    )


def fired_by_its_rules(names, folder):
    """With the built-in rules of those names switched off."""
    flags = "--rules", unpacked("builtin.rules", folder), "--disable", ",".join(names)
    return json.loads(command("explain", FOLDER / "primitive.tw", "--json", *flags))["fired"]


def statements(text):
    return len(re.findall(r"^ +\S", text, re.MULTILINE))


# Interfaces


def compiled(source, include, build, folder):
    program = folder / "program"
    flags = "-Wall", "-Wextra", "-Werror", f"-I{include}", f"-L{build}", f"-Wl,-rpath,{build}"
    output_of(os.environ.get("CC", "cc"), source, *flags, "-ltensorweld", "-o", program)
    return program


def c_declarations(include):
    """The prototypes, and the members of each struct and enumeration in their order."""
    text = "".join(path.read_text() for path in sorted(include.glob("tensorweld/*.h")))
    text = " ".join(re.sub(r"(?ms)/\*.*?\*/|^#[^\n]*", " ", text).split())
    members = {
        name: re.findall(r" ([^;]+);" if kind == "struct" else r"\w+", body)
        for kind, name, body in re.findall(r"typedef (struct|enum) (\w+) \{(.*?)\}", text)
    }
    return dict(functions=re.findall(r"TW_API ([^;]*;)", text), members=members)


def parameters(function):
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={each.default}")
        for each in inspect.signature(function).parameters.values()
    ]


def python_names():
    """Each public name, with its parameters if it is a function. A dataclass has its fields."""
    found = {}
    for name in tensorweld.__all__:
        value = getattr(tensorweld, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if dataclasses.is_dataclass(value):
            fields = [each.name for each in dataclasses.fields(value) if each.name[0] != "_"]
            found |= {f"{name}.{field}": None for field in fields}
        elif name in ("PassManager", "Estimator"):
            found[name] = parameters(value)
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            if key[0] != "_" or key == "__call__":
                found[f"{name}.{key}"] = parameters(member) if inspect.isfunction(member) else None
    return found


def schemas():
    return [each for each in torch._C._jit_get_all_schemas() if each.name[:12] == "tensorweld::"]


def flags(name):
    return sorted(set(re.findall(r"--[a-z][a-z-]+", command(name, "--help"))))


# Recording


def export_models(folder):
    from exporting import save_with_tokenizer, small

    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1)
    model = small("llama", torch.bfloat16, **sizes, vocab_size=48, initializer_range=0.2)
    source = save_with_tokenizer(model, folder / "source")
    for scheme in SCHEMES:
        path = folder / f"{scheme}.pt2"
        command("export", source, "-o", path, *(["--quantize", scheme] if scheme != "bf16" else []))
        (FOLDER / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes(), preset=9))


def record(checkout, build, folder):
    export_models(folder)
    primitive = command("opt", folder / "bf16.pt2", "--print-after", "import")
    (FOLDER / "primitive.tw").write_text(primitive)
    (FOLDER / "fused.tw").write_text(command("opt", folder / "w4a8.pt2"))
    shutil.copy(checkout / "devices/h100-80gb.device", FOLDER / "h100.device")
    command("calibrate", "--output", FOLDER / "host.device")
    rules = "".join(path.read_text() for path in sorted(checkout.glob("rules/*.rules")))
    renamed = re.sub(r"(?m)^rule ", "rule old_", rules.replace("tensorweld rules 1\n", ""))
    (FOLDER / "builtin.rules.xz").write_bytes(
        lzma.compress(f"tensorweld rules 1\n{renamed}".encode())
    )
    for options in OPTIONS:
        tensorweld.compile(torch.neg, **options)
    program = compiled(FOLDER / "program.c", checkout / "include", build, folder)
    passes = (checkout / "docs/options.md").read_text().partition("## Passes")[2]
    passes = " ".join(re.findall(r"(?m)^\| (`.*?) \|", passes))
    found = dict(
        answers={scheme: answers(folder / f"{scheme}.pt2") for scheme in SCHEMES},
        graphs={name: graph_facts(FOLDER / name) for name in GRAPHS},
        program={name: output_of(program, folder / "bf16.pt2", FOLDER / name) for name in DEVICES},
        passes=re.findall(r"`(.*?)`", passes),
        rules=(names := re.findall(r"(?m)^rule (\S+)", rules)),
        fired=fired_by_its_rules(names, folder),
        c=c_declarations(checkout / "include"),
        python=python_names(),
        schemas=sorted(map(str, schemas())),
        flags={name: flags(name) for name in re.findall(r"(?m)^  (\w+) ", command("--help"))},
    )
    (FOLDER / "record.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(*(Path(word).resolve() for word in sys.argv[1:]), Path(temporary))
