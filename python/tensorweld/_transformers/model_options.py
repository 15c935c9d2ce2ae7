"""The options that depend on the model: names of its parts, and speculation."""

import os
from collections import defaultdict
from typing import Any

import torch

from .._files.generator import OPTIONS as GENERATOR_OPTIONS
from .._fx.distributed import is_sharded
from .._native import OptionError
from .._options import Options, is_rotated, option_pairs, skipped_names
from .._runtime import ranks
from .inner_models import both_stacks, inner_models, is_decoder, text_decoder

_NOT_THE_ENGINES = ("calibration", "speculate", "skip_padding")


def compiler_options(options: Options) -> dict[str, Any]:
    own = {key: value for key, value in options.items() if key not in _NOT_THE_ENGINES}
    if misplaced := own.keys() & GENERATOR_OPTIONS:
        raise OptionError(
            f"{min(misplaced)} is for load() and the commands: a compiled model runs in "
            "Transformers' own loop, on its cache"
        )
    return own


def speculates(target: Any, options: Options) -> bool:
    """It is refused wherever a step's other tokens could change a token's bits."""
    how = options.get("speculate") or "off"
    if how == "off":
        return False
    if how != "lookup":
        raise OptionError(
            f"speculate is off or lookup, not {how!r}: only load() takes a draft model"
        )
    if not is_decoder(target):
        raise OptionError(f"speculate is for a Transformers decoder, not a {type(target).__name__}")
    from .rope import length_dependent_kinds  # which imports Transformers
    from .stand_ins import has_recurrences

    if has_recurrences(target):
        raise OptionError("speculate cannot work: a recurrent state cannot take back a wrong guess")
    if options.get("activation_scales") == "tensor":
        raise OptionError("speculate would change answers: a step's tokens share one scale")
    if any(map(length_dependent_kinds, target.modules())):
        raise OptionError("speculate would change answers: the model's RoPE depends on the length")
    if options.get("tp") and (ranks.is_running() or "TORCHELASTIC_RUN_ID" in os.environ):
        raise OptionError("speculate follows the clock, and so ranks would take different steps")
    return True


def skips_padding(options: Options) -> bool:
    """It changes an encoder's results at the padding, and so is a default only beside rounding."""
    given = options.get("skip_padding")
    if not isinstance(given, bool | None):
        raise OptionError(f"skip_padding is True or False, not {given!r}")
    return is_rotated(options) if given is None else given


def engine_options(target: Any, options: Options) -> Options:
    """A graph may know a tied weight by any of its names, and an inner model's graph by shorter
    ones, so the patterns are given them all."""
    resolved = compiler_options(options)
    if not isinstance(target, torch.nn.Module):
        return resolved
    if is_sharded(target):
        resolved.pop("tp", None)  # it has its ranks already
    models: list[Any] = [target, *inner_models(target)]
    names: defaultdict[torch.Tensor, list[str]] = defaultdict(list)
    for model in models:
        for name, weight in model.named_parameters(remove_duplicate=False):
            names[weight].append(name)
    skipped: list[Any] = skipped_names(options, list(names.values()))
    # The patterns themselves outlast an adapter, which renames the weights that it wraps.
    skipped += [given for _, given in option_pairs({"quantize_skip": options.get("quantize_skip")})]

    languages = [
        model
        for model in models
        if is_decoder(model) or both_stacks(model) or text_decoder(model) is not None
    ]
    heads = {model.get_output_embeddings() for model in languages} - {None}
    head_names = [name for head in heads for weight in head.parameters() for name in names[weight]]
    head_names += [path for m in languages for path, each in m.named_modules() if each in heads]
    resolved = {"head_name": head_names} | resolved | {"quantize_skip": skipped}
    # C's default for an encoder-decoder, which it cannot tell from graphs of the separate parts.
    if (
        any(map(both_stacks, models))
        and is_rotated(options)
        and options.get("quantize_head") is None
    ):
        resolved["quantize_head"] = False
    return resolved
