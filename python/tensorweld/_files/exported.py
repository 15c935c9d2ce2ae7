"""An exported decoder, run without PyTorch or Transformers."""

import collections
import contextlib
import functools
import json
import os
import threading
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import _native
from .._report import Report, parse_report
from .archive import Archive
from .generation_config import GENERATION_CONFIG, KEYS, Generation
from .generator import NO_TOKEN, OPTIONS, Generator, GeneratorStats, Source, Work, salt_of
from .prompts import is_chat, is_text_prompt, like, masked, rows_of, texts_of
from .request import Request, read_together
from .rounding import LIFTED_CONSTANT, NOTHING_TO_CALIBRATE, LanguageModel
from .tokenizer import TOKENIZER, Tokenizer

RANKS = "_ranks"  # the server's option, for `tp` across processes
SERVES = "_serves"  # and another, which also lets the model be an encoder

CALL_KEYWORDS = KEYS | {"seed", "cache_salt", "generation_config", "tokenizer"}
NOT_THE_COMPILERS = {"calibration", RANKS, SERVES, *OPTIONS}
_NOT_QUANTISING = {"merged_linear", "grouped_linear"}  # other passes form these


@dataclass
class Call:
    """The sequences of one call to `generate` or `stream`."""

    generation: Generation
    rows: list[list[int]]  # the prompts with their pad tokens, which the logits processors see
    seen: list[list[int]]  # as the model sees them; NO_TOKEN is padding
    is_text: bool
    is_batch: bool
    salt: str
    sources: list[Source] = field(default_factory=list)  # of an encoder-decoder


