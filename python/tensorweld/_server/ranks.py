"""Serving under torchrun: the first rank has the server, and tells the others each step."""

import contextlib
import signal

import torch
import torch.distributed as dist

from .. import _native
from .._files.generator import Generator
from .._runtime.ranks import Transport, start_under_torchrun

_NOTHING, _STOP = 0, -1  # in the place of a message's size


def _send_size(size: int) -> int:
    number = torch.tensor([size])
    dist.broadcast(number, 0)
    return int(number)


class Ranks:
    def __init__(self) -> None:
        start_under_torchrun()
        self._transport = Transport()
        self.is_first = self._transport.rank == 0

    def join(self, engine: "_native.EngineHandle") -> None:
        _native.join_ranks(engine, self._transport, self._transport.rank, self._transport.size)

    def agree(self, number: int) -> int:
        """The least that any rank gives. Their hosts may differ in memory."""
        least = torch.tensor([number])
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)

    def relay(self, message: bytes) -> None:
        _send_size(len(message))
        dist.broadcast(torch.frombuffer(bytearray(message), dtype=torch.uint8), 0)

    def heartbeat(self) -> None:
        """The others' wait would time out, and a rank that is lost should show."""
        _send_size(_NOTHING)

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # one that is lost has stopped
            _send_size(_STOP)

    def follow(self, generator: Generator) -> None:
        """torchrun signals every rank, but the first one's answers are still to be finished."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        while (size := _send_size(_NOTHING)) != _STOP:
            if size != _NOTHING:
                message = bytearray(size)
                dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0)
                generator.follow(bytes(message))
