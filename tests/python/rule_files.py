"""The rules of a file, with its families expanded apart from the parser in C."""

import re
import textwrap
from pathlib import Path
from string import Template

BUILT_IN_TABLES = {
    "quantised_linears": "static_quant_linear, static_quant_linear_int4, fp8_linear, mxfp4_linear, "
    "int5_linear, int6_linear, normal4_linear, iq4_nl_linear, fp4_linear"
}
CELL = r'"[^"]*"|[\w.]+'
FAMILY = re.compile(r"^for (.*?) in (?:(\w+)|\[(.*?)\]) {\n(.*?)^}\n", re.M | re.S)


def expanded(path: Path) -> str:
    text = path.read_text()
    tables = BUILT_IN_TABLES | dict(re.findall(r"^table (\w+) \[(.*?)^\]", text, re.M | re.S))

    def members(family: re.Match[str]) -> str:
        names, body = family[1].split(", "), Template(textwrap.dedent(family[4]))
        cells = [cell.strip('"') for cell in re.findall(CELL, family[3] or tables[family[2]])]
        rows = (cells[at : at + len(names)] for at in range(0, len(cells), len(names)))
        return "".join(body.substitute(dict(zip(names, row, strict=True))) for row in rows)

    return FAMILY.sub(members, text)


def rules_of(path: Path) -> dict[str, str]:
    """Each rule's text, with its examples, by its name and in the file's order."""
    text = expanded(path)
    found = re.findall(r"^(rule (\S+) .*?^}\n(?:example {\n.*?^}\n)*)", text, re.M | re.S)
    rules = {name: rule for rule, name in found}
    for name, graph in re.findall(r"^example (\S+) ({\n.*?^}\n)", text, re.M | re.S):
        rules[name] += f"example {graph}"
    return rules
