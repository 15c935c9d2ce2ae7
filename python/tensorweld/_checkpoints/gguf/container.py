"""A GGUF file's metadata and its tensors' bytes, from one file or from the parts of a split one.

The reader of the `gguf` package is not used: it takes many seconds over a vocabulary, and trusts
the counts in a damaged file.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from ..._files.hub import GGUF_MAGIC, Checkpoint, refuse_pointer

MOST_HEADER_BYTES = 2**27
MOST_ENTRIES = 2**16  # keys, and also tensors
MOST_ITEMS = 2**22  # of an array
MOST_DIMENSIONS = 4

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_KINDS = {int: "whole number", float: "number", bool: "boolean", str: "string"}

Value = TypeVar("Value", int, float, bool, str)


@dataclass(frozen=True)
class Stored:
    """`shape` is in PyTorch's order, and `kind` is a type's name, such as Q4_K."""

    name: str
    kind: str
    shape: tuple[int, ...]
    blocks: NDArray[np.uint8]  # [blocks, bytes], and mapped


def _is_a(value: object, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]
    return type(value) is kind


@dataclass(frozen=True)
class File:
    metadata: dict[str, Any]
    tensors: dict[str, Stored]

    def find(self, key: str, kind: type[Value]) -> Value | None:
        value = self.metadata.get(key)
        if value is not None and not _is_a(value, kind):
            raise ValueError(f"{key} is {value!r:.60}, not a {_KINDS[kind]}")
        return value

    def require(self, key: str, kind: type[Value]) -> Value:
        if (value := self.find(key, kind)) is None:
            raise ValueError(f"it has no {key}")
        return value

    def array(self, key: str, kind: type[Value]) -> list[Value]:
        """Empty if the key is absent."""
        values = self.metadata.get(key, [])
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise ValueError(f"{key} is not an array of {_KINDS[kind]}s")
        return values


class _Header:
    """Reads values in turn."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._end = data, min(len(data), MOST_HEADER_BYTES)
        self.position = 0

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise ValueError("its header runs past the end of the file")
        if self.position > self._end:
            raise ValueError(f"its header has more than {MOST_HEADER_BYTES} bytes")
        return self._data[start : self.position]

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str, most: int, what: str) -> int:
        if (count := int(self.number(code))) > most:
            raise ValueError(f"it counts {count} {what}, and the limit is {most}")
        return count

    def string(self) -> str:
        try:
            return self._take(int.from_bytes(self._take(8), "little")).decode()
        except UnicodeDecodeError:
            raise ValueError(f"the string before byte {self.position} is not UTF-8") from None

    def name(self, taken: dict[str, Any]) -> str:
        name = self.string()
        if not name.isprintable() or len(name) > 256:
            raise ValueError(f"{name!r:.60} is not a name")
        if name in taken:
            raise ValueError(f"it has {name} twice")
        return name

    def value(self, key: str) -> Any:
        kind, count = self.number("I"), None
        if kind == _ARRAY:
            kind, count = self.number("I"), self.count("Q", MOST_ITEMS, f"items in {key}")
        if kind == _STRING:
            return self.string() if count is None else [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            what = "arrays within an array" if kind == _ARRAY else f"the unknown type {kind}"
            raise ValueError(f"{key} has {what}")
        return self.number(_NUMBERS[kind]) if count is None else self.numbers(_NUMBERS[kind], count)


class _UnsupportedError(Exception):
    """The file may well be whole."""


def _check_version(header: _Header) -> None:
    _, version = header.numbers("I", 2)
    if version in (2 << 24, 3 << 24):
        raise _UnsupportedError("it is big-endian, which is not supported")
    if version not in (2, 3):
        raise _UnsupportedError(f"it is GGUF version {version}, and only 2 and 3 are supported")


def _block_layout(name: str, shape: tuple[int, ...], number: int) -> tuple[str, int, int]:
    """The type's name, the count of blocks, and the bytes in each."""
    if number not in gguf.GGML_QUANT_SIZES:
        raise _UnsupportedError(
            f"the tensor {name} has the type {number}, which the gguf package does not know; "
            "forks of llama.cpp have types of their own"
        )
    known = gguf.GGMLQuantizationType(number)
    kind, (values, size) = known.name, gguf.GGML_QUANT_SIZES[known]
    if not shape or 0 in shape or shape[-1] % values:
        raise ValueError(f"the tensor {name} has the shape {list(shape)}, which {kind} cannot hold")
    return kind, math.prod(shape) // values, size


def _parse(data: mmap.mmap) -> File:
    header, file = _Header(data), File({}, {})
    _check_version(header)
    tensors, keys = (header.count("Q", MOST_ENTRIES, what) for what in ("tensors", "keys"))
    for _ in range(keys):
        key = header.name(file.metadata)
        file.metadata[key] = header.value(key)
    places: dict[str, tuple[int, tuple[int, ...], int]] = {}
    for _ in range(tensors):
        name = header.name(places)
        sizes = header.numbers("Q", header.count("I", MOST_DIMENSIONS, f"dimensions in {name}"))
        number = header.number("I")
        places[name] = header.number("Q"), tuple(sizes[::-1]), number

    alignment = file.find("general.alignment", int)
    alignment = gguf.GGUF_DEFAULT_ALIGNMENT if alignment is None else alignment
    if alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is {alignment}, not a power of two")
    base = end = header.position + -header.position % alignment
    for name, (offset, shape, number) in sorted(places.items(), key=lambda each: each[1]):
        kind, count, size = _block_layout(name, shape, number)
        # As in llama.cpp. A gap would mean that a type or an offset is not what was written.
        if base + offset != end + -end % alignment:
            raise ValueError(f"the tensor {name} does not start where the one before it ends")
        if (end := base + offset + count * size) > len(data):
            raise ValueError(f"the tensor {name} ends at byte {end}, and the file at {len(data)}")
        blocks = np.frombuffer(data, np.uint8, count * size, base + offset)
        file.tensors[name] = Stored(name, kind, shape, blocks.reshape(count, size))
    return file


def _read_part(path: str) -> File:
    refuse_pointer(path)
    with open(path, "rb") as opened:
        if opened.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise OSError(f"{path} is not a GGUF file")
        data = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    try:
        return _parse(data)
    except _UnsupportedError as error:
        raise ValueError(f"{path}: {error}") from None
    except ValueError as error:
        raise OSError(f"{path} is cut short or damaged: {error}") from None


def read_file(checkpoint: Checkpoint) -> File:
    """The first part of a split file has the metadata."""
    paths = checkpoint.gguf_parts()
    parts = list(map(_read_part, paths))
    whole = File(parts[0].metadata, {})
    for number, (path, part) in enumerate(zip(paths, parts, strict=True)):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if place != (number, len(paths)):
            raise OSError(
                f"{path} has split.no {place[0]!r:.20} and split.count {place[1]!r:.20}, but is "
                f"named as part {number + 1} of {len(paths)}"
            )
        for name in part.tensors.keys() & whole.tensors.keys():
            raise OSError(f"{path}: the tensor {name} is also in an earlier part")
        whole.tensors.update(part.tensors)
    if (count := whole.metadata.get("split.tensors.count")) not in (None, len(whole.tensors)):
        raise OSError(
            f"{checkpoint}: its parts have {len(whole.tensors)} tensors, not {count!r:.20}"
        )
    return whole
