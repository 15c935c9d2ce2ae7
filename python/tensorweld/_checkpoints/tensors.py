"""The tensors in a checkpoint's files."""

import math
from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from .._files.hub import Checkpoint, one_line, refuse_pointer

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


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
        self._checkpoint = checkpoint
        self.left: dict[str, Tensor] = {}
        self.saved_as: dict[str, str] = {}  # of the layers and tensors that have been renamed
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
        return ValueError(f"{self._checkpoint}: the tensor {self.saved_name(name)} {complaint}")

    def shape_error(self, name: str, shape: Sequence[int], wanted: Sequence[int]) -> ValueError:
        return self.error(name, f"has the shape {list(shape)}, not {list(wanted)} as configured")

    def float_dtype(self) -> torch.dtype:
        """That of the weights which are not quantised."""
        dtypes = (tensor.dtype for name, tensor in self.left.items() if name.endswith(".weight"))
        return next((dtype for dtype in dtypes if dtype in FLOATS), torch.float32)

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

    def drop_zero_point(self, name: str) -> None:
        """Early writers stored the zero point of a symmetric scheme too."""
        if name in self.left and self.left.pop(name).float().any():
            raise self.error(name, "is not zero, though its scheme is symmetric")
