"""The scheme that a config's `quantization_config` amounts to, for an estimate."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from .._files.hub import CONFIG, Checkpoint, read_json

# Only a deployment has these. One step is estimated with the nearest of the compiler's schemes.
NEAREST_COMPILED = {"nvfp4": "mxfp4"}

_BY_METHOD = {"fp8": "fp8", "fbgemm_fp8": "fp8", "mxfp4": "mxfp4"}
_BY_TYPES = {
    ("float", 8, True): "fp8",
    ("float", 8, False): "w8a16",
    ("float", 4, True): "nvfp4",
    ("float", 4, False): "mxfp4a16",
    ("int", 8, True): "w8a8",
    ("int", 8, False): "w8a16",
    ("int", 4, True): "w4a8",
    ("int", 4, False): "w4a16",
}
_BY_NAME = {
    "FP8": "fp8",
    "FP8_DYNAMIC": "fp8",
    "FP8_BLOCK": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "mxfp4a16",
    "NVFP4A16": "mxfp4a16",
} | {name.upper(): name for name in ("w8a8", "w8a16", "w4a8", "w4a16")}

_MODELOPT_CONFIG = "hf_quant_config.json"
_EXCEPTIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
# The linears of attention and of MLPs. An estimate leaves a checkpoint's other layers as they are.
_LARGE_LAYERS = re.compile(r"attn|attention|_proj|expert(?!_gate)|mlp(?!\W+\w*(gate\b|router))")
_OTHER_LAYERS = re.compile(r"vis(ion|ual)|audio|projector|^mlp\d|mtp|norm|conv|bias|A_log")


def _warn(message: str) -> None:
    warnings.warn(f"the config's quantization_config {message}", stacklevel=2)


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _scheme_of_group(name: str, group: Any) -> str | None:
    """A group that only lists its layers is named after its scheme."""
    weights = _mapping(_mapping(group).get("weights"))
    if not weights:
        return _BY_NAME.get(name)
    types: Any = weights.get("type"), weights.get("num_bits"), bool(group.get("input_activations"))
    return _BY_TYPES.get(types)


def _of_groups(stored: Mapping[str, Any]) -> set[str | None]:
    return {_scheme_of_group(*each) for each in _mapping(stored.get("config_groups")).items()}


def _schemes_in(stored: Mapping[str, Any]) -> list[str]:
    """The narrowest first."""
    named = _BY_METHOD.get(str(stored.get("quant_method")))
    named = named or _BY_NAME.get(str(stored.get("quant_algo")))
    types: Any = "int", stored.get("bits"), False
    found = {named} if named else _of_groups(stored) or {_BY_TYPES.get(types)}
    return sorted(filter(None, found), key=lambda name: ("4" not in name, name))


def _warn_of_the_rest(stored: Mapping[str, Any], scheme: str, has_experts: bool) -> None:
    of_groups = _of_groups(stored)
    if len(of_groups) > 1:
        names = sorted(name or "an unknown scheme" for name in of_groups)
        _warn(f"has layers in {' and '.join(names)}, but all count as {scheme}")
    lists = (stored[key] for key in _EXCEPTIONS if isinstance(stored.get(key), list))
    kept = [str(name) for names in lists for name in names]
    kept = [x for x in kept if _LARGE_LAYERS.search(x) and not _OTHER_LAYERS.search(x)]
    if has_experts and "4" in scheme:  # a deployment then leaves attention too
        kept = [name for name in kept if not re.search("attn|attention", name)]
    if kept:
        _warn(f"leaves layers such as {kept[0]!r} in floats, but they count as {scheme}")
    has_cache = stored.get("kv_cache_scheme") or stored.get("kv_cache_quant_algo")
    if has_cache and scheme not in ("fp8", "nvfp4"):
        _warn("quantises the KV cache too: give a deployment kv_cache")


def stored_scheme(config: Mapping[str, Any], beside: Any = None) -> str | None:
    """`beside` stands in for a `quantization_config` that the config lacks."""
    text = _mapping(config.get("text_config"))
    given = config.get("quantization_config") or text.get("quantization_config") or beside
    if not given:
        return None
    stored = _mapping(given)
    if not (schemes := _schemes_in(stored)):
        method = stored.get("quant_method", stored.get("quant_algo")) if stored else given
        _warn(f"({method}) has no known scheme, so its weights count as floats: give quantize")
        return None
    has_experts = any("experts" in key and value for key, value in {**config, **text}.items())
    _warn_of_the_rest(stored, schemes[0], has_experts)
    return schemes[0]


def scheme_of_checkpoint(checkpoint: Checkpoint) -> str | None:
    """The graph of a GGUF file has its types already."""
    if checkpoint.gguf_file:
        return None
    config, modelopt = read_json(checkpoint.require(CONFIG)), checkpoint.find(_MODELOPT_CONFIG)
    return stored_scheme(config, modelopt and read_json(modelopt).get("quantization"))
