"""An exported file, opened by the C library, and the engine that is to run it."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

from .. import _native
from .._options import option_pairs, skipped_names
from .tokenizer import Tokenizer

METADATA = "tensorweld.json"


class Archive:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        os.stat(path)  # for the usual FileNotFoundError
        self.model = _native.load_model(os.fsencode(path))
        self.metadata: dict[str, Any] = json.loads(self.read(METADATA) or "{}")

    def read(self, name: str) -> bytes | None:
        return _native.extra_file(self.model, name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self.read)
        _native.trim_heap()
        return tokenizer

    def engine_for(self, options: Mapping[str, Any]) -> "_native.EngineHandle":
        own = {"head_name": self.metadata.get("head_names"), **options}
        if "parameters" in self.metadata:
            own["quantize_skip"] = skipped_names(options, self.metadata["parameters"])
        return _native.create_engine(option_pairs(own))
