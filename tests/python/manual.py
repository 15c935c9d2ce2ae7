"""Runs the code blocks of a page of the manual, from top to bottom.

A `sh` block is one bash script. The `python` blocks of a page share their variables. Blocks in
other languages are not run. A `text` block that directly follows one of the two is its output:
those lines must appear in that order, and `...` stands for anything.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

BLOCK = re.compile(
    r"^(?P<skip><!-- not run: .+ -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```\n"
    r"(?:\n```text\n(?P<output>(?s:.*?))^```\n)?",
    re.MULTILINE,
)

# These would build, install and test again. For make, the targets must at least exist.
STAND_INS = """
make() { command make -n -C "$ROOT" "$@" >/dev/null; }
pip() { :; }
.ci/run() { test -x "$ROOT/.ci/run"; }
"""


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    output: str
    line: int  # of the opening fence


def blocks(page):
    text = page.read_text("utf-8")
    return [
        Block(m["language"], m["code"], m["output"] or "", text.count("\n", 0, m.start("code")))
        for m in BLOCK.finditer(text)
        if m["language"] in ("sh", "python") and not m["skip"]
    ]


def run_shell(block):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", STAND_INS + block.code],
        env=os.environ | {"PATH": path, "ROOT": str(ROOT), "MAKEFLAGS": ""},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert done.returncode == 0, f"{block.code}exited with {done.returncode}:\n{done.stdout}"
    return done.stdout


def run_python(block, page, variables):
    """The code keeps its line numbers, so that a traceback points into the page."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile("\n" * block.line + block.code, page, "exec"), variables)
    return printed.getvalue()


def first_missing(shown, printed):
    """The first line of `shown` that `printed` lacks, in order; or None."""
    rest = (line.rstrip() for line in printed.splitlines())
    for line in filter(None, shown.splitlines()):
        pattern = ".*".join(map(re.escape, line.split("...")))
        if line != "..." and not any(re.fullmatch(pattern, each) for each in rest):
            return line
    return None


def run(page):
    """Runs in the current folder. Returns all that was printed, and the page's variables."""
    variables, transcript = {"__name__": "__main__"}, ""
    for block in blocks(page):
        is_shell = block.language == "sh"
        printed = run_shell(block) if is_shell else run_python(block, page, variables)
        missing = first_missing(block.output, printed)
        assert missing is None, f"{page}:{block.line} shows\n{missing}\nbut printed\n{printed}"
        transcript += printed
    return transcript, variables
