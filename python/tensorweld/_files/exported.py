"""`tensorweld.load`: an exported decoder, run without PyTorch or Transformers."""

import contextlib
import functools
import json
import os
import threading
import time
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._options import option_pairs, skipped_names
from .._report import Report, parse_report
from .generation_config import GENERATION_CONFIG, KEYS, Generation, as_list
from .rounding import LanguageModel
from .tokenizer import TOKENIZER, Tokenizer

METADATA = "tensorweld.json"

_NO_TOKEN = -1  # TW_NO_TOKEN

_CALL_KEYWORDS = KEYS | {"seed", "generation_config", "tokenizer"}


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or _is_chat(prompt)


def _texts_of(prompt: Any) -> list[Any]:
    """Each text or chat in a prompt or a batch. Token ids have none."""
    if _is_text(prompt):
        return [prompt]
    texts = list(filter(_is_text, prompt)) if isinstance(prompt, Sequence) else []
    if texts and len(texts) != len(prompt):
        raise TypeError("a batch has text and chats, or token ids, but not both")
    return texts


def _as_rows(values: Any) -> tuple[list[Any], bool]:
    """The sequences, and whether they were given as a batch."""
    is_batch = len(values) > 0 and hasattr(as_list(values[0]), "__len__")
    return list(map(as_list, values)) if is_batch else [values], is_batch


def _rows_of(ids: Any) -> tuple[list[list[int]], bool]:
    rows = as_list(ids)
    if not isinstance(rows, Sequence) or isinstance(rows, bytes):
        raise TypeError(f"a prompt is text, chat messages or token ids, not {type(ids).__name__}")
    rows, is_batch = _as_rows(rows)
    try:
        rows = [array("q", row).tolist() for row in rows]
    except (TypeError, OverflowError) as error:
        raise TypeError(f"token ids are whole numbers, in one or two dimensions: {error}") from None
    if not all(rows):
        raise ValueError("the prompt is empty")
    if (least := min(map(min, rows))) < 0:
        raise IndexError(f"the token {least} is not in the vocabulary")
    return rows, is_batch


def _masked(rows: list[list[int]], mask: Any, generation: Generation) -> list[list[int]]:
    """Without a mask, the pad token is padding, unless it also ends answers."""
    if mask is None:
        pad = None if generation.pad_token in generation.stop_tokens else generation.pad_token
        masks = [[int(token != pad) for token in row] for row in rows]
    else:
        masks = _as_rows(as_list(mask))[0]
    if list(map(len, masks)) != list(map(len, rows)):
        raise ValueError("attention_mask does not have the shape of input_ids")
    if not all(each[-1] for each in masks):
        warnings.warn("a prompt ends in padding: a decoder needs it on the left", stacklevel=2)
    pairs = zip(rows, masks, strict=True)
    return [[t if m else _NO_TOKEN for t, m in zip(*pair, strict=True)] for pair in pairs]


def _like(ids: Any, values: list[Any]) -> Any:
    """A tensor or an array if `ids` is one, whose library is then loaded already."""
    if hasattr(ids, "new_tensor"):
        return ids.new_tensor(values)
    return (
        ids.__array_namespace__().asarray(values) if hasattr(ids, "__array_namespace__") else values
    )


@dataclass
class _Call:
    """The sequences of one call to `generate` or `stream`."""

    generation: Generation
    rows: list[list[int]]  # the prompts with their pad tokens, which the logits processors see
    seen: list[list[int]]  # as the model sees them; these grow by each step's tokens
    is_text: bool
    is_batch: bool


