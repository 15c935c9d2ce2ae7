"""The scheme that a config's `quantization_config` amounts to, for an estimate."""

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


def stored_scheme(config: Mapping[str, Any]) -> str | None:
    stored = config.get("quantization_config") or config.get("text_config", {}).get(
        "quantization_config"
    )
    if not stored:
        return None
    method = stored.get("quant_method")
    group: Any = next(iter((stored.get("config_groups") or {}).values()), {})
    weights = group.get("weights") or {"type": "int", "num_bits": stored.get("bits")}
    types: Any = weights.get("type"), weights.get("num_bits"), bool(group.get("input_activations"))
    algorithm = {"FP8": "fp8", "NVFP4": "nvfp4"}.get(stored.get("quant_algo"))
    if scheme := _BY_METHOD.get(method) or algorithm or _BY_TYPES.get(types):
        return scheme
    warnings.warn(
        f"no scheme is known for the config's quantization_config ({method}), so its weights "
        "count as floats: give quantize",
        stacklevel=1,
    )
    return None


def scheme_of_checkpoint(checkpoint: Checkpoint) -> str | None:
    """The graph of a GGUF file has its types already."""
    return None if checkpoint.gguf_file else stored_scheme(read_json(checkpoint.require(CONFIG)))
