"""Loading a float checkpoint. Transformers does it, and what it would only log is refused here."""

import inspect
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._files.hub import Checkpoint, one_line
from .saved_names import SavedNames
from .tensors import Tensors, are_same

_MOST_NAMED = 5
_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed")  # of BatchNorm and of SpecAugment


@contextmanager
def _without_load_report() -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _check_stored(names: SavedNames, tensors: Tensors) -> None:
    """Before anything is allocated, which with a wrong config might be all the memory there is."""
    origins: dict[str, str] = {}
    for saved, tensor in tensors.left.items():
        name, conversion = names.place(saved)
        if (placeholder := names.placeholders.get(name)) is None:
            continue
        if name.endswith("weight") and placeholder.is_floating_point() > tensor.is_floating_point():
            raise tensors.error(saved, f"is {tensor.dtype}, but there is no quantization_config")
        if conversion:
            continue
        if tensor.shape != placeholder.shape:
            raise tensors.shape_error(saved, tensor.shape, placeholder.shape)
        if (first := origins.setdefault(name, saved)) != saved and not are_same(
            tensors.left[first], tensor
        ):
            raise tensors.error(saved, f"is also there as {first}, with other values")


def _blame_a_part(names: SavedNames, tensors: Tensors) -> None:
    """Transformers names a stack that it could not make. This names the expert that is at fault."""
    kinds = {re.sub(r"\.\d+\.", ".", name) for name in tensors.left}
    for name, wanted in names.as_saved().items():
        if names.place(name)[1] and re.sub(r"\.\d+\.", ".", name) in kinds:
            if name not in tensors.left:
                raise tensors.error(name, "is missing")
            if tensors.left[name].shape != wanted.shape:
                raise tensors.shape_error(name, tensors.left[name].shape, wanted.shape)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def warn_of_unused(checkpoint: Checkpoint, saved: list[str]) -> None:
    if saved:
        listed = _listed(sorted(saved))
        warnings.warn(
            f"{checkpoint}: the model, as configured, does not use {listed}", stacklevel=2
        )


def _report_unused(
    checkpoint: Checkpoint, unused: set[str], names: SavedNames, tensors: Tensors
) -> None:
    """Spare heads and layers are common, and harmless. A layer's own bias or scale is neither."""
    saved_names = {names.place(saved)[0]: saved for saved in tensors.left}
    for name in sorted(unused & saved_names.keys()):
        saved, weight = saved_names[name], name.rpartition(".")[0] + ".weight"
        if weight in names.placeholders and tensors.left[saved].float().any():
            raise tensors.error(saved, "is unexpected: its layer, as configured, would ignore it")
    warn_of_unused(checkpoint, [saved_names.get(name, name) for name in unused])


def _drop_absent_poolers(model: Any, missing: set[str]) -> set[str]:
    """Returns their tensors' names. An encoder's pooler is optional unless a head reads it."""
    dropped: set[str] = set()
    for path, owner in list(model.named_modules()) if model.can_generate() else [("", model)]:
        is_optional = "add_pooling_layer" in inspect.signature(type(owner).__init__).parameters
        if is_optional and (pooler := getattr(owner, "pooler", None)) is not None:
            own = set(pooler.state_dict(prefix=f"{path}.pooler.".lstrip(".")))
            if own and own <= missing:
                owner.pooler, dropped = None, dropped | own
    return dropped


def load_floats(checkpoint: Checkpoint, skeleton: Any, tensors: Tensors, dtype: torch.dtype) -> Any:
    """A model like `skeleton`, which has no storage."""
    names = SavedNames(skeleton)
    _check_stored(names, tensors)
    try:
        with _without_load_report():
            model, found = type(skeleton).from_pretrained(
                checkpoint.name,
                config=skeleton.config,
                dtype=dtype,
                generation_config=getattr(skeleton, "generation_config", None),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # they are code from the hub, which a trace cannot see into
                **checkpoint.keywords(),
            )
    except RuntimeError as error:
        _blame_a_part(names, tensors)
        raise ValueError(f"{checkpoint}: {one_line(error)}") from error
    absent = {key for key in found["missing_keys"] if not key.endswith(_FOR_TRAINING)}
    missing = sorted(absent - _drop_absent_poolers(model, absent)) if absent else []
    if missing or found["mismatched_keys"]:
        _blame_a_part(names, tensors)
    if missing and tensors.is_quantised(tensors.saved_name(missing[0]).rpartition(".")[0]):
        raise tensors.error(missing[0], "is stored quantised, but there is no quantization_config")
    if missing:
        others = f", as are {_listed(missing[1:])}" if missing[1:] else ""
        raise tensors.error(missing[0], f"is missing{others}")
    if found["mismatched_keys"]:
        raise tensors.shape_error(*min(found["mismatched_keys"]))
    _report_unused(checkpoint, set(found["unexpected_keys"]), names, tensors)
    return model
