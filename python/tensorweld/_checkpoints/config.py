"""A checkpoint's config.json, and the model that it describes, without storage."""

import difflib
import json
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.core_model_loading import build_glob_alternation
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .._files.hub import CONFIG, Checkpoint, one_line, read_json

NEEDS_TRUST = (
    "it needs the checkpoint's own Python code, which runs only with trust_remote_code=True or "
    "--trust-remote-code"
)

_GENERATIVE = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
# Transformers reads these, though no class declares them.
_UNDECLARED_KEYS = {"rope_theta", "rope_scaling", "quantization_config", "torch_dtype"}


def _suggestion(word: object, known: Collection[str]) -> str:
    near = difflib.get_close_matches(str(word), known, 1, 0.8)
    return f"; did you mean {near[0]!r}?" if near else ""


def _settings(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _cause(error: Exception, fields: dict[str, Any]) -> str:
    """Transformers' classes fail on a wrong value wherever they first use it."""
    if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
        return f"Transformers cannot read it: {error.__context__}"
    if type(error).__name__ == "StrictDataclassClassValidationError":  # it only wraps the cause
        return one_line(error.__cause__)
    if isinstance(error, KeyError | AttributeError):
        unknown = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
        for key, value in _settings(fields):
            if isinstance(value, str) and value == unknown:
                return f"Transformers does not know the {key} {value!r}"
    sizes = {key: x for key, x in _settings(fields) if type(x) is int and not key.endswith("_id")}
    if isinstance(error, ZeroDivisionError) or "negative dimension" in str(error):
        is_zero = isinstance(error, ZeroDivisionError)
        wrong = [f"{key} is {x}" for key, x in sizes.items() if (x == 0 if is_zero else x < 0)]
        if wrong:
            return f"a size must be positive, and {', '.join(wrong)}"
    return one_line(error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")


@contextmanager
def blaming(checkpoint: Checkpoint, file: str = CONFIG) -> Iterator[dict[str, Any]]:
    """Gives a JSON file's fields, and turns a failure into one line that names the file. A GGUF
    file has no such fields, and is itself named."""
    fields = {} if checkpoint.gguf_file else read_json(checkpoint.require(file))
    try:
        yield fields
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        path = checkpoint if checkpoint.gguf_file else os.path.join(str(checkpoint), file)
        raise ValueError(f"{path}: {_cause(error, fields)}") from error


def _own_type_advice(fields: dict[str, Any]) -> str:
    """Some checkpoints give a new model_type to an architecture that Transformers has."""
    names = fields.get("architectures")
    found = (
        getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    )
    kind = getattr(getattr(found, "config_class", None), "model_type", None)
    return (
        f"; for Transformers' own {found.__name__}, set model_type to {kind!r}"
        if found and kind
        else ""
    )


def _check_model_type(checkpoint: Checkpoint, fields: dict[str, Any]) -> None:
    kind, known = fields.get("model_type"), transformers.CONFIG_MAPPING
    if not isinstance(kind, str | None):
        raise ValueError(f"the model_type is {kind!r}, not a string")
    if kind in known:
        return
    if "AutoConfig" in fields.get("auto_map", {}):
        if not checkpoint.trust_remote_code:
            raise ValueError(NEEDS_TRUST + _own_type_advice(fields))
    elif kind is None:
        raise ValueError("it has no model_type")
    else:
        raise ValueError(
            f"Transformers {transformers.__version__} does not know the model_type {kind!r}"
            + _suggestion(kind, list(known.keys()))
        )


def _warn_of_misspelt_keys(fields: dict[str, Any], config: Any) -> None:
    """Transformers keeps a key that it does not know, and uses the default for the right one."""
    known = {*dir(type(config)), *config.attribute_map, *_UNDECLARED_KEYS}
    settable = {*getattr(config, "__dataclass_fields__", ()), *_UNDECLARED_KEYS}
    for key in sorted(fields.keys() - known - settable):
        for near in difflib.get_close_matches(key, settable - fields.keys(), 1, 0.9):
            warnings.warn(f"{CONFIG}: {key!r} is not read; did you mean {near!r}?", stacklevel=2)


def read_config(checkpoint: Checkpoint) -> Any:
    with blaming(checkpoint) as fields:
        _check_model_type(checkpoint, fields)
        if not isinstance(names := fields.get("architectures"), list | None):
            raise ValueError(f"architectures is {names!r}, not a list")
        config = transformers.AutoConfig.from_pretrained(checkpoint.name, **checkpoint.keywords())
        _warn_of_misspelt_keys(fields, config)
        return config


def _own_class(checkpoint: Checkpoint, config: Any) -> Any:
    """From the checkpoint's own code, if it has any and is trusted."""
    offered = getattr(config, "auto_map", None) or {}
    references = [each for auto, each in offered.items() if auto.startswith("AutoModel")]
    named = [each for each in references if each.split(".")[-1] in (config.architectures or ())]
    reference = named[0] if named else offered.get("AutoModelForCausalLM")
    if reference is None or not checkpoint.trust_remote_code:
        return None
    return get_class_from_dynamic_module(reference, checkpoint.name, **checkpoint.keywords())


def _named_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        suits = getattr(found, "config_class", None) or ()
        if isinstance(config, suits):
            return found
    return None


def generative_class(config: Any) -> Any:
    """An encoder's type has such a class too, which would give it a random head."""
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(config), None)
    named = any(_GENERATIVE.search(name) for name in config.architectures or ())
    if is_encoder and not named and not getattr(config, "is_decoder", False):
        return None
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return causal or transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)


def model_class(checkpoint: Checkpoint, config: Any, *, decoder: bool) -> Any:
    """The class that `architectures` names. A `decoder` is the part that turns text into text."""
    with blaming(checkpoint):
        own, named = _own_class(checkpoint, config), _named_class(config)
        generative = None if own else generative_class(config)
        chosen: Any = own or (generative if decoder and generative else named)
        if not own and not named and (names := config.architectures):
            if not generative or not _GENERATIVE.search(names[0]):
                raise ValueError(
                    NEEDS_TRUST
                    if getattr(config, "auto_map", None) and not checkpoint.trust_remote_code
                    else f"Transformers has no {names[0]} for the model_type {config.model_type!r}"
                )
            warnings.warn(
                f"{CONFIG}: Transformers has no {names[0]} for the model_type "
                f"{config.model_type!r}, so this is loaded as {generative.__name__}",
                stacklevel=2,
            )
        chosen = chosen or generative or transformers.MODEL_MAPPING[type(config)]
        if decoder and (config.is_encoder_decoder or not chosen.can_generate()):
            advice = "; export it with its weights, and run that file" * chosen.can_generate()
            raise ValueError(
                f"this is a {chosen.__name__}, and not a decoder-only language model{advice}"
            )
        return chosen


def build_skeleton(checkpoint: Checkpoint, cls: Any, config: Any, dtype: torch.dtype) -> Any:
    """Each tensor is on the meta device, in the dtype that Transformers would load it in."""
    if cls.config_class is config.sub_configs.get("text_config", False):
        config = config.get_text_config()
    with blaming(checkpoint), torch.device("meta"):
        model = cls._from_config(config, dtype=dtype)
    if in_fp32 := list(model._get_dtype_plan(dtype)):
        pattern = build_glob_alternation(in_fp32)[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and pattern.search(name):
                tensor.data = tensor.data.float()
    return model
