"""PyTorch's weights as an engine knows them.

A packed copy is kept under its weight's identity, for as long as its version stays the same.
PyTorch's own counter misses writes through `.data`, by a fused optimiser and under
`inference_mode`, so a version also covers a fingerprint of the weight's contents.
"""

import contextlib
import itertools
import mmap
import tempfile
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _native
from .._fx.text import DTYPE_CODES
from .._storage import cache_folder
from .._torch import version_counter

if TYPE_CHECKING:
    from .._native import EngineHandle

_WHOLE = "_tensorweld_whole"
_has_parts = False  # whether note_part has ever been called


def note_part(part: Tensor, whole: Tensor) -> None:
    """A DTensor counts its changes on itself, and not on its local part."""
    global _has_parts
    _has_parts = True
    vars(part)[_WHOLE] = weakref.ref(whole)


def is_part_of_parameter(value: object) -> bool:
    return hasattr(value, _WHOLE)


def _writes(tensor: Tensor) -> int:
    """Those that PyTorch has counted."""
    own = 0 if tensor.is_inference() else version_counter(tensor)
    owner = vars(tensor).get(_WHOLE)
    whole = owner and owner()
    return own if whole is None else own + _writes(whole)


def _state_of(weights: Sequence[Tensor]) -> int:
    """A digest of which they are, where they lie, and their counted writes. Each step asks this, so
    no function of Python's runs for each weight unless one must."""
    if not _has_parts:
        with contextlib.suppress(RuntimeError):  # an inference tensor has no counter
            return _native.digest(weights, (Tensor.data_ptr, Tensor.stride, version_counter))
    return _native.digest(weights, (Tensor.data_ptr, Tensor.stride, _writes))


def describe(tensor: Tensor, identity: int = 0, version: int = 0) -> bytes:
    """As a tw_tensor."""
    code = DTYPE_CODES.get(tensor.dtype, -1)
    if not tensor.is_cpu or code < 0:
        raise ValueError(f"tensorweld has no kernels for {tensor.dtype} on {tensor.device}")
    address = tensor.data_ptr()
    return _native.describe(address, code, tensor.shape, tensor.stride(), identity, version)


def _mapped_copy(weight: Tensor, offset: int, mapping: mmap.mmap) -> Tensor:
    flat = torch.frombuffer(mapping, dtype=weight.dtype, count=weight.numel(), offset=offset)
    return flat.as_strided(weight.shape, weight.stride())


def _write_to_file(weights: Sequence[Tensor]) -> tuple[list[int], mmap.mmap]:
    """Their offsets in a file that has no name, and so goes with the process. It is not in the
    usual temporary folder, which is often memory."""
    folder = cache_folder("released")
    folder.mkdir(parents=True, exist_ok=True)
    offsets = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for weight in weights:
            offsets.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            flat = weight.detach().as_strided([weight.numel()], [1])
            file.write(flat.view(torch.uint8).numpy().data)
        file.flush()
        return offsets, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _is_dense(weight: Tensor) -> bool:
    order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return weight.numel() > 0 and weight.permute(order).is_contiguous()


