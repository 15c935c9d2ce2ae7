"""`tensorweld.load`: an exported decoder, run without PyTorch or Transformers."""

import functools
import json
import os
import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import _native
from ._options import option_pairs
from ._report import Report, parse_report
from ._tokenizer import Tokenizer

GENERATION_CONFIG = "generation_config.json"

_NO_TOKEN = -1  # TW_NO_TOKEN

# What Transformers takes where a generation config is silent, but for the length.
_DEFAULTS: dict[str, Any] = dict(
    max_new_tokens=None, max_length=None, do_sample=False, temperature=1.0, top_k=50, top_p=1.0,
    min_p=0.0, repetition_penalty=1.0, eos_token_id=None, pad_token_id=None, num_beams=1,
)  # fmt: skip
_DEFAULT_NEW_TOKENS = 256


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _is_text(prompt: Any) -> bool:
    is_chat = isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    return isinstance(prompt, str) or is_chat


def _rows_of(ids: Any) -> tuple[list[list[int]], bool]:
    """The sequences, and whether they were given as a batch."""
    rows = _as_list(ids)
    is_batch = len(rows) > 0 and hasattr(_as_list(rows[0]), "__len__")
    rows = [list(_as_list(row)) for row in rows] if is_batch else [list(rows)]
    if not all(rows):
        raise ValueError("the prompt is empty")
    if (least := min(map(min, rows))) < 0:
        raise IndexError(f"the token {least} is not in the vocabulary")
    return rows, is_batch


def _like(ids: Any, values: list[Any]) -> Any:
    """A tensor or an array if `ids` is one, whose library is then loaded already."""
    if hasattr(ids, "new_tensor"):
        return ids.new_tensor(values)
    return (
        ids.__array_namespace__().asarray(values) if hasattr(ids, "__array_namespace__") else values
    )


