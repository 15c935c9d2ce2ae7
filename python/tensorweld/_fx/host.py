"""Which of a dialect's operators the running process can call."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._torch import OpOverload
from . import calls

# Kernels of one schema and meaning, each for some of a vendor's devices.
_VARIANTS = {"vllm.qkv_rmsnorm_rope": ["vllm.qkv_rmsnorm_rope_simt"]}


class Unfit(Exception):
    """A new call cannot be made. Its cause is the error to show, if no other fusion will do."""

    def __init__(self, operator: str, reason: str) -> None:
        super().__init__(reason)
        self.operator = operator


def is_vendors(name: str) -> bool:
    """Whether a step calls a kernel that is neither ours nor PyTorch's."""
    return "." in name and not name.startswith(("aten.", "prims.", "tensorweld."))


class HostOperators:
    def __init__(self, ruled_out: Mapping[str, str] | None = None) -> None:
        """`ruled_out` has the reason for each operator that is not to be called, though it may be
        registered."""
        self._ruled_out = dict(ruled_out or {})

    def find(self, name: str) -> OpOverload | None:
        allowed = [each for each in (name, *_VARIANTS.get(name, ())) if each not in self._ruled_out]
        return next(filter(None, map(calls.find_operator, allowed)), None)

    def require(self, name: str) -> OpOverload:
        return self.find(name) or calls.require_operator(name)

    def missing(self, steps: Iterable[Mapping[str, Any]]) -> dict[str, str]:
        """The operators of these steps that cannot be called, each with the reason."""
        names = dict.fromkeys(step.get("operator", "") for step in steps)
        return {
            name: self._ruled_out.get(name, f"this process has not registered {name}")
            for name in names
            if is_vendors(name) and self.find(name) is None
        }
