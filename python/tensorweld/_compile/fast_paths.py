"""Making a model's fast path. Those import Transformers, which takes seconds, so only on demand."""

from typing import TYPE_CHECKING, Any

from .. import _versions
from .._runtime.engine import Engine

if TYPE_CHECKING:
    from .._transformers.decoder import Decoder
    from .._transformers.encoder import Encoder
    from .._transformers.token_loop import StepsAfter


def make_decoder(model: Any, engine: Engine, explaining: bool) -> "Decoder":
    _versions.require_for_models()
    from .._transformers.decoder import Decoder

    return Decoder(model, engine, with_sources=explaining)


def make_encoder(model: Any, engine: Engine, explaining: bool, skips_padding: bool) -> "Encoder":
    _versions.require_for_models()
    from .._transformers.encoder import Encoder

    return Encoder(model, engine, explaining, skips_padding)


def with_token_loop(model: Any, steps_after: "StepsAfter") -> Any:
    if not _versions.has_known_token_loop():
        return model
    from .._transformers import token_loop

    return token_loop.with_token_loop(model, steps_after)
