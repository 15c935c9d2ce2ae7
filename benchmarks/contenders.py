"""A real model in each engine's quantised forms: their files, sizes, accuracy and speed."""

import difflib
import functools
import inspect
import json
import shutil
import statistics
import subprocess
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import tensorweld
import tokenizers
import torch
from exported import command, file_for, short_speeds, speeds
from gguf_files import write_gguf
from llama_accuracy import Perplexity, run
from llama_bench import LlamaBench
from shapes import build
from tensorweld._compare.accuracy import WINDOW, accuracies, last_logits, token_windows
from timing import DECODE_TOKENS, PREFILL_TOKENS
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

Speeds = tuple[float, float]  # of prefill and of decode

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_REFERENCE = "\n".join(topics.values())
TEXTS = {"prose": _REFERENCE, "code": inspect.getsource(difflib.SequenceMatcher)}
# Of the same two kinds, which is in the peer's favour.
_IMPORTANCE_TEXT = _REFERENCE[-32000:] + inspect.getsource(statistics)[-12000:]


def shape_folder(shape: str) -> str:
    """The peers need a tokenizer, so the real model's is filled up to the shape's vocabulary."""
    folder = file_for(shape).resolve()
    if not (folder / "tokenizer.json").exists():
        model, real = build(shape), PreTrainedTokenizerFast.from_pretrained(REAL)
        definition = json.loads(real.backend_tokenizer.to_str())
        words = definition["model"]["vocab"]
        words |= {f"Ġword{n}": n for n in range(len(words), model.config.vocab_size)}
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(
            tokenizer_object=backend, **real.special_tokens_map
        ).save_pretrained(folder)
    return str(folder)


class Replay:
    """A model that gives stored logits, for the second half of each of its windows."""

    def __init__(self, windows: torch.Tensor, halves: torch.Tensor) -> None:
        self._halves = {
            tuple(ids.tolist()): half for ids, half in zip(windows, halves, strict=True)
        }

    def forward(self, input_ids: torch.Tensor) -> Any:
        return SimpleNamespace(logits=self._halves[tuple(input_ids[0].tolist())][None])

    __call__ = forward


