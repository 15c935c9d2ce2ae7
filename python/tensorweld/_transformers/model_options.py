"""The options that name parts of a model, as its graphs know them."""

from collections import defaultdict
from typing import Any

import torch

from .._fx.distributed import is_sharded
from .._options import Options, option_pairs, skipped_names
from .inner_models import inner_models, is_decoder, text_decoder


def engine_options(target: Any, options: Options) -> Options:
    """A graph may know a tied weight by any of its names, and an inner model's graph by shorter
    ones, so the patterns are given them all."""
    resolved = {key: value for key, value in options.items() if key != "calibration"}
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

    languages = [model for model in models if is_decoder(model) or text_decoder(model) is not None]
    heads = {model.get_output_embeddings() for model in languages} - {None}
    head_names = [name for head in heads for weight in head.parameters() for name in names[weight]]
    head_names += [path for m in languages for path, each in m.named_modules() if each in heads]
    return {"head_name": head_names} | resolved | {"quantize_skip": skipped}
