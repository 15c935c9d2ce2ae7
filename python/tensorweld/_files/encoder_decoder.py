"""An exported encoder-decoder, whose prompts go to its encoder."""

import warnings
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _native
from .exported import CALL_KEYWORDS, SERVES, Call, ExportedModel
from .generation_config import Generation
from .generator import NO_TOKEN, Source, salt_of
from .prompts import feature_sources, masked, rows_of, texts_of

_START = "decoder_input_ids"
# Keys about the source, each with the value at which it does nothing.
_OF_THE_SOURCE = {"encoder_repetition_penalty": 1.0, "encoder_no_repeat_ngram_size": 0}


def _token_source(row: Iterable[int]) -> Source:
    return Source(array("q", (token for token in row if token != NO_TOKEN)).tobytes())


class ExportedEncoderDecoder(ExportedModel):
    def _make_generator(self, options: Mapping[str, Any]) -> Any:
        if options.get(SERVES):
            raise ValueError("an encoder-decoder cannot be served")
        return super()._make_generator(options)

    def _calibrate(self, prompts: Iterable[Any]) -> None:
        raise _native.OptionError("an exported encoder-decoder cannot be calibrated")

    def _round(self, options: Mapping[str, Any]) -> None:
        if options.get("calibration") is not None:
            self._calibrate(options["calibration"])
        warnings.warn(
            "for an encoder-decoder, int4 rounds to nearest, which is far less accurate",
            stacklevel=4,
        )

    def _starts(self, given: Any, count: int) -> list[list[int]]:
        config = self.generation_config
        first = config.get("decoder_start_token_id", config.get("bos_token_id"))
        if given is None and first is None:
            raise ValueError(f"the model names no first token for its decoder: give {_START}")
        rows = rows_of([first] if given is None else given)[0]
        if len(rows) not in (1, count):
            raise ValueError(f"{_START} has {len(rows)} rows, and the batch has {count}")
        return rows * (count // len(rows))

    def _check_keywords(self, given: Mapping[str, Any]) -> None:
        if unknown := given.keys() - {*CALL_KEYWORDS, _START}:
            raise TypeError(f"{min(unknown)} is neither a key of a generation config, nor {_START}")
        for key, neutral in _OF_THE_SOURCE.items():
            if given.get(key, self.generation_config.get(key)) not in (None, neutral):
                raise ValueError(f"{key} is not honoured for an encoder-decoder: pass {key}=None")

    def _decoding(self, given: Mapping[str, Any], count: int) -> tuple[list[list[int]], Generation]:
        """The decoder's first tokens for that many sources, and how it goes on from them."""
        starts = self._starts(given.get(_START), count)
        settings = {key: value for key, value in given.items() if key != _START}
        return starts, self._generation(settings, max(map(len, starts)))

    def _begin(self, prompt: Any, mask: Any, given: Mapping[str, Any]) -> Call:
        self._check_keywords(given)
        if self._archive.metadata["source"] == "features":
            if mask is not None:
                raise ValueError("features take no attention_mask")
            sources, is_text, is_batch = feature_sources(prompt), False, True
            starts, generation = self._decoding(given, len(sources))
        else:
            (rows, is_batch), is_text = self._rows(prompt, {}), bool(texts_of(prompt))
            starts, generation = self._decoding(given, len(rows))
            seen = rows if is_text and mask is None else masked(rows, mask, generation, warns=False)
            sources = list(map(_token_source, seen))
        copies = range(generation.copies)
        starts = [list(row) for row in starts for _ in copies]
        salt, sources = salt_of(given.get("cache_salt")), [s for s in sources for _ in copies]
        return Call(generation, starts, starts, is_text, is_batch or len(copies) > 1, salt, sources)