class Weights:
    """Those of one engine. A packed copy lasts as long as its weight's storage."""

    def __init__(self, engine: "EngineHandle") -> None:
        self._engine = engine
        self.epoch = 0  # changes when descriptions that were made earlier may be wrong
        self.doubts = 0
        self._serials = itertools.count(1)
        # By a storage's id, the identity of the weight at each address in it.
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], dict[int, int]]] = {}
        # By identity and layout, the last thorough fingerprint.
        self._contents: defaultdict[int, dict[object, int]] = defaultdict(dict)
        self._released: set[int] = set()

    def _identities(self, weight: Tensor) -> dict[int, int]:
        storage = weight.untyped_storage()
        key, owner = id(storage), weakref.ref(self)

        def forget(_: object) -> None:
            if weights := owner():
                weights._forget(weights._storages.pop(key)[1].values())

        return self._storages.setdefault(key, (weakref.ref(storage, forget), {}))[1]

    def _identity(self, weight: Tensor) -> int:
        return self._identities(weight).setdefault(weight.data_ptr(), next(self._serials))

    def _forget(self, identities: Iterable[int]) -> None:
        self.epoch += 1  # another storage may take the address of one that has died
        for identity in list(identities):
            _native.release_weights(self._engine, identity)
            self._contents.pop(identity, None)

    def doubt(self) -> None:
        """Has each program's next run look at its weights thoroughly."""
        self.doubts += 1

    def drop_packed(self, weights: Iterable[Tensor] | None = None) -> None:
        """The copies of these weights, or of all."""
        keys = (
            list(self._storages) if weights is None else [id(w.untyped_storage()) for w in weights]
        )
        for _, identities in filter(None, map(self._storages.get, keys)):
            self._forget(identities.values())

    def describe(self, weight: Tensor, thorough: bool) -> tuple[bytes, bool]:
        """Its description, and whether it is released. Reading a released weight would load its
        pages again, but the system knows whether any of them was written."""
        identity, plain = self._identity(weight), describe(weight)
        if thorough and identity in self._released and not _native.is_file_backed(plain):
            self._released.remove(identity)
        is_released = identity in self._released
        contents, layout = self._contents[identity], (weight.shape, weight.stride())
        if layout not in contents or (thorough and not is_released):
            contents[layout] = _native.fingerprint(plain, True)
        version = hash((_writes(weight), _native.fingerprint(plain, False), contents[layout]))
        return describe(weight, identity, version % 2**64), is_released

    def _move_to_file(self, weights: Sequence[Tensor]) -> None:
        offsets, mapping = _write_to_file(weights)
        for weight, offset in zip(weights, offsets, strict=True):
            identity, old = self._identity(weight), weight.data_ptr()
            del self._identities(weight)[old]  # so that the packed copy outlives the old storage
            with torch.inference_mode(weight.is_inference()):
                weight.data = _mapped_copy(weight, offset, mapping)
            self._identities(weight)[weight.data_ptr()] = identity
            _native.move_weights(self._engine, identity, old, weight.data_ptr())

    def release(self, weights: Sequence[Tensor], *, may_write: bool = True) -> int:
        """Gives back their memory, and returns the bytes that were not released before. They keep
        their values, in the file that they were mapped from, or else in one that is written now."""
        fresh = [weight for weight in weights if not self.describe(weight, thorough=True)[1]]
        in_memory = [w for w in fresh if _is_dense(w) and not _native.is_file_backed(describe(w))]
        try:
            if in_memory and may_write:
                self._move_to_file(in_memory)
        except OSError as error:
            warnings.warn(f"tensorweld keeps the weights in memory: {error}", stacklevel=2)
        mapped = [weight for weight in weights if _native.is_file_backed(describe(weight))]
        _native.unload(b"".join(map(describe, mapped)))
        self._released.update(map(self._identity, mapped))
        self.epoch += 1
        return sum(weight.nbytes for weight in fresh if self._identity(weight) in self._released)


@dataclass(frozen=True)
class _Described:
    ids: Sequence[int] = ()
    state: int | None = None
    epoch: int = 0
    whole: bytes = b""
    resident: bytes = b""
    released: bytes = b""
    edges: int = 0
    contents: int | None = None  # of the resident ones, if they were read thoroughly


class Descriptions:
    """Those of one program's weights, which are made again only after a change."""

    def __init__(self, owner: Weights) -> None:
        self._owner = owner
        self._last = _Described()
        self._doubts = owner.doubts

    @property
    def ids(self) -> list[int]:
        """Of the weights that were described last."""
        return list(self._last.ids)

    def trusted(self, described: bytes) -> bytes | None:
        """Earlier descriptions, without a look at the weights. None if others were made since,
        or if the engine has heard of a change, as it does when a weight's memory is freed."""
        last, owner = self._last, self._owner
        is_current = (last.epoch, self._doubts) == (owner.epoch, owner.doubts)
        return described if is_current and described is last.whole else None

    def of(self, weights: Sequence[Tensor], thorough: bool) -> bytes:
        """Unless it is `thorough`, this reads only both ends of each weight."""
        last, thorough = self._last, thorough or self._doubts != self._owner.doubts
        self._doubts = self._owner.doubts
        state = _state_of(weights)
        is_same = (state, self._owner.epoch) == (last.state, last.epoch)
        if is_same and _native.fingerprint(last.whole, False) == last.edges:
            if not thorough or (
                _native.fingerprint(last.resident, True) == last.contents
                and _native.is_file_backed(last.released)
            ):
                return last.whole
            self._owner.epoch += 1  # the engine's other programs may not look as closely
        described = [self._owner.describe(weight, thorough) for weight in weights]
        whole = b"".join(each for each, _ in described)
        resident = b"".join(each for each, is_released in described if not is_released)
        self._last = _Described(
            list(map(id, weights)),
            state,
            self._owner.epoch,
            whole,
            resident,
            b"".join(each for each, is_released in described if is_released),
            _native.fingerprint(whole, False),
            _native.fingerprint(resident, True) if thorough else None,
        )
        return whole
