"""Runs the files of this folder through the `tensorweld` command.

A file is one case, or several between lines of `# ----`. Comments in a case direct the test:

    # run: ARGUMENTS     a command line, to which the case's file is appended. A case with none has
                         those of the case before it. Its lines are numbered from its own start.
    # bench: skip        the graph cannot run here
    # bench: last bit    a fusion may move the last bit of an f32; all others must be identical
    # expect: ARGUMENTS  from the first of these on, what the commands print

TENSORWELD_BLESS=1 rewrites the expectations. TENSORWELD_COMMAND names the executable.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parent
COMMAND = Path(os.environ.get("TENSORWELD_COMMAND", FOLDER.parents[1] / "build/test/tensorweld"))
SEPARATOR = "\n# ----\n"
# A rule file without commands is there for a graph beside it.
FILES = sorted(FOLDER.rglob("*.tw")) + sorted(
    path for path in FOLDER.rglob("*.rules") if "# run:" in path.read_text("utf-8")
)


def tensorweld(arguments: list[str], file: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [COMMAND.resolve(), *arguments, file.name],
        cwd=file.parent,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )


def directives(case: str, name: str) -> list[str]:
    return re.findall(rf"^# {name}: (.*)$", case, re.MULTILINE)


def transcript(command: str, result: subprocess.CompletedProcess[str]) -> str:
    lines = re.sub(r'"rewrite_ms": [^,}]+', '"rewrite_ms": ...', result.stdout).splitlines()
    lines += [f"stderr: {line}" for line in result.stderr.splitlines()]
    if result.returncode:
        lines.append(f"exit status {result.returncode}")
    return f"# expect: {command}\n" + "".join(f"#   {line}\n" for line in lines)


def check_round_trip(printed: str, folder: Path) -> None:
    file = folder / "printed.tw"
    file.write_text(printed, "utf-8")
    again = tensorweld(["opt", "--disable", "import", "--print-after", "import"], file)
    assert (again.stdout, again.stderr) == (printed, "")


def check_fused_equals_unfused(options: str, file: Path, tolerance: float) -> None:
    result = tensorweld(["bench", "--runs", "1", "--json", *shlex.split(options)], file)
    assert result.returncode == 0, result.stderr
    assert max(run["difference"] for run in json.loads(result.stdout)["runs"]) <= tolerance


def run_case(case: str, commands: list[str], file: Path) -> str:
    """Returns the expectations that the case would have to end in."""
    file.write_text(case, "utf-8")
    transcripts = ""
    accepted_options = set()
    for command in commands:
        result = tensorweld(shlex.split(command), file)
        transcripts += transcript(command, result)
        if result.returncode:
            continue
        if command.startswith("opt"):
            check_round_trip(result.stdout, file.parent)
        accepted_options.add(re.sub(r"^\w+| --print-after \w+| --json", "", command))
    bench = directives(case, "bench")
    assert bench in ([], ["skip"], ["last bit"])
    if bench != ["skip"]:
        for options in sorted(accepted_options):
            check_fused_equals_unfused(options, file, 2**-22 if bench else 0)
    return transcripts


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(FOLDER)))
def test_ir_file(path: Path, tmp_path: Path) -> None:
    for rules in path.parent.glob("*.rules"):
        shutil.copy(rules, tmp_path)
    expected = path.read_text("utf-8")
    cases = []
    commands: list[str] = []
    for section in expected.split(SEPARATOR):
        case = section.partition("# expect:")[0]
        commands = directives(case, "run") or commands
        assert commands, "the first case needs a '# run:' line"
        cases.append(case + run_case(case, commands, tmp_path / path.name))
    actual = SEPARATOR.join(cases)
    if os.environ.get("TENSORWELD_BLESS") == "1":
        path.write_text(actual, "utf-8")
    else:
        assert actual == expected


def test_families_expand_within_a_limit(tmp_path: Path) -> None:
    file = tmp_path / "large.rules"
    file.write_text(f"table t [{'1,' * 600}]\n" + f"for a in t {{{' ' * 1000}}}\n" * 2, "utf-8")
    result = tensorweld(["opt", "unread.tw", "--rules"], file)
    assert re.search(r"large\.rules:1:\d+: a file's families expand to at most", result.stderr)
