"""Timing the C decoder, on files that are exported from the shapes."""

import json
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from tensorweld import ExportedModel
from timing import DECODE_TOKENS, PREFILL_TOKENS

FOLDER = Path("build/bench")
COMMAND = Path(sys.executable).with_name("tensorweld")


def _greedy() -> dict[str, Any]:
    """A new salt keeps a call from reusing the work of the last."""
    return {"do_sample": False, "eos_token_id": [], "cache_salt": str(uuid.uuid4())}


def command(*words: object) -> str:
    line = [str(COMMAND), *map(str, words)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def file_for(name: str) -> Path:
    """Such files are kept, since a large one takes minutes to make."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    return FOLDER / name


def export(model: Any, path: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model.save_pretrained(folder)
        command("export", folder, "-o", path)
    return path


def speeds(model: ExportedModel, prompt: int, tokens: int = DECODE_TOKENS) -> tuple[float, float]:
    """Tokens per second of a prefill, and of the decode that follows it."""
    times = [time.perf_counter()]
    ids = [1 + position % 1000 for position in range(prompt)]
    for _ in model.stream(ids, [1] * prompt, max_new_tokens=1 + tokens, **_greedy()):
        times.append(time.perf_counter())
    return prompt / (times[1] - times[0]), tokens / (times[-1] - times[1])


def short_speeds(model: ExportedModel) -> tuple[float, float]:
    """Of a prefill, and of a decode from one token. As for the peer, each one's second run counts:
    after a pause, memory takes a second to come up to its speed."""
    prefills = [speeds(model, PREFILL_TOKENS, 1)[0] for _ in range(2)]
    decodes = [speeds(model, 1)[1] for _ in range(2)]
    return prefills[-1], decodes[-1]


def batch_speed(model: ExportedModel, batch: int, tokens: int = DECODE_TOKENS) -> float:
    """Tokens per second over all sequences, each of which starts from one token."""
    start = time.perf_counter()
    model.generate([[1 + row] for row in range(batch)], max_new_tokens=tokens, **_greedy())
    return batch * tokens / (time.perf_counter() - start)


def limits() -> dict[str, float]:
    """The machine's, as `bench --profile` measures them."""
    graph = file_for("nothing.tw")
    graph.write_text("tensorweld ir 1\ngraph { input x: f32[1, 1]  y = neg(x)  return y }\n")
    return dict(json.loads(command("bench", graph, "--profile", "--json", "--runs", 1))["limits"])


def memory_speed() -> float:
    """In GB/s."""
    return limits()["read_gb_s"]