class ExportedModel:
    """A decoder from `tensorweld export`. Its calls take turns."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: Mapping[str, Any],
        add_weights: Callable[["_native.ModelHandle"], None] | None = None,
    ) -> None:
        os.stat(path)  # for the usual FileNotFoundError
        self._model = _native.load_model(os.fsencode(path))
        if add_weights:
            add_weights(self._model)
        metadata = json.loads(self._read(METADATA) or "{}")
        compiler = {key: value for key, value in options.items() if key != "calibration"}
        if "parameters" in metadata:
            compiler["quantize_skip"] = skipped_names(options, metadata["parameters"])
        head = {"head_name": metadata.get("head_names")}
        self._engine = _native.create_engine(option_pairs(head | compiler))
        self._decoder = _native.create_decoder(self._engine, self._model)
        self._vocabulary, self._positions, _ = _native.decoder_facts(self._decoder)
        self._recompute_after = metadata.get("recompute_after")
        self._lock = threading.RLock()
        self._calls = 0
        self.generation_config: dict[str, Any] = json.loads(self._read(GENERATION_CONFIG) or "{}")
        if _native.rounding_applies(self._engine):
            self._round(options)
        elif options.get("calibration") is not None:
            self._calibrate(options["calibration"])

    def _read(self, name: str) -> bytes | None:
        return _native.extra_file(self._model, name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self._read)
        _native.trim_heap()
        return tokenizer

    def _warm_up(self) -> None:
        """Parses the tokenizer while a first step rewrites the graph and packs the weights."""

        def pack() -> None:
            with contextlib.suppress(Exception), self._lock:  # the next step meets it again
                self._start([[0]])

        packing = threading.Thread(target=pack)
        packing.start()
        try:
            _ = self.tokenizer
        finally:
            packing.join()

    def _calibrate(self, prompts: Iterable[Any]) -> None:
        _native.calibrate(self._engine, True)
        try:
            for prompt in [prompts] if _is_text(prompts) else prompts:
                self.logits(prompt)
        finally:
            _native.calibrate(self._engine, False)

    def _round(self, options: Mapping[str, Any]) -> None:
        def step(rows: list[list[int]], continues: bool) -> list[bytes]:
            if continues:
                self._step([token for row in rows for token in row])
            else:
                self._start(rows)
            return [_native.decoder_logits(self._decoder, row) for row in range(len(rows))]

        prompts = options.get("calibration")
        if prompts is not None:
            each = [prompts] if _is_text(prompts) else prompts
            prompts = [row for prompt in each for row in self._rows(prompt, {})[0]]
        first_token = self.generation_config.get("bos_token_id")
        model = LanguageModel(step, self._vocabulary, self._positions, first_token)
        model.calibrate(self._engine, options, _native.matrix_digests(self._model), prompts)

    def _rows(self, prompt: Any, arguments: Mapping[str, Any]) -> tuple[list[list[int]], bool]:
        """The arguments are the chat template's, and so only those that it reads are taken."""
        texts = _texts_of(prompt)
        is_for_chat = arguments and texts and all(map(_is_chat, texts))
        known = self.tokenizer.template_keywords(arguments) if is_for_chat else set()
        if unknown := arguments.keys() - known:
            raise TypeError(
                f"{min(unknown)} is neither a key of a generation config, nor an argument of a "
                "chat template that is in use"
            )
        if not texts:
            return _rows_of(prompt)
        rows = [self.tokenizer.encode(text, **arguments) for text in texts]
        return _rows_of(rows[0] if _is_text(prompt) else rows)

    def _start(self, rows: list[list[int]]) -> None:
        """Shorter sequences are padded on the left."""
        width = max(map(len, rows))
        self._calls += 1
        _native.reset_decoder(self._decoder, len(rows))
        self._step([t for row in rows for t in [_NO_TOKEN] * (width - len(row)) + row])

    def _step(self, tokens: list[int]) -> None:
        _native.step_decoder(self._decoder, array("q", tokens).tobytes())

    def _begin(self, prompt: Any, mask: Any, given: Mapping[str, Any]) -> _Call:
        arguments = {key: value for key, value in given.items() if key not in _CALL_KEYWORDS}
        rows, is_batch = self._rows(prompt, arguments)
        other = given.get("generation_config") or {}
        other = other if isinstance(other, Mapping) else other.to_dict()
        config = self.generation_config | {k: v for k, v in other.items() if v is not None}
        generation = Generation(config, given, max(map(len, rows)), self._positions)
        if generation.stop_strings and "tokenizer" not in vars(self) and not self._read(TOKENIZER):
            raise ValueError("stop_strings needs a tokenizer, and the model was exported with none")
        is_text = bool(_texts_of(prompt))
        seen = rows if is_text and mask is None else _masked(rows, mask, generation)
        copies = range(generation.copies)
        rows, seen = ([list(row) for row in each for _ in copies] for each in (rows, seen))
        return _Call(generation, rows, seen, is_text, is_batch or len(copies) > 1)

    def _advance(self, seen: list[list[int]], *, is_first: bool) -> None:
        """Gives the model the whole of each sequence, or else its newest token."""
        length = max(map(len, seen))
        if is_first or length - 1 == self._recompute_after:
            self._start(seen)
        else:
            self._step([row[-1] for row in seen])
        if 0 < self._positions < length and (is_first or length - 1 == self._positions):
            warnings.warn(
                f"the sequence is longer than the {self._positions} tokens that the model was made "
                "for",
                stacklevel=2,
            )

    def _decode(self, call: _Call) -> Iterator[list[int]]:
        """Each step's tokens, one for each sequence; _NO_TOKEN for one that has ended."""
        generation, rows = call.generation, call.rows
        sampler = generation.sampler(self._vocabulary)
        deadline = time.monotonic() + generation.max_time
        histories, prompt_lengths = [array("q", row) for row in rows], list(map(len, rows))
        unfinished = live = list(range(len(rows)))
        turn = None

        def choose(row: int) -> int:
            logits, history = _native.decoder_logits(self._decoder, row), histories[row]
            token = _native.choose_token(sampler, logits, history.tobytes(), prompt_lengths[row])
            history.append(token)
            return token

        def goes_on(row: int) -> bool:
            strings = generation.stop_strings
            return histories[row][-1] not in generation.stop_tokens and not (
                strings and self.tokenizer.completes(histories[row], strings)
            )

        for _ in range(generation.new_tokens):
            with self._lock:
                if turn not in (None, self._calls):
                    raise RuntimeError("another call has used the model since this stream began")
                self._advance(call.seen, is_first=turn is None)
                turn, tokens = self._calls, [_NO_TOKEN] * len(rows)
                for row in live:
                    tokens[row] = choose(row)
            for sequence, token in zip(call.seen, tokens, strict=True):
                sequence.append(token)
            yield tokens
            unfinished = list(filter(goes_on, unfinished))
            if not unfinished or time.monotonic() > deadline:
                return
            if generation.stop_tokens or call.is_text:  # else Transformers does not pad either
                live = unfinished

    def generate(
        self, input_ids: Any, attention_mask: Any = None, *, use_cache: bool = True, **settings: Any
    ) -> Any:
        """For text or a list of chat messages, the answer as text, and for a batch of those, a
        list. For token ids, as Transformers does, the prompt and the answer: in a list, a tensor or
        an array, as the prompt was."""
        call = self._begin(input_ids, attention_mask, settings)
        with self._lock:
            answers = list(zip(*self._decode(call), strict=True))
        if call.is_text:
            texts = [self.tokenizer.decode(t for t in each if t != _NO_TOKEN) for each in answers]
            return texts if call.is_batch else texts[0]
        whole = [
            row + [call.generation.pad_token if t == _NO_TOKEN else t for t in answer]
            for row, answer in zip(call.rows, answers, strict=True)
        ]
        return _like(input_ids, whole if call.is_batch else whole[0])

    def stream(self, prompt: Any, attention_mask: Any = None, **settings: Any) -> Iterator[Any]:
        """The answer to one prompt as it comes: pieces of text for text, and else token ids."""
        call = self._begin(prompt, attention_mask, settings)
        if len(call.rows) != 1:
            raise ValueError(f"a stream is of one sequence, not {len(call.rows)}")
        tokens = (step[0] for step in self._decode(call))
        return self.tokenizer.decode_stream(tokens) if call.is_text else tokens

    def logits(self, prompt: Any, **arguments: Any) -> Any:
        """The scores of the token after the prompt, as a list of floats; for a batch, one each."""
        rows, is_batch = self._rows(prompt, arguments)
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
            return _native.decoder_facts(self._decoder)[2]


def load(path: str | os.PathLike[str], **options: Any) -> ExportedModel:
    """Opens a file from `tensorweld export`. Nothing is traced, and PyTorch is not imported."""
    return ExportedModel(path, options)
