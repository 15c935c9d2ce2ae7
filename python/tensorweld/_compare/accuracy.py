"""How far a model's predictions are from a reference's, measured as `llama-perplexity` does it.

The text is cut into windows, which run apart. Only the second half of each counts, so that every
prediction has some context.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW = 512
_ELEMENTS_AT_ONCE = 2**21  # of logits: a large vocabulary's are taken a few positions at a time


class Accuracy(NamedTuple):
    kl: float  # the mean divergence of the next token's distribution, in nats
    top1: float  # the share of positions with the same likeliest token
    perplexity: float
    reference_perplexity: float


def token_windows(tokenizer: Any, text: str, count: int, length: int = WINDOW) -> Tensor:
    """The text's first `count` windows, or as many as it fills. If the tokenizer begins a text
    with a special token, that takes the first place of each."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)
    if len(ids) < length:
        raise ValueError(f"it has {len(ids)} tokens, and one window needs {length}")
    windows = ids[: min(count, len(ids) // length) * length].view(-1, length)
    if (first := int(ids[0])) == tokenizer.bos_token_id:
        windows[:, 0] = first
    return windows


def last_logits(model: Any, ids: Tensor, count: int, **keywords: Any) -> Tensor:
    """Of the last `count` of one row of ids. The others are not computed, if the model allows."""
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        keywords["logits_to_keep"] = count
    logits: Tensor = model(input_ids=ids[None], **keywords).logits
    return logits[0, -count:]


def _sums(logits: Tensor, exact: Tensor, following: Tensor) -> Tensor:
    """Over the positions: the divergence, the agreements, and each side's loss."""
    step, sums = max(_ELEMENTS_AT_ONCE // logits.shape[1], 1), torch.zeros(4, dtype=torch.float64)
    for got, wanted, ids in zip(*(x.split(step) for x in (logits, exact, following)), strict=True):
        got, wanted = got.double().log_softmax(-1), wanted.double().log_softmax(-1)
        # A model may rule tokens out, with logits of minus infinity.
        divergence = (wanted.exp() * (wanted - got)).masked_fill(wanted.isneginf(), 0).sum()
        agreements = (got.argmax(-1) == wanted.argmax(-1)).sum()
        losses = [-each.gather(1, ids[:, None]).sum() for each in (got, wanted)]
        sums += torch.stack([divergence, agreements, *losses])
    return sums


@torch.no_grad()
def accuracies(
    models: Sequence[Any], reference: Any, windows: Iterable[Tensor], first: int | None = None
) -> list[Accuracy]:
    """Each model's, over each window's positions from `first`, by default the middle, to the last
    but one. Memory holds one window's logits from the reference and from one model."""
    sums, positions = torch.zeros(len(models), 4, dtype=torch.float64), 0
    for ids in windows:
        start = len(ids) // 2 if first is None else first
        exact = last_logits(reference, ids, len(ids) - start)[:-1]
        for row, model in zip(sums, models, strict=True):
            row += _sums(last_logits(model, ids, len(ids) - start)[:-1], exact, ids[start + 1 :])
        positions += len(exact)
    means = sums / positions
    return [Accuracy(*row[:2].tolist(), *row[2:].exp().tolist()) for row in means]
