"""Makes every table of a page anew, in one run, by the commands that the page holds.

A comment `<!-- measure: SCRIPT ARGUMENTS -->` stands before each table. The script is one of this
folder, and `$NAME` in its arguments is an environment variable. The page is written only once all
have succeeded, so its figures are always of one run.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

_TABLE = re.compile(r"^(<!-- measure: (.*) -->\n)(?:\n?\|.*\n)*", re.MULTILINE)


def command_for(line: str) -> list[str]:
    script, *words = (Template(word).substitute(os.environ) for word in shlex.split(line))
    return [sys.executable, str(Path(__file__).with_name(script)), *words]


def measured(found: re.Match[str]) -> str:
    print(found[2], file=sys.stderr)
    output = subprocess.check_output(command_for(found[2]), text=True)
    rows = [line for line in output.splitlines(keepends=True) if line.startswith("|")]
    if not rows:
        sys.exit(f"{found[2]} printed no table")
    return f"{found[1]}\n{''.join(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page
    text = page.read_text("utf-8")
    try:
        for _, line in _TABLE.findall(text):
            command_for(line)
    except KeyError as name:
        parser.error(f"set the environment variable {name}: {page} says what it is")
    page.write_text(_TABLE.sub(measured, text), "utf-8")


if __name__ == "__main__":
    main()
