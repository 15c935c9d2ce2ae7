"""JSON and ZIP for a build without Jansson and libzip. The C code in python/stdlib calls this."""

import io
import json
import math
import os
import threading
import zipfile
import zlib
from typing import Any

crc32 = zlib.crc32

_PIECE = 1 << 20  # bytes that are read at once, so that a large entry is not held twice
_UTF8_NAME = 0x800


def _integer(text: str) -> int:
    if not -(2**63) <= (value := int(text)) < 2**63:
        raise ValueError(f"{text:.30} is too big an integer")
    return value


def _real(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("duplicate object key")
    return members


_DECODERS = [
    json.JSONDecoder(
        parse_int=_integer, parse_float=_real, parse_constant=_real, object_pairs_hook=hook
    )
    for hook in (None, _without_duplicates)
]


def parse_json(text: str, rejects_duplicates: int) -> Any:
    """As strict as Jansson: what C cannot hold is refused."""
    value = _DECODERS[rejects_duplicates].decode(text)
    if "\\u" in text and b"\\u0000" in dump_json(value).replace(b"\\\\", b""):
        raise ValueError("a string holds a zero")
    if not isinstance(value, dict | list):
        raise ValueError("'[' or '{' expected")
    return value


def dump_json(value: Any) -> bytes:
    """Half a surrogate pair raises."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


class _Cursor(io.RawIOBase):
    """A position of its own in an open file, whose offset a forked process would share."""

    def __init__(self, file: int, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("an offset lies before the file's start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        data = os.pread(self._file, left if size < 0 else min(size, left), self._position)
        self._position += len(data)
        return data


class Zip:
    """The functions of src/import/pt2/zip_file.h. Names are the file's own bytes."""

    def __init__(self, file: int, size: int) -> None:
        self._turn = threading.Lock()
        self._cursor = _Cursor(file, size)
        self._archive = zipfile.ZipFile(self._cursor)
        self._entries = self._archive.infolist()
        self._names = [
            each.filename.encode("utf-8" if each.flag_bits & _UTF8_NAME else "cp437")
            for each in self._entries
        ]
        self._indices = {name: index for index, name in reversed(list(enumerate(self._names)))}

    def name(self, index: int) -> bytes | None:
        return self._names[index] if index < len(self._names) else None

    def find(self, name: bytes) -> tuple[int, int, int, bool] | None:
        if (index := self._indices.get(name)) is None:
            return None
        entry = self._entries[index]
        return index, entry.file_size, entry.CRC, entry.compress_type == zipfile.ZIP_STORED

    def locate(self, index: int) -> int:
        """Opening an entry reads up to its first byte."""
        with self._turn, self._archive.open(self._entries[index]):
            return self._cursor.tell()

    def read(self, index: int, room: memoryview) -> int | None:
        """None if the checksum differs."""
        with self._turn, self._archive.open(self._entries[index]) as entry:
            done = 0
            try:
                while piece := entry.read(min(len(room) - done, _PIECE)):
                    room[done : done + len(piece)] = piece
                    done += len(piece)
            except zipfile.BadZipFile:
                return None
            return done


def open_zip(file: int, size: int) -> Zip | None:
    return Zip(file, size) if zipfile.is_zipfile(_Cursor(file, size)) else None
