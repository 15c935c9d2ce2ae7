"""An exported encoder, run without PyTorch or Transformers."""

import itertools
import threading
import warnings
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from .._report import Report, parse_report
from .archive import Archive
from .generation_config import as_list
from .tokenizer import Tokenizer


class ExportedEncoder:
    """An embedding model from `tensorweld export`. Any threads may call it, and take turns."""

    def __init__(self, archive: Archive, options: Mapping[str, Any]) -> None:
        self._archive, self._engine = archive, archive.engine_for(options)
        if _native.rounding_applies(self._engine):
            warnings.warn(
                "for an encoder, int4 rounds to nearest, which is far less accurate", stacklevel=3
            )
        self._encoder, self.width = _native.create_encoder(self._engine, archive.model)
        self.max_length: int = archive.metadata.get("max_length") or 0  # 0 if it does not say
        self._lock = threading.Lock()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._archive.tokenizer

    def _tokens_of(self, given: Any, most: int) -> Sequence[int]:
        """Cut to `most`, unless that is 0."""
        if isinstance(given, str):
            return self.tokenizer.encode_within(given, most)
        return list(as_list(given))[: most or None]

    def _run(self, rows: Sequence[Sequence[int]]) -> list["array[float]"]:
        try:
            tokens = array("q", itertools.chain.from_iterable(rows))
        except (TypeError, OverflowError) as error:
            raise TypeError(f"token ids are whole numbers: {error}") from None
        with self._lock:
            data = _native.embed(
                self._encoder, tokens.tobytes(), array("q", map(len, rows)).tobytes()
            )
        floats = array("f", data)
        return [floats[start : start + self.width] for start in range(0, len(floats), self.width)]

    def embed(self, inputs: Any, *, truncate: bool = False) -> Any:
        """A list of floats for a text or a sequence of token ids, and for a batch, one each.
        An input that is longer than `max_length` is an error, unless it may be truncated."""
        inputs = inputs if isinstance(inputs, str) else as_list(inputs)
        is_one = isinstance(inputs, str) or (len(inputs) > 0 and isinstance(inputs[0], int))
        most = self.max_length if truncate else 0
        rows = [self._tokens_of(each, most) for each in ([inputs] if is_one else inputs)]
        embeddings = [each.tolist() for each in self._run(rows)]
        return embeddings[0] if is_one else embeddings

    def report(self, tokens: int = 1) -> Report:
        """What fused, for runs of that many tokens."""
        return parse_report(_native.encoder_report(self._encoder, tokens))
