"""The installed C library, and the example that decodes with it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exporting import COMMAND, command

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "decode"
BUILD = Path(os.environ.get("TENSORWELD_BUILD", ROOT / "build" / "test"))
CC = os.environ.get("CC", "cc")


def output_of(*words, **variables):
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and then moved, as packages are."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libtensorweld.a")).parent


@pytest.fixture(scope="module")
def check_decodes(small_decoder, decoder_file):
    wanted = small_decoder.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8)[0, 3:].tolist()

    def check(program, **variables):
        printed = output_of(program, decoder_file, "8", "5", "6", "7", **variables)
        assert list(map(int, printed.split())) == wanted

    return check


def test_the_example_builds_through_pkg_config(libraries, check_decodes, tmp_path):
    def flags(*words):
        where = str(libraries / "pkgconfig")
        return shlex.split(output_of("pkg-config", *words, "tensorweld", PKG_CONFIG_PATH=where))

    compile_it = CC, "-Wall", "-Wextra", "-Werror", EXAMPLE / "decode.c", "-o", tmp_path / "decode"
    output_of(*compile_it, *flags("--cflags", "--libs"))
    check_decodes(tmp_path / "decode", LD_LIBRARY_PATH=str(libraries))
    static = flags("--cflags", "--libs", "--static")
    static[static.index("-ltensorweld")] = "-l:libtensorweld.a"
    output_of(*compile_it, *static)
    check_decodes(tmp_path / "decode")


def test_the_example_builds_through_cmake(prefix, check_decodes, tmp_path):
    output_of("cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    check_decodes(tmp_path / "decode")
    check_decodes(tmp_path / "decode_static")


def test_the_example_beside_the_command(check_decodes):
    """Under `make test`, this is the build with sanitizers."""
    beside = Path(COMMAND).with_name("decode")
    check_decodes(beside if beside.exists() else BUILD / "decode")


def test_exactly_the_public_functions_are_exported(prefix, libraries):
    headers = "".join(path.read_text() for path in (prefix / "include/tensorweld").glob("*.h"))
    public = set(re.findall(r"^TW_API [^(]*?(tw_\w+)\(", headers, re.MULTILINE))
    for flag, name in (("--dynamic", "libtensorweld.so"), ("--extern-only", "libtensorweld.a")):
        lines = output_of("nm", flag, "--defined-only", libraries / name).splitlines()
        assert {line.split()[2] for line in lines if len(line.split()) == 3} == public


def test_each_header_stands_alone_in_strict_c(prefix):
    headers = sorted((prefix / "include/tensorweld").glob("*.h"))
    strict = "-std=c11", "-pedantic-errors", "-fsyntax-only", f"-I{prefix}/include"
    output_of(CC, *strict, "-x", "c", *headers)
    umbrella = output_of(
        CC, *strict[:1], strict[3], "-M", prefix / "include/tensorweld/tensorweld.h"
    )
    assert all(str(header) in umbrella for header in headers)


def test_the_manual_has_every_command_and_flag(prefix):
    manual = (prefix / "share/man/man1/tensorweld.1").read_text().replace("\\-", "-")
    names = re.findall(r"^  (\w+) ", command("--help").stdout, re.MULTILINE)
    assert {"run", "bench", "export", "generate"} <= set(names)
    script = Path(sys.executable).with_name("tensorweld")
    for name in names:
        text = output_of(script, name, "--help")
        assert f".SS {name}\n" in manual and f"  tensorweld {name} " in text.partition("example")[2]
        assert [f for f in re.findall(r"--[a-z][a-z-]+", text) if f not in manual] == []
