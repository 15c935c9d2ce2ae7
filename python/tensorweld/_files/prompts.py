"""The forms that a prompt may have: text, chats, token ids and features, alone or in a batch."""

import itertools
import warnings
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from .generation_config import Generation, as_list
from .generator import NO_TOKEN, Source


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def is_text_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or is_chat(prompt)


def texts_of(prompt: Any) -> list[Any]:
    """Each text or chat in a prompt or a batch. Token ids have none."""
    if is_text_prompt(prompt):
        return [prompt]
    texts = list(filter(is_text_prompt, prompt)) if isinstance(prompt, Sequence) else []
    if texts and len(texts) != len(prompt):
        raise TypeError("a batch has text and chats, or token ids, but not both")
    return texts


def _as_rows(values: Any) -> tuple[list[Any], bool]:
    """The sequences, and whether they were given as a batch."""
    is_batch = len(values) > 0 and hasattr(as_list(values[0]), "__len__")
    return list(map(as_list, values)) if is_batch else [values], is_batch


def rows_of(ids: Any) -> tuple[list[list[int]], bool]:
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


def masked(
    rows: list[list[int]], mask: Any, generation: Generation, *, warns: bool = True
) -> list[list[int]]:
    """Without a mask, the pad token is padding, unless it also ends answers."""
    if mask is None:
        pad = None if generation.pad_token in generation.stop_tokens else generation.pad_token
        masks = [[int(token != pad) for token in row] for row in rows]
    else:
        masks = _as_rows(as_list(mask))[0]
    if list(map(len, masks)) != list(map(len, rows)):
        raise ValueError("attention_mask does not have the shape of input_ids")
    if warns and not all(each[-1] for each in masks):
        warnings.warn("a prompt ends in padding: a decoder needs it on the left", stacklevel=2)
    pairs = zip(rows, masks, strict=True)
    return [[t if m else NO_TOKEN for t, m in zip(*pair, strict=True)] for pair in pairs]


def like(ids: Any, values: list[Any]) -> Any:
    """A tensor or an array if `ids` is one, whose library is then loaded already."""
    if hasattr(ids, "new_tensor"):
        return (ids.long() if ids.is_floating_point() else ids).new_tensor(values)
    return (
        ids.__array_namespace__().asarray(values) if hasattr(ids, "__array_namespace__") else values
    )


def feature_sources(features: Any) -> list[Source]:
    """Of a batch of matrices."""
    try:
        matrices = as_list(features)
        if not all(len(set(map(len, rows))) == 1 and rows[0] for rows in matrices):
            raise TypeError("its rows are not of one length")
        return [
            Source(array("f", itertools.chain(*rows)).tobytes(), len(rows)) for rows in matrices
        ]
    except TypeError as error:
        raise TypeError(f"the encoder takes features as [batch, bins, frames]: {error}") from None
