"""Ranks that are the processes of `torch.distributed`."""

import datetime
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

Messages = Sequence[tuple[int, memoryview]]

_TAG = 0x7477  # keeps our messages apart from the program's own


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def start_under_torchrun() -> None:
    """For a program that asks for `tp`, and has no process group of its own."""
    launched = dist.is_available() and dist.is_torchelastic_launched()
    if launched and not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        dist.init_process_group("gloo")


def thread_limit(processors: int) -> int:
    """PyTorch's own count. But torchrun sets that to 1 for every rank, unless it was chosen, and
    would leave the other processors idle; so a rank takes its share, and says so."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if dist.is_available() else 1
    share, chosen = processors // max(ranks, 1), torch.get_num_threads()
    if ranks <= 1 or share <= 1 or chosen > 1 or not dist.is_torchelastic_launched():
        return chosen
    warnings.warn(
        f"under torchrun PyTorch has one thread, and tensorweld takes {share} for each of this "
        f"host's {ranks} ranks; the option threads chooses another number",
        stacklevel=1,
    )
    return share


def _bytes(memory: memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


class Transport:
    """The functions of a tw_transport, over the default process group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        if not any(name in dist.get_backend_config() for name in ("cpu:", "gloo", "mpi")):
            raise RuntimeError(
                "tensorweld's ranks need a process group with a CPU backend, such as gloo, "
                f"and this one has {dist.get_backend_config()}"
            )

    def start(self, sends: Messages, receives: Messages) -> list[Any] | None:
        try:
            works = [dist.irecv(_bytes(memory), peer, tag=_TAG) for peer, memory in receives]
            return works + [dist.isend(_bytes(memory), peer, tag=_TAG) for peer, memory in sends]
        except RuntimeError:  # a connection is closed, which C reports
            return None

    def finish(self, works: list[Any], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        try:
            for work in works:  # a timeout of zero would stand for the default
                work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
        except RuntimeError:
            return False
        return True