class Model:
    """What all contenders start from. Files are kept, and are not made again."""

    def __init__(self, name: str, llama_bin: Path, window_count: int) -> None:
        self.name, self.llama_bin = name, llama_bin.resolve()
        # It keeps to tokenizer.json, as llama.cpp does, so both get the same tokens.
        self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(name)
        self.windows = {
            kind: token_windows(self._tokenizer, text, window_count) for kind, text in TEXTS.items()
        }

    def file(self, name: str, make: Callable[[Path], object]) -> Path:
        path = file_for(f"{self.name.rpartition('/')[2]}-{name}").resolve()
        if not path.exists():
            partial = path.with_name(f"partial-{path.name}")
            make(partial)
            partial.rename(path)
        return path

    def _floats(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)

    def exact(self, kind: str) -> Replay:
        def write(path: Path) -> None:
            model = self._floats()
            torch.save(torch.stack([last_logits(model, w, WINDOW // 2) for w in windows]), path)

        windows = self.windows[kind]
        return Replay(windows, torch.load(self.file(f"{kind}-{len(windows)}.pt", write), mmap=True))

    @functools.cached_property
    def gguf_floats(self) -> Path:
        return self.file(
            "F32.gguf", lambda p: write_gguf(self._floats(), "F32", p, self._tokenizer)
        )

    @functools.cache  # noqa: B019  (a model lives as long as the run)
    def perplexity(self, kind: str) -> Perplexity:
        ids = self.windows[kind].flatten().tolist()
        folder = self.file(f"{kind}-{len(ids)}", Path.mkdir)
        text = self._tokenizer.decode(ids + ids[: WINDOW // 2])  # the end may be split otherwise
        return Perplexity(self.llama_bin / "llama-perplexity", self.gguf_floats, text, folder)

    def gguf(self, file_type: str) -> Path:
        def write_importance(path: Path) -> None:
            text = self.file("importance.txt", lambda p: p.write_text(_IMPORTANCE_TEXT))
            threads = torch.get_num_threads()
            flags = ["-m", self.gguf("Q8_0"), "-f", text, "-o", path, "-c", WINDOW, "-t", threads]
            run(self.llama_bin / "llama-imatrix", *flags, "--no-ppl", folder=path.parent)

        def write(path: Path) -> None:
            is_narrow = file_type not in ("Q8_0", "BF16")
            flags = ["--imatrix", self.file("importance", write_importance)] if is_narrow else []
            words = [*flags, self.gguf_floats, path, file_type]
            run(self.llama_bin / "llama-quantize", *words, folder=path.parent)

        return self.file(f"{file_type}.gguf", write)


def model_of_shape(shape: str, llama_bin: Path) -> Model:
    """The smallest has its real weights."""
    return Model(REAL if shape == "smollm2-135m" else shape_folder(shape), llama_bin, 1)


class Contender(ABC):
    engine: str

    def __init__(self, model: Model, setting: str) -> None:
        self.model, self.setting = model, setting

    @abstractmethod
    def weight_bytes(self) -> int:
        """In its file, without the tokenizer and the graph."""

    @abstractmethod
    def divergence(self, kind: str) -> float: ...

    @abstractmethod
    def speeds(self) -> list[Speeds]:
        """One for each of the engine's variants."""

    def _divergence_of(self, model: Any, kind: str) -> float:
        return accuracies([model], self.model.exact(kind), self.model.windows[kind])[0].kl


class Ours(Contender):
    """A scheme, or one of the peer's files."""

    engine = "tensorweld"

    @property
    def _is_scheme(self) -> bool:
        return self.setting.islower()

    @property
    def _source(self) -> str:
        return self.model.name if self._is_scheme else str(self.model.gguf(self.setting))

    @property
    def file(self) -> Path:
        flags = ["--quantize", self.setting] if self.setting in ("int8", "int4") else []
        return self.model.file(
            f"{self.setting}.pt2", lambda path: command("export", self._source, "-o", path, *flags)
        )

    def weight_bytes(self) -> int:
        with zipfile.ZipFile(self.file) as archive:
            return sum(each.file_size for each in archive.infolist() if "/data/" in each.filename)

    @functools.cached_property
    def _compiled(self) -> Any:
        scheme = self.setting if self._is_scheme else None
        return tensorweld.from_pretrained(self._source, quantize=scheme)

    def divergence(self, kind: str) -> float:
        return self._divergence_of(self._compiled, kind)

    def load(self, **options: Any) -> tensorweld.ExportedModel:
        model: tensorweld.ExportedModel = tensorweld.load(
            self.file, threads=torch.get_num_threads(), **options
        )
        speeds(model, 2, 1)  # packs the weights
        return model

    @functools.cached_property
    def _loaded(self) -> tensorweld.ExportedModel:
        return self.load()

    def speeds(self) -> list[Speeds]:
        return [short_speeds(self._loaded)]


class Llama(Contender):
    engine = "ik_llama.cpp"

    def weight_bytes(self) -> int:
        """The reader knows none of the fork's own types, but the floats have the same header."""
        header = int(gguf.GGUFReader(self.model.gguf_floats).data_offset)
        return self.model.gguf(self.setting).stat().st_size - header

    def divergence(self, kind: str) -> float:
        return self.model.perplexity(kind).accuracy(self.model.gguf(self.setting))[0]

    def speeds(self) -> list[Speeds]:
        bench = LlamaBench(self.model.llama_bin / "llama-bench", torch.get_num_threads())
        file = self.model.gguf(self.setting)
        return [bench.speeds(file, variant, PREFILL_TOKENS) for variant in bench.variants]


class OpenVino(Contender):
    engine = "OpenVINO"

    def __init__(self, model: Model, setting: str, programs: Path) -> None:
        super().__init__(model, setting)
        self._programs = programs.absolute()

    @property
    def _folder(self) -> Path:
        def export(path: Path) -> None:
            shutil.rmtree(path, ignore_errors=True)
            flags = ["--weight-format", self.setting, "--task", "text-generation-with-past"]
            flags += ["--group-size", "64"] if self.setting == "int4" else []
            words = ["export", "openvino", "-m", self.model.name, *flags, path]
            run(self._programs / "optimum-cli", *words, folder=path.parent)

        return self.model.file(f"openvino-{self.setting}", export)

    def _call(self, work: str, *words: object) -> str:
        script = Path(__file__).with_name("openvino_side.py")
        line = [self._programs / "python", script, work, self._folder, torch.get_num_threads()]
        return subprocess.check_output(list(map(str, [*line, *words])), text=True)

    def weight_bytes(self) -> int:
        return (self._folder / "openvino_model.bin").stat().st_size

    def divergence(self, kind: str) -> float:
        windows, given, out = self.model.windows[kind], file_for("ids.npy"), file_for("logits.npy")
        np.save(given, windows.numpy())
        self._call("logits", given, out)
        return self._divergence_of(Replay(windows, torch.from_numpy(np.load(out))), kind)

    def speeds(self) -> list[Speeds]:
        runs = (
            self._call("speeds", each, PREFILL_TOKENS, DECODE_TOKENS) for each in ("SDPA", "PA")
        )
        return [tuple(json.loads(each.splitlines()[-1])) for each in runs]

    def total_speed(self, clients: int, prompt: int, tokens: int) -> float:
        return float(self._call("batch", clients, prompt, tokens).splitlines()[-1])
