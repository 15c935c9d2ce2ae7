"""Holding a compiled function against eager PyTorch."""

import copy

import torch
from tensorweld._report import recording
from torch.utils._pytree import tree_leaves

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FLOATS = [BF16, F16, F32]
TOLERANCE = {BF16: 2e-2, F16: 3e-3, F32: 2e-5}


def rand(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def full(value, *shape, dtype=BF16):
    return torch.full(shape, value, dtype=dtype)


def rms(x, w, eps=1e-6):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def observe(function, inputs):
    """The outputs, and then the inputs as the call left them."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(1)
    with torch.no_grad():
        return tree_leaves(function(*inputs)) + tree_leaves(inputs)


def sharing(values):
    """For each value, the first that has the same storage."""
    storages = [
        value.untyped_storage().data_ptr() if torch.is_tensor(value) and value.numel() else -1 - i
        for i, value in enumerate(values)
    ]
    return [storages.index(storage) for storage in storages]


def assert_matches(got, want, exact=False):
    for ours, theirs in zip(got, want, strict=True):
        tolerance = 0 if exact else TOLERANCE.get(getattr(theirs, "dtype", None), 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert sharing(got) == sharing(want), "storage is shared differently"


def run(function, *inputs, options=None, dynamic=None):
    """What `observe` sees of the compiled function, and the report."""
    compiled = torch.compile(
        function, backend="tensorweld", fullgraph=True, options=options, dynamic=dynamic
    )
    with recording() as report:
        return observe(compiled, inputs), report


def check(function, *inputs, exact=False, options=None, dynamic=None):
    """Compares values, mutations and shared storage with eager mode's, and returns the report."""
    got, report = run(function, *inputs, options=options, dynamic=dynamic)
    assert_matches(got, observe(function, inputs), exact)
    return report


def check_fusion(function, *inputs, forms):
    """It forms these, leaves nothing to PyTorch, and gives the bits of the unfused graph."""
    got, report = run(function, *inputs)
    assert_matches(got, observe(function, inputs))
    assert {name: report.formed[name] for name in forms} == forms, report
    assert not report.fallbacks and not report.misses, report
    unfused, plain = run(function, *inputs, options={"fuse": False})
    assert set(plain.formed) <= {"linear", "attention"}
    assert_matches(got, unfused, exact=True)
