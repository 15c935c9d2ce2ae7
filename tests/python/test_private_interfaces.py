"""PyTorch's private interfaces change between its versions, so one module has all our uses."""

import re
from pathlib import Path

import pytest
import tensorweld

# Operators are public, whatever their names.
PRIVATE = re.compile(
    r"\btorch(?!\.ops\b)(\.[a-z]\w*)*\._(?!_)"
    r"|^\s*from torch\S* import (.*[ (])?_(?!_)"
    r"|\._(schema|erased|cdata|version|base|is_view|get_backend|resolve_process_group)\b"
    r"|\.node\.(_?expr|hint)\b"
)


@pytest.mark.parametrize(
    "line",
    [
        "from torch._ops import OpOverload",
        "from torch.utils import _pytree as pytree",
        "torch.compiler._compile_session_context()",
        "operator._schema.arguments",
        "size.node.expr",
    ],
)
def test_a_private_use_is_noticed(line):
    assert PRIVATE.search(line)


def test_only_one_module_has_any():
    paths = [p for p in Path(tensorweld.__file__).parent.rglob("*.py") if p.name != "_torch.py"]
    lines = [(path.name, line) for path in paths for line in path.read_text("utf-8").splitlines()]
    assert len(paths) > 20 and not [each for each in lines if PRIVATE.search(each[1])]
