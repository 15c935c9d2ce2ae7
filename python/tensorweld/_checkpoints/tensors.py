"""The tensors in a checkpoint's files."""

import math
from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from .._files.hub import Checkpoint, one_line, refuse_pointer

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)

_NARROW_SCALES = (torch.float8_e4m3fn, torch.float8_e8m0fnu)
_QUANTISED_PARTS = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight", "qzeros")
_NAN_EXPONENT = 255


def _read(path: str) -> dict[str, Tensor]:
    refuse_pointer(path)
    try:
        return dict(load_file(path) if path.endswith(".safetensors") else load_state_dict(path))
    except MemoryError:
        raise
    except Exception as error:  # the readers raise many kinds
        raise OSError(f"{path} is cut short or damaged: {one_line(error)}") from None


def are_same(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, which holds for NaN and for dtypes that PyTorch cannot compare."""
    is_alike = a.dtype == b.dtype and a.shape == b.shape
    return is_alike and torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (a, b)))


class Tensors:
    """The checkpoint's tensors that have not been taken yet. They are mapped, not read."""

    def __init__(self, checkpoint: Checkpoint, paths: Sequence[str]) -> None:
        self.checkpoint = checkpoint
        self.left: dict[str, Tensor] = {}
        self.saved_as: dict[str, str] = {}  # of the layers and tensors that have been renamed
        self.rearranged: set[str] = set()  # those that no longer have their saved layout
        homes: dict[str, str] = {}
        for path in paths:
            for name, tensor in _read(path).items():
                if name in self.left and not are_same(self.left[name], tensor):
                    raise self.error(name, f"has different values in {homes[name]} and {path}")
                self.left[name], homes[name] = tensor, path

    def saved_name(self, name: str) -> str:
        layer, dot, part = name.rpartition(".")
        return self.saved_as.get(name) or self.saved_as.get(layer, layer) + dot + part

    def error(self, name: str, complaint: str) -> ValueError:
        return ValueError(f"{self.checkpoint}: the tensor {self.saved_name(name)} {complaint}")

    def shape_error(self, name: str, shape: Sequence[int], wanted: Sequence[int]) -> ValueError:
        return self.error(name, f"has the shape {list(shape)}, not {list(wanted)} as configured")

    def float_dtype(self) -> torch.dtype:
        """That of the weights which are not quantised."""
        dtypes = (tensor.dtype for name, tensor in self.left.items() if name.endswith(".weight"))
        return next((dtype for dtype in dtypes if dtype in FLOATS), torch.float32)

    def has_layer(self, layer: str) -> bool:
        return any(name.startswith(f"{layer}.") for name in self.left)

    def is_quantised(self, layer: str) -> bool:
        return any(f"{layer}.{part}" in self.left for part in _QUANTISED_PARTS)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self.left[name].shape) if name in self.left else None

    def take(self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> Tensor:
        if name not in self.left:
            raise self.error(name, "is missing")
        tensor = self.left.pop(name)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise self.error(name, f"has the dtype {tensor.dtype}, not {wanted}")
        # Writers differ on the rank of a single number.
        if tensor.shape != tuple(shape) and not tensor.numel() == math.prod(shape) == 1:
            raise self.shape_error(name, tensor.shape, shape)
        return tensor.reshape(shape)

    def take_like(self, name: str, placeholder: Tensor) -> Tensor:
        dtypes = FLOATS if placeholder.is_floating_point() else [placeholder.dtype]
        return self.take(name, placeholder.shape, dtypes).to(placeholder.dtype)

    def take_scales(self, name: str, shape: Sequence[int]) -> Tensor:
        """Those of one byte become bf16, which holds them exactly."""
        scales = self.take(name, shape, FLOATS + _NARROW_SCALES)
        scales = scales if scales.dtype in FLOATS else scales.bfloat16()
        if not scales.isfinite().all():
            raise self.error(name, "has a scale that is not a finite number")
        return scales

    def take_exponents(self, name: str, shape: Sequence[int]) -> Tensor:
        """The scales of MXFP4."""
        exponents = self.take(name, shape, [torch.uint8])
        if exponents.max() == _NAN_EXPONENT:
            raise self.error(name, "has a scale that is not a finite number")
        return exponents

    def drop_zero_point(self, name: str) -> None:
        """Early writers stored the zero point of a symmetric scheme too."""
        if name in self.left and self.left.pop(name).float().any():
            raise self.error(name, "is not zero, though its scheme is symmetric")
