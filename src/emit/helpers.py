"""What generated files start with. Each gets these imports, and the parts below that it calls."""

import contextlib
import functools
import math
import os

import torch
import triton
import triton.language as tl


@triton.jit
def _round(x, dtype: tl.constexpr):
    """To the nearest value of the dtype, kept in fp32."""
    return tl.cast(x, dtype).to(tl.float32)


@triton.jit
def _minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def _maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def _amax(x, axis: tl.constexpr):
    """tl.max passes over NaN, and this does not."""
    has_nan = tl.sum((x != x).to(tl.int32), axis, keep_dims=True) > 0
    return tl.where(has_nan, float("nan"), tl.max(x, axis, keep_dims=True))


@triton.jit
def _saturate(x, low, high):
    """The nearest whole number within small bounds, and 0 for NaN. The sum has it in its last bits,
    which is quicker than a conversion."""
    bounded = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), low), high)
    return (bounded + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _pairs(x):
    """The even columns and the odd ones."""
    if len(x.shape) == 2:
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2))
    else:
        pairs = tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2))
    return tl.split(pairs)


@triton.jit
def _with_sign_of(size, x):
    sign = (x.to(tl.int32, bitcast=True) >> 31) << 31
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _nearest(x):
    """Ties go to even: from 2^23 on, fp32 has only whole numbers."""
    size = tl.abs(x)
    return _with_sign_of(tl.where(size < 8388608.0, size + 8388608.0 - 8388608.0, size), x)


@triton.jit
def _expm1(x):
    series = 1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0))
    series = 0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x * series)))
    return tl.where(tl.abs(x) < 0.5, x * (1.0 + x * series), tl.exp(x) - 1.0)


@triton.jit
def _tanh(x):
    shrunk = _expm1(tl.abs(x) * -2.0)
    return _with_sign_of(tl.abs(tl.div_rn(shrunk, shrunk + 2.0)), x)


@triton.jit
def _log1p(x):
    """The quotient makes up for the rounding of 1 + x."""
    near = x + 1.0
    exact = (near == 1.0) | (x == float("inf"))
    return tl.where(exact, x, tl.log(near) * tl.div_rn(x, near - 1.0))


@triton.jit
def _log10(x):
    return tl.log2(x) * 0.30102999566398120


@triton.jit
def _tan(x):
    return tl.div_rn(tl.sin(x), tl.cos(x))


@triton.jit
def _pow(x, y):
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    size = tl.exp2(tl.log2(tl.abs(x)) * y)
    signed = tl.where(tl.floor(y * 0.5) * 2.0 == y - 1.0, _with_sign_of(size, x), size)
    real = tl.where((x < 0.0) & (x > float("-inf")) & (tl.floor(y) != y), float("nan"), signed)
    return tl.where((y == 0.0) | (x == 1.0), 1.0, real)


@triton.jit
def _floor_divide(a, b):
    return (a - (a % b + b) % b) // b


@triton.jit
def _hadamard(x, block: tl.constexpr):
    """Pairs become their sum and their difference, at distances of 1, 2, 4 and so on."""
    for level in tl.static_range(12):
        if (1 << level) < block:
            pairs = tl.reshape(x, (x.numel >> (level + 1), 2, 1 << level))
            low, high = tl.split(tl.permute(pairs, (0, 2, 1)))
            x = tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), x.shape)
    return x * (1.0 / block**0.5)


_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _triton_dtype(dtype: torch.dtype) -> tl.dtype:
    names = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
    name = str(dtype).removeprefix("torch.")
    return getattr(tl, names.get(name, name))


def _size(tensor: torch.Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.dim() >= -axis else 1


def _broadcast(*sizes: int) -> int:
    """-1 if they do not broadcast."""
    stretched = [size for size in sizes if size != 1] or [1]
    return stretched[0] if all(size == stretched[0] for size in stretched) else -1


def _leading(*operands: tuple[torch.Tensor, int]) -> list[int]:
    """The shape of the rows. Each operand comes with the number of axes that lie within a row."""
    rank = max(tensor.dim() - inner for tensor, inner in operands)
    sizes = [
        _broadcast(*(_size(each, axis - n) for each, n in operands)) for axis in range(-rank, 0)
    ]
    if rank < 0 or -1 in sizes:
        raise ValueError(f"{[list(each.shape) for each, _ in operands]} have no rows in common")
    return sizes


def _three_axes(leading: list[int]) -> list[int]:
    """Axes of 1 go last, where they spare the kernel a division."""
    sizes = [size for size in leading if size != 1]
    return [math.prod(sizes[:-2]), *sizes[-2:]] if len(sizes) > 3 else [*sizes, 1, 1, 1][:3]


def _operand(tensor: torch.Tensor, inner: int, leading: list[int] | None = None) -> list:
    """The tensor and its strides, which are 0 where it is broadcast. It is copied only if it has
    more than three leading axes, and those in front cannot be seen as one."""
    row = [_size(tensor, axis) for axis in range(-inner, 0)]
    if leading is None:
        view = tensor.reshape(row)
    else:
        view = tensor.expand([*leading, *row]).reshape([*_three_axes(leading), *row])
    return [
        view,
        *(0 if n == 1 else step for n, step in zip(view.shape, view.stride(), strict=True)),
    ]


@functools.cache
def _tiles(extents: tuple[int, ...], splits: bool) -> dict[str, int]:
    """`extents` has the longest loop over a row, or also over its groups and within one. The number
    of rows has no say, so that the order of a row's sums does not depend on the batch."""
    usual, widest = 1024, 16384
    most = usual if splits else widest
    width, *grouped = (triton.next_power_of_2(max(each, 2)) for each in extents)
    tiles = {"BLOCK": min(width, most)}
    if grouped:
        tiles["GROUP_BLOCK"] = min(grouped[1], widest)
        tiles["GROUPS"] = min(grouped[0], max(1, most // tiles["GROUP_BLOCK"]))
    if splits:
        steps = [tiles[each] for each in ("BLOCK", "GROUPS") if each in tiles]
        tiles["PARTS"] = max(1, *map(triton.cdiv, extents, steps))
    elements = max(tiles["BLOCK"], tiles.get("GROUPS", 1) * tiles.get("GROUP_BLOCK", 1))
    warps = 2 if grouped and splits else 4  # fewer threads for a group exchange less
    return tiles | {"ROWS": max(1, usual // elements), "num_warps": max(warps, elements // 512)}


def _launch(kernel, leading: list[int], extents: tuple[int, ...], *arguments) -> None:
    tiles = _tiles(extents, "PARTS" in kernel.arg_names)
    rows, device = math.prod(leading), arguments[0].device
    if any(torch.is_tensor(each) and each.device != device for each in arguments):
        raise ValueError("the operands are on different devices")
    if rows == 0:
        return
    is_host = device.type == "cpu"
    with contextlib.nullcontext() if is_host else torch.get_device_module(device).device(device):
        kernel[(triton.cdiv(rows, tiles["ROWS"]) * tiles.get("PARTS", 1),)](
            *arguments, rows, *_three_axes(leading)[1:], **tiles,
            enable_fp_fusion=False,  # a fused multiply-add would drop a rounding
        )  # fmt: skip


def _register(name: str, schema: str, function) -> None:
    """The operator may be declared already, as by a rule file that defines it."""
    library, _, own = name.partition("::")
    if not hasattr(getattr(torch.ops, library), own):
        torch.library.define(name, schema)
        torch.library.register_fake(name, functools.partial(function, launch=False))
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    torch.library.impl(name, ["CUDA", "PrivateUse1", *["CPU"] * is_interpreted], function)