class ExportedModel:
    """A decoder from `tensorweld export`. Its calls take turns."""

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        compiler = {key: value for key, value in options.items() if key != "calibration"}
        self._engine = _native.create_engine(option_pairs(compiler))
        os.stat(path)  # for the usual FileNotFoundError
        self._model = _native.load_model(os.fsencode(path))
        self._decoder = _native.create_decoder(self._engine, self._model)
        self._lock = threading.RLock()
        self._calls = 0
        self.generation_config: dict[str, Any] = json.loads(self._read(GENERATION_CONFIG) or "{}")
        if options.get("calibration") is not None:
            self._calibrate(options["calibration"])

    def _read(self, name: str) -> bytes | None:
        return _native.extra_file(self._model, name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self._read)
        _native.trim_heap()
        return tokenizer

    def _calibrate(self, prompts: Iterable[Any]) -> None:
        _native.calibrate(self._engine, True)
        try:
            for prompt in [prompts] if _is_text(prompts) else prompts:
                self.logits(prompt)
        finally:
            _native.calibrate(self._engine, False)

    def _rows(self, prompt: Any) -> tuple[list[list[int]], bool]:
        return _rows_of(self.tokenizer.encode(prompt) if _is_text(prompt) else prompt)

    def _start(self, rows: list[list[int]]) -> None:
        """Shorter sequences are padded on the left."""
        width = max(map(len, rows))
        self._calls += 1
        _native.reset_decoder(self._decoder, len(rows))
        self._step([t for row in rows for t in [_NO_TOKEN] * (width - len(row)) + row])

    def _step(self, tokens: list[int]) -> None:
        _native.step_decoder(self._decoder, array("q", tokens).tobytes())

    def _settings(self, given: Mapping[str, Any], prompt_length: int) -> dict[str, Any]:
        if unknown := given.keys() - _DEFAULTS.keys() - {"seed"}:
            known = ", ".join([*_DEFAULTS, "seed"])
            raise TypeError(f"an exported model has no setting {min(unknown)}; it has {known}")
        layers = [_DEFAULTS, self.generation_config, given]
        settings = {k: v for layer in layers for k, v in layer.items() if v is not None}
        if settings["num_beams"] != 1:
            raise ValueError("an exported model has no beam search: pass num_beams=1")
        if given.get("max_length") is not None or "max_new_tokens" not in settings:
            room = settings.get("max_length", prompt_length + _DEFAULT_NEW_TOKENS) - prompt_length
            settings["max_new_tokens"] = given.get("max_new_tokens") or room
        if settings["max_new_tokens"] < 1:
            raise ValueError("max_new_tokens or max_length leaves no room for a new token")
        return settings

    def _decode(self, rows: list[list[int]], given: Mapping[str, Any]) -> Iterator[list[int]]:
        """Each step's tokens, one for each sequence. One that has ended is padded."""
        s = self._settings(given, max(map(len, rows)))
        temperature = s["temperature"] if s["do_sample"] else 0
        top_p = s["top_p"] or 1e-30  # 0 keeps only the likeliest here, and is "off" in C
        sampling = (temperature, s["top_k"], top_p, s["min_p"], s["repetition_penalty"])
        seed = s["seed"] if "seed" in s else int.from_bytes(os.urandom(8), "little")
        stops = _as_list(s.get("eos_token_id", []))
        stops = [stops] if isinstance(stops, int) else stops
        padding = s.get("pad_token_id", stops[0] if stops else 0)
        live = list(range(len(rows)))
        tokens: list[int] = []
        call = None
        for _ in range(s["max_new_tokens"]):
            with self._lock:
                if call is None:
                    self._start(rows)
                    call = self._calls
                elif call == self._calls:
                    self._step([t if i in live else _NO_TOKEN for i, t in enumerate(tokens)])
                else:
                    raise RuntimeError("another call has used the model since this stream began")
                tokens = [padding] * len(rows)
                for row in live:
                    tokens[row], seed = _native.sample(self._decoder, row, sampling, seed)
            yield tokens
            if not (live := [row for row in live if tokens[row] not in stops]):
                return

    def generate(
        self, input_ids: Any, attention_mask: Any = None, *, use_cache: bool = True, **settings: Any
    ) -> Any:
        """For text or a list of chat messages, the answer as text. For token ids, as Transformers
        does, the prompt and the answer: in a list, a tensor or an array, as the prompt was."""
        rows, is_batch = self._rows(input_ids)
        seen = rows
        if attention_mask is not None:
            masks = _rows_of(attention_mask)[0]
            if list(map(len, masks)) != list(map(len, rows)):
                raise ValueError("attention_mask does not have the shape of input_ids")
            pairs = zip(rows, masks, strict=True)
            seen = [[t if m else _NO_TOKEN for t, m in zip(*p, strict=True)] for p in pairs]
        with self._lock:
            answers = list(zip(*self._decode(seen, settings), strict=True))
        if _is_text(input_ids):
            return self.tokenizer.decode(answers[0])
        whole = [row + list(answer) for row, answer in zip(rows, answers, strict=True)]
        return _like(input_ids, whole if is_batch else whole[0])

    def stream(self, prompt: Any, **settings: Any) -> Iterator[Any]:
        """The answer to one prompt as it comes: pieces of text for text, and else token ids."""
        rows = self._rows(prompt)[0]
        if len(rows) != 1:
            raise ValueError(f"a stream is of one sequence, not {len(rows)}")
        tokens = (step[0] for step in self._decode(rows, settings))
        return self.tokenizer.decode_stream(tokens) if _is_text(prompt) else tokens

    def logits(self, prompt: Any) -> Any:
        """The scores of the token after the prompt, as a list of floats; for a batch, one each."""
        rows, is_batch = self._rows(prompt)
        with self._lock:
            self._start(rows)
            scores = [_native.decoder_logits(self._decoder, row) for row in range(len(rows))]
        lists = [array("f", each).tolist() for each in scores]
        return lists if is_batch else lists[0]

    def report(self, tokens: int = 1) -> Report:
        """What fused, for steps of that many tokens."""
        return parse_report(_native.decoder_report(self._decoder, tokens))

    @property
    def packed_bytes(self) -> int:
        return _native.engine_facts(self._engine)[2]

    @property
    def cache_bytes(self) -> int:
        with self._lock:
            return _native.cache_bytes(self._decoder)


def load(path: str | os.PathLike[str], **options: Any) -> ExportedModel:
    """Opens a file from `tensorweld export`. Nothing is traced, and PyTorch is not imported."""
    return ExportedModel(path, options)