class ExportedModel:
    """A decoder from `tensorweld export`. Its calls, from any threads, share one batch."""

    def __init__(
        self,
        path: str | os.PathLike[str] | Archive,
        options: Mapping[str, Any],
        add_weights: Callable[["_native.ModelHandle"], None] | None = None,
    ) -> None:
        self._archive = path if isinstance(path, Archive) else Archive(path)
        self._model, self._read = self._archive.model, self._archive.read
        if add_weights:
            add_weights(self._model)
        compiler = {key: value for key, value in options.items() if key not in NOT_THE_COMPILERS}
        self._engine = self._archive.engine_for(compiler)
        self._ranks = options.get(RANKS)
        if self._ranks:
            self._ranks.join(self._engine)
        self._generator = self._make_generator(options)
        stats = self._generator.stats()
        self._vocabulary, self._positions = stats.vocabulary, stats.max_length
        self._lock = threading.RLock()  # of the decoder
        self.generation_config: dict[str, Any] = json.loads(self._read(GENERATION_CONFIG) or "{}")
        if _native.rounding_applies(self._engine):
            self._round(options)
        elif options.get("calibration") is not None:
            self._calibrate(options["calibration"])

    def _make_generator(self, options: Mapping[str, Any]) -> Generator:
        how, draft = options.get("speculate") or "off", None
        if how not in ("off", "lookup"):
            draft = self._draft_generator(how, options)
        if options.get(SERVES):  # it has its budget to itself, so all of that may keep prefixes
            options = {"prefix_cache_bytes": "64TiB", **options}
        relay = self._ranks.relay if self._ranks else None
        generator = Generator(self._engine, self._model, options, draft, relay)
        if how != "off" and (reason := generator.stats().unguessed_reason):
            warnings.warn(f"this model runs without speculation: {reason}", stacklevel=2)
        return generator

    def _draft_generator(self, draft: Any, options: Mapping[str, Any]) -> Generator:
        if isinstance(draft, str | os.PathLike) and os.path.isfile(draft):
            draft = ExportedModel(draft, {"threads": options.get("threads")})
        if not isinstance(draft, ExportedModel):
            raise _native.OptionError(
                f"speculate is off, lookup, an exported file or a model from load(), not {draft!r}"
            )
        has_tokenizers = self._read(TOKENIZER) and draft._read(TOKENIZER)
        if has_tokenizers and not self.tokenizer.agrees_with(draft.tokenizer):
            raise ValueError("the draft model has other tokens than the model")
        shared = {key: options.get(key) for key in ("kv_cache_bytes", "max_batch")}
        return Generator(draft._engine, draft._model, shared)

    @functools.cached_property
    def _decoder(self) -> "_native.DecoderHandle":
        """For logits and calibration, which take one batch through each step."""
        return _native.create_decoder(self._engine, self._model)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self._archive.tokenizer

    def _first_step(self) -> None:
        event = self._generator.submit(Work([0], 1, salt="warm-up")).wait()
        if event and event.error:
            raise event.error

    def _warm_up(self) -> None:
        """Parses the tokenizer while a first step rewrites the graph and packs the weights."""

        def pack() -> None:
            with contextlib.suppress(Exception):  # the next step meets it again
                self._first_step()

        if self._ranks:  # the others do not follow yet
            return
        packing = threading.Thread(target=pack)
        packing.start()
        try:
            _ = self.tokenizer
        finally:
            packing.join()

    def _calibrate(self, prompts: Iterable[Any]) -> None:
        _native.calibrate(self._engine, True)
        try:
            for prompt in [prompts] if is_text_prompt(prompts) else prompts:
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

        linears = {name for name in self.report().formed if name.endswith("_linear")}
        if linears <= _NOT_QUANTISING:
            warnings.warn(NOTHING_TO_CALIBRATE, stacklevel=4)
            return
        prompts = options.get("calibration")
        if prompts is not None:
            each = [prompts] if is_text_prompt(prompts) else prompts
            prompts = [row for prompt in each for row in self._rows(prompt, {})[0]]
        first_token = self.generation_config.get("bos_token_id")
        model = LanguageModel(step, self._vocabulary, self._positions, first_token)
        held = _native.model_digests(self._model)
        digests = {name: each for name, each in held if not name.startswith(LIFTED_CONSTANT)}
        model.calibrate(self._engine, options, digests, prompts)

    def _rows(self, prompt: Any, arguments: Mapping[str, Any]) -> tuple[list[list[int]], bool]:
        """The arguments are the chat template's, and so only those that it reads are taken."""
        texts = texts_of(prompt)
        is_for_chat = arguments and texts and all(map(is_chat, texts))
        known = self.tokenizer.template_keywords(arguments) if is_for_chat else set()
        if unknown := arguments.keys() - known:
            raise TypeError(
                f"{min(unknown)} is neither a key of a generation config, nor an argument of a "
                "chat template that is in use"
            )
        if not texts:
            return rows_of(prompt)
        rows = [self.tokenizer.encode(text, **arguments) for text in texts]
        return rows_of(rows[0] if is_text_prompt(prompt) else rows)

    def _start(self, rows: list[list[int]]) -> None:
        """Shorter sequences are padded on the left."""
        width = max(map(len, rows))
        _native.reset_decoder(self._decoder, len(rows))
        self._step([t for row in rows for t in [NO_TOKEN] * (width - len(row)) + row])

    def _step(self, tokens: list[int]) -> None:
        _native.step_decoder(self._decoder, array("q", tokens).tobytes())

    def _generation(self, given: Mapping[str, Any], prompt_length: int) -> Generation:
        other = given.get("generation_config") or {}
        other = other if isinstance(other, Mapping) else other.to_dict()
        config = self.generation_config | {k: v for k, v in other.items() if v is not None}
        generation = Generation(config, given, prompt_length, self._positions)
        if generation.stop_strings and "tokenizer" not in vars(self) and not self._read(TOKENIZER):
            raise ValueError("stop_strings needs a tokenizer, and the model was exported with none")
        return generation

    def _begin(self, prompt: Any, mask: Any, given: Mapping[str, Any]) -> Call:
        arguments = {key: value for key, value in given.items() if key not in CALL_KEYWORDS}
        rows, is_batch = self._rows(prompt, arguments)
        generation = self._generation(given, max(map(len, rows)))
        salt = salt_of(given.get("cache_salt"))
        is_text = bool(texts_of(prompt))
        seen = rows if is_text and mask is None else masked(rows, mask, generation)
        copies = range(generation.copies)
        rows, seen = ([list(row) for row in each for _ in copies] for each in (rows, seen))
        return Call(generation, rows, seen, is_text, is_batch or len(copies) > 1, salt)

    def _submit(self, call: Call) -> list[Request]:
        """Equal prompts draw different numbers. Otherwise a row has those that it has alone."""
        generation, requests = call.generation, []
        copies = collections.Counter[object]()
        sources = call.sources or [Source()] * len(call.rows)
        for row, seen, source in zip(call.rows, call.seen, sources, strict=True):
            key = source, *(token for token in seen if token != NO_TOKEN)
            sampler = generation.sampler(self._vocabulary, copies[key])
            copies[key] += 1
            stops = [int(t) for t in generation.stop_tokens if 0 <= t < self._vocabulary]
            is_token = [token != NO_TOKEN for token in seen]
            work = Work(
                row, generation.new_tokens, stops, sampler, is_token, call.salt, source=source
            )
            parts = self._generator.submit(work), row, generation, lambda: self.tokenizer
            requests.append(Request(*parts, is_text=call.is_text))
        return requests

    def generate(
        self, input_ids: Any, attention_mask: Any = None, *, use_cache: bool = True, **settings: Any
    ) -> Any:
        """For text or a list of chat messages, the answer as text, and for a batch of those, a
        list. For token ids, as Transformers does, the prompt and the answer: in a list, a tensor or
        an array, as the prompt was."""
        call = self._begin(input_ids, attention_mask, settings)
        pads = bool(call.generation.stop_tokens) or call.is_text  # else Transformers does not
        answers = read_together(self._submit(call), pads=pads)
        if call.is_text:
            texts = [self.tokenizer.decode(t for t in each if t != NO_TOKEN) for each in answers]
            return texts if call.is_batch else texts[0]
        pad: Any = call.generation.pad_token  # there is one wherever an answer ends early
        whole = [
            row + [pad if t == NO_TOKEN else t for t in answer]
            for row, answer in zip(call.rows, answers, strict=True)
        ]
        return like(input_ids, whole if call.is_batch else whole[0])

    def submit(self, prompt: Any, attention_mask: Any = None, **settings: Any) -> Request:
        """Queues one prompt, and returns an iterator over its answer, which can be cancelled."""
        call = self._begin(prompt, attention_mask, settings)
        if len(call.rows) != 1:
            raise ValueError(f"a stream is of one sequence, not {len(call.rows)}")
        return self._submit(call)[0]

    def stream(self, prompt: Any, attention_mask: Any = None, **settings: Any) -> Iterator[Any]:
        """The answer to one prompt as it comes: pieces of text for text, and else token ids."""
        return (piece for piece in self.submit(prompt, attention_mask, **settings))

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
            dense = _native.decoder_facts(self._decoder)[2] if "_decoder" in vars(self) else 0
        return dense + self.stats().held_bytes

    def stats(self) -> GeneratorStats:
        return self._generator.stats()
