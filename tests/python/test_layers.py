"""scripts/check_layers.py, which `make lint` runs on the project itself."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"
PACKAGE = "python/tensorweld"
SOUND = {
    "include/tensorweld/tensor.h": "",
    "src/base/text.h": '#include "tensorweld/tensor.h"',
    "src/ir/graph.h": '#include "base/text.h"',
    "src/ir/graph.c": '#include "ir/graph.h"\n#include <stdio.h>',
    "src/ir/ops.h": '#include "ir/graph.h"',
    f"{PACKAGE}/__init__.py": "from . import _options\nfrom ._runtime.engine import Engine",
    f"{PACKAGE}/_options.py": "import os",
    f"{PACKAGE}/_fx/text.py": "from .. import _options",
    f"{PACKAGE}/_fx/nodes.py": "from .text import size",
    f"{PACKAGE}/_runtime/engine.py": "from .._fx import nodes",
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


def test_a_sound_tree_passes(tmp_path):
    done = check(tmp_path, SOUND)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"src/base/a.c": '#include "ir/graph.h"'}, "src/base/a includes src/ir/graph"),
        ({"src/kernels/a.c": '#include "../ir/ops.h"'}, "src/kernels/a includes src/ir/ops"),
        ({"src/cli/main.c": "#include <base/text.h>"}, "which src/cli may not use"),
        ({"include/tensorweld/a.h": '#include "base/text.h"'}, "include/tensorweld may not use"),
        ({"src/ir/graph.c": '#include "ir/ops.h"'}, "a circle: src/ir/"),
        ({"src/api/a.c": ""}, "src/api/a is in no layer"),
        ({f"{PACKAGE}/_fx/a.py": "import tensorweld._runtime.engine"}, "_fx.a imports _runtime"),
        ({f"{PACKAGE}/_a.py": "from ._fx import text"}, "_a imports _fx.text"),
        ({f"{PACKAGE}/_fx/a.py": "from .. import Engine"}, "_fx.a imports __init__"),
        ({f"{PACKAGE}/_fx/text.py": "def f():\n    from . import nodes"}, "a circle: _fx."),
        ({f"{PACKAGE}/_other/a.py": ""}, "_other.a is in no layer"),
        ({f"{PACKAGE}/_a{i}.py": "" for i in range(11)}, "13 modules lie flat"),
    ],
)
def test_a_fault_is_named(tmp_path, files, fault):
    done = check(tmp_path, SOUND | files)
    assert done.returncode == 1 and fault in done.stderr
