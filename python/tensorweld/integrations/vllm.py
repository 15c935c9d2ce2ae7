"""A PassManager as one of vLLM's custom passes."""

import hashlib
from typing import Any

from torch.fx import Graph

from .._rewrite.manager import PassManager
from ._vllm import compile_range, inductor_pass


class FusionPass(inductor_pass().InductorPass):  # type: ignore[misc]
    """For `inductor_compile_config["post_grad_custom_post_pass"]`. It takes a PassManager, or the
    options for a new one, and keeps it as `manager`."""

    def __init__(self, manager: PassManager | None = None, **options: Any) -> None:
        if manager is not None and options:
            raise TypeError("FusionPass takes a PassManager or options, but not both")
        self.manager = manager or PassManager(**options)

    def __call__(self, graph: Graph) -> None:
        self.manager(graph, compile_range())

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        """Each rule has a threshold of its own."""
        return True

    def uuid(self) -> str:
        """Changes with the rules, the options and the range of token counts."""
        tokens = compile_range()
        ends = None if tokens is None else (tokens.start, tokens.end)
        return hashlib.sha256(f"{self.manager.uuid()} {ends}".encode()).hexdigest()
