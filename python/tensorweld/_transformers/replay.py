"""The step of a model that keeps no cache, and so reads the whole sequence again for each token.

It has a cache's form, with one layer: its keys are the tokens' ids, and its values their positions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cache import CacheLayout, TokenType, exact_past
from .fast_path import parameters_of
from .idioms import following_idioms
from .tracing import Traced, Types, outputs_of

REPLAY_LAYOUT = CacheLayout([(TokenType(torch.int64, (1, 1, 1, 1)),) * 2], [])


class Replay(Traced):
    """Its capacity is exact (see StepForm)."""

    def __init__(self, model: Any) -> None:
        super().__init__(model, written=2)

    def input_types(self, *sizes: Any) -> Types:
        batch, tokens, capacity = sizes
        ids = torch.int64, (batch, tokens)
        own: Types = [ids, (torch.bool, (batch, capacity)), (torch.int64, ()), ids]
        return own + REPLAY_LAYOUT.buffer_types(batch, capacity)

    def compute(self, model: Any, inputs: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Any]]:
        ids, mask, past, positions, *buffers = inputs
        tokens, capacity = ids.shape[1], mask.shape[1]
        slots = torch.arange(tokens, device="cpu") + exact_past(past, tokens, capacity)
        pairs = zip(buffers, (ids, positions), strict=True)
        written = [buffer.index_copy(2, slots, new[:, None, :, None]) for buffer, new in pairs]
        ids, positions = (each[:, 0, :, 0] for each in written)
        if (padding := getattr(model.config, "pad_token_id", None)) is not None:
            ids = ids.masked_fill(~mask, padding)  # some models know their padding by that alone
        offered = {"attention_mask": mask.long(), "position_ids": positions, "logits_to_keep": 1}
        given = {name: each for name, each in offered.items() if name in parameters_of(model)}
        with following_idioms():
            # As in `generate`, where a model may add tokens of its own.
            arguments = model.prepare_inputs_for_generation(ids, **given)
            output = type(model).forward(model, **arguments | {"return_dict": True})
        outputs_of(output, None)  # which refuses a state that the next step would need
        return {"logits": output.logits[:, -1:]}, written
