"""Runs a `llama-bench` program, of llama.cpp or of a fork."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from timing import DECODE_TOKENS

_PROMPT_TIME = re.compile(r"prompt eval time = *([\d.]+) ms / *(\d+) tokens")

# We ask for transparent huge pages. With this, and weights that are not mapped, so does the peer.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class LlamaBench:
    def __init__(self, program: Path, threads: int) -> None:
        self._start = [str(program), "-t", str(threads), "-mmp", "0", "-o", "json"]
        usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        # ik_llama.cpp can repack its weights as it loads them, which may or may not pay.
        self.variants = [["-rtr", "0"], ["-rtr", "1"]] if "-rtr" in usage else [[]]
        self._has_depth = "--n-depth" in usage

    def _run(self, *words: object) -> tuple[list[Any], str]:
        line = [*self._start, *map(str, words)]
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | HUGE_PAGES)
        if done.returncode != 0:
            raise RuntimeError(f"{self._start[0]} failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout[done.stdout.index("[") :]), done.stderr

    def speeds(self, model: Path, variant: list[str], prompt: int) -> tuple[float, float]:
        """Tokens per second of a prefill, and of a decode from an empty cache.

        Each is run twice, since the first run also pays for touching its buffers.
        """
        tests = self._run("-m", model, *variant, "-r", 2, "-p", prompt, "-n", DECODE_TOKENS)[0]
        return tests[0]["samples_ts"][-1], tests[1]["samples_ts"][-1]

    def long_speeds(self, model: Path, variant: list[str], prompt: int) -> tuple[float, float]:
        """The same, with the decode after the prompt. The log may spare a second prefill."""
        if self._has_depth:
            decode = ["-n", DECODE_TOKENS, "-d", prompt]
        else:
            decode = ["-n", 0, "-gp", f"{prompt},{DECODE_TOKENS}", "-v"]
        tests, log = self._run("-m", model, *variant, "-r", 1, "-p", 0, *decode)
        logged = _PROMPT_TIME.search(log)
        if logged and int(logged[2]) == prompt:
            return 1e3 * prompt / float(logged[1]), tests[0]["avg_ts"]
        return self.speeds(model, variant, prompt)[0], tests[0]["avg_ts"]
