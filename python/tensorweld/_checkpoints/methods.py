"""Choosing the reader of a quantised checkpoint, by the `quant_method` in its config."""

from collections.abc import Callable, Mapping
from typing import Any

from .float_methods import Fp8, ModelOpt, Mxfp4
from .gptq import Awq, Gptq
from .method import Method
from .scheme_layers import CompressedTensors

_METHODS: dict[str, Callable[[str, Mapping[str, Any]], Method]] = {
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
}


def _method(section: str, config: Mapping[str, Any]) -> Method:
    if (name := config.get("quant_method", config.get("quant_library"))) not in _METHODS:
        raise ValueError(
            f"{section}: the quant_method {name!r} is not supported, only {', '.join(_METHODS)}"
        )
    return _METHODS[name](section, config)


def read_method(config: Any) -> Method | None:
    """None for a float checkpoint. Early writers called the section `compression_config`."""
    for holder in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            if section := getattr(holder, key, None):
                try:
                    return _method(key, section)
                except (AttributeError, TypeError) as error:
                    raise ValueError(f"{key} is malformed: {error}") from None
    return None
