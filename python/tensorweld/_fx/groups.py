"""Groups of ranks that a graph knows only by name, as vLLM's collectives do."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from .._torch import OpOverload, collective_backend, process_group
from .calls import DEFAULT, Arguments, parameters_of

_MOST_RANKS = 64


def _vllms_group(name: str) -> Any:
    known = getattr(sys.modules.get("vllm.distributed.parallel_state"), "_groups", {})
    return known[name]() if name in known else None


def _communicator(name: str, device: torch.device) -> str:
    """The name by which HCCL knows the group."""
    group = _vllms_group(name)
    if group is None:
        raise LookupError(f"it needs an HCCL communicator, and vLLM has no group '{name}'")
    backend = collective_backend(group.device_group, device)
    return str(backend.get_hccl_comm_name(group.rank_in_group))


def _look_up(name: str) -> tuple[int, int] | None:
    """This rank's place in the group, and the group's size."""
    if group := _vllms_group(name):
        return group.rank_in_group, group.world_size
    try:
        group = process_group(name)
        return dist.get_rank(group), dist.get_world_size(group)
    except (AttributeError, RuntimeError, ValueError):
        return None


class Groups:
    """The IR knows a group by its ranks, so each name gets numbers of its own."""

    def __init__(self, tp: int | None) -> None:
        self._tp = tp
        self._names: list[str] = []

    def _guess(self, size: int | None) -> tuple[int, int] | None:
        """A group that no one knows has consecutive ranks, and without a size, all of them."""
        running = dist.is_available() and dist.is_initialized()
        size = size or self._tp or (dist.get_world_size() if running else None)
        return None if size is None else (dist.get_rank() % size if running else 0, size)

    def describe(self, arguments: Arguments) -> Arguments:
        """The further arguments of a call that names a group."""
        given = {str(keyword).removesuffix(DEFAULT): value for keyword, value in arguments}
        name, size = given.get("group_name"), given.get("world_size")
        if not isinstance(name, str):
            return []
        found = _look_up(name) or self._guess(size if type(size) is int else None)
        if name not in self._names:
            self._names.append(name)
        first = _MOST_RANKS * self._names.index(name)
        rank, ranks = (
            (first + found[0], [*range(first, first + found[1])]) if found else (None, None)
        )
        return [(f"our_rank{DEFAULT}", rank), (f"our_group{DEFAULT}", ranks)]

    def restore(self, operator: OpOverload, given: dict[str, Any], device: torch.device) -> None:
        """Where a new call has a group's ranks for a string, gives it the group's name. A kernel
        that does not call that `group_name` talks to the group's communicator itself."""
        for key, parameter in parameters_of(operator).items():
            ranks = given.get(key)
            if not (parameter.is_string and isinstance(ranks, list)):
                continue
            if not self._names:
                raise NotImplementedError("the graph's collectives are not in this dialect")
            name = self._names[ranks[0] // _MOST_RANKS]
            given[key] = name if key == "group_name" else _communicator(name, device)
