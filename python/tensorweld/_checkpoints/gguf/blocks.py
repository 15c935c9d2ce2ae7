"""From llama.cpp's blocks to the weight formats of `QuantLinear`. No code changes its level.

Each type's function takes [blocks, bytes], and gives the codes in order, as [blocks, values], and
a scale and perhaps a minimum for each group, as [blocks, groups].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .container import Stored

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

Array = NDArray[Any]
_Unpacked = tuple[Array, Array, Array | None]

_CHUNK_BYTES = 2**18  # what is unpacked at a time stays in the processor's cache


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _planes(data: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds that many values in its lowest bits, and the next ones above."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    high = np.unpackbits(data[:, :4], axis=1, bitorder="little")
    return np.asarray(_planes(data[:, 4:], 4, 16) | high << 4)


def _k_scales(blocks: Array) -> tuple[Array, Array]:
    """Eight scales and eight minima of six bits. The last four of each lend their top two bits to
    the bytes of the first four."""
    first = blocks[:, 4:12].reshape(-1, 2, 4)
    last = _planes(blocks[:, 12:16], 4, 4).reshape(-1, 2, 4) | first >> 6 << 4
    steps = np.concatenate([first & 63, last], 2)
    return _half(blocks, 0) * steps[:, 0], -_half(blocks, 2) * steps[:, 1]


def _q8_0(blocks: Array) -> _Unpacked:
    return blocks[:, 2:], _half(blocks, 0), None


def _q4_0(blocks: Array) -> _Unpacked:
    return _planes(blocks[:, 2:], 4, 16), _half(blocks, 0), None


def _q4_1(blocks: Array) -> _Unpacked:
    return _planes(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Array) -> _Unpacked:
    return _five_bits(blocks[:, 2:]), _half(blocks, 0), None


def _q5_1(blocks: Array) -> _Unpacked:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q4_k(blocks: Array) -> _Unpacked:
    return _planes(blocks[:, 16:], 4, 32), *_k_scales(blocks)


def _q5_k(blocks: Array) -> _Unpacked:
    codes = _planes(blocks[:, 48:], 4, 32) | _planes(blocks[:, 16:48], 1, 32) << 4
    return codes, *_k_scales(blocks)


def _q6_k(blocks: Array) -> _Unpacked:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs(blocks: Array) -> _Unpacked:
    steps = _planes(blocks[:, 4:8], 4, 1) | _planes(blocks[:, 2:4], 2, 1) << 4
    return _planes(blocks[:, 8:], 4, 16), _half(blocks, 0) * (steps.view(np.int8) - 32), None


def _mxfp4(blocks: Array) -> _Unpacked:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 127)
    return _planes(blocks[:, 1:], 4, 16), scales, None


class _Format(NamedTuple):
    unpack: Callable[[Array], _Unpacked]
    encoding: str
    bits: int
    scale_dtype: torch.dtype = torch.float16


FORMATS = {
    "Q8_0": _Format(_q8_0, "int8", 8),
    "Q4_0": _Format(_q4_0, "int4", 4),
    "Q4_1": _Format(_q4_1, "int4", 4),
    "Q5_0": _Format(_q5_0, "int5", 5),
    "Q5_1": _Format(_q5_1, "int5", 5),
    "Q4_K": _Format(_q4_k, "int4", 4),
    "Q5_K": _Format(_q5_k, "int5", 5),
    "Q6_K": _Format(_q6_k, "int6", 6),
    "IQ4_NL": _Format(_q4_0, "iq4_nl", 4),
    "IQ4_XS": _Format(_iq4_xs, "iq4_nl", 4),
    "MXFP4": _Format(_mxfp4, "fp4", 4, torch.bfloat16),
}


@dataclass(frozen=True)
class Quantised:
    """The arguments of `QuantLinear`."""

    encoding: str
    codes: Tensor
    scale: Tensor
    offset: Tensor | None

    def map(self, change: Callable[..., Tensor], *others: "Quantised") -> "Quantised":
        """Calls `change` on each part, with the same part of the others."""
        parts = zip(*((x.codes, x.scale, x.offset) for x in (self, *others)), strict=True)
        codes, scale, offset = (None if x[0] is None else change(*x) for x in parts)
        assert codes is not None and scale is not None
        return Quantised(self.encoding, codes, scale, offset)


def _packed(codes: Array, form: _Format) -> Array:
    if form.bits == 8:
        return codes.view(np.int8)
    if form.bits == 4:
        even, odd = codes[:, 0::2], codes[:, 1::2]
        return np.asarray(even << 4 | odd if form.encoding == "int4" else odd << 4 | even)
    words: Array = codes.view("<u8")  # eight codes, whose gaps close in pairs, fours and eights
    for span, lower in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        mask = np.uint64(lower)
        words = words & mask | (words & ~mask) >> np.uint64(span * (8 - form.bits))
    octets: Array = words.view(np.uint8).reshape(len(codes), -1, 8)
    return octets[..., : form.bits].reshape(len(codes), -1)


def _convert(blocks: Array, form: _Format, dtype: torch.dtype) -> Quantised:
    codes, scales, minima = form.unpack(blocks)
    scale, offset = torch.from_numpy(scales).to(dtype), None
    if minima is not None:
        # code * scale + minimum is (level - offset) * scale, where level = code - middle. A group
        # without a scale is constant, so its minimum becomes the scale of a level of 1.
        middle, is_flat = 1 << form.bits - 1, scales == 0
        codes.reshape(*scales.shape, -1)[is_flat] = middle + 1
        scale = torch.from_numpy(np.where(is_flat, minima, scales)).to(dtype)
        offsets = -(minima + middle * scales) / scale.float().numpy()
        offset = torch.from_numpy(np.where(is_flat, 0, offsets)).to(dtype)
    return Quantised(form.encoding, torch.from_numpy(_packed(codes, form)), scale, offset)


def _chunks(stored: Stored) -> list[Array]:
    return np.array_split(stored.blocks, stored.blocks.nbytes // _CHUNK_BYTES + 1)


def quantised(stored: Stored) -> Quantised:
    """Scales and offsets have 16 bits, unless one of them is too large for that."""
    form = FORMATS[stored.kind]
    for dtype in (form.scale_dtype, torch.float32):
        with np.errstate(all="ignore"):
            first, *rest = (_convert(chunk, form, dtype) for chunk in _chunks(stored))
        made = first.map(lambda *parts: torch.cat(parts).view(*stored.shape[:-1], -1), *rest)
        if all(part.isfinite().all() for part in (made.scale, made.offset) if part is not None):
            return made
    raise ValueError(f"the tensor {stored.name} has a scale that is not finite")


def described(stored: Stored) -> Quantised:
    """As `quantised`, on the meta device."""
    form, rows = FORMATS[stored.kind], stored.shape[:-1]
    with np.errstate(all="ignore"):
        block = _convert(np.zeros_like(stored.blocks[:1]), form, form.scale_dtype)
    return block.map(lambda x: x.to("meta").repeat(len(stored.blocks), 1).view(*rows, -1))


def floats(stored: Stored, dtype: torch.dtype) -> Tensor:
    """Still mapped, if it is stored in that dtype."""
    if stored.kind in FLOAT_KINDS:
        data = np.require(stored.blocks.reshape(-1).view(f"<i{stored.blocks.shape[1]}"), None, "A")
        return torch.from_numpy(data).view(FLOAT_KINDS[stored.kind]).view(stored.shape).to(dtype)
    kind = gguf.GGMLQuantizationType[stored.kind]
    try:
        with np.errstate(all="ignore"):
            parts = [torch.from_numpy(gguf.dequantize(x, kind)).to(dtype) for x in _chunks(stored)]
    except NotImplementedError:
        raise ValueError(
            f"the tensor {stored.name} has the type {stored.kind}, which cannot be expanded"
        ) from None
    if not all(part.isfinite().all() for part in parts):
        raise ValueError(f"the tensor {stored.name} has a scale that is not finite")
    return torch.cat(parts).view(stored.shape)
