"""Small functions of the kinds that fusion compilers get wrong, on every kernel set."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import tensorweld  # noqa: F401  (registers the operators)
import torch
from checks import F16, F32, check, full, rand, rms, rotate_half


@dataclass
class Probe:
    """Without `forms`, declining to fuse is a right answer."""

    function: Callable
    inputs: Callable
    forms: str | None = None
    exact: bool = False
    fallbacks: int = 0  # what PyTorch runs proves nothing


def add_norm(x, r, w):
    h = x + r
    return rms(h, w), h


def norm_then_mutate(x, r, w):
    h = x + r
    r.zero_()
    return rms(h, w)


def weight_from_the_sum(x, r):
    h = x + r
    return rms(h, h.mean(0))


def gemma_norm(x, w):
    h = x.float()
    normed = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normed * (1.0 + w.float())).to(x.dtype)


def partial_rope(x, cos, sin):
    turned, kept = x[..., :32], x[..., 32:]
    return torch.cat((turned * cos + rotate_half(turned) * sin, kept), -1)


def xrw(tokens=5, width=96):
    return rand(tokens, width), rand(tokens, width), rand(width)


PROBES = {
    "any_epsilon": Probe(
        lambda x, w: (rms(x, w, 1e-5), rms(x, w, 1e-6), rms(x, w, 1e-2)),
        lambda: (full(1e-3, 3, 64, dtype=F32), full(1.0, 64, dtype=F32)),
        "rms_norm",
    ),
    "square_as_product": Probe(
        lambda x, w: (x / torch.sqrt((x * x).mean(1, keepdim=True) + 1e-5)) * w,
        lambda: (rand(5, 96, dtype=F32), rand(96, dtype=F32)),
        "rms_norm",
    ),
    "one_plus_weight": Probe(gemma_norm, lambda: (rand(5, 96), rand(96) / 512), "rms_norm"),
    "sum_is_also_returned": Probe(add_norm, xrw, "add_rms_norm2"),
    "odd_width": Probe(add_norm, lambda: xrw(3, 13), "add_rms_norm2"),
    "no_tokens": Probe(add_norm, lambda: xrw(0)),
    "wide_accumulator": Probe(
        add_norm,
        lambda: (
            full(200, 2, 2048, dtype=F16),
            full(100, 2, 2048, dtype=F16),
            full(1, 2048, dtype=F16),
        ),
        "add_rms_norm2",
    ),
    "column_slice": Probe(
        lambda x, w: rms(x[:, 3:67], w), lambda: (rand(5, 200), rand(64)), "rms_norm"
    ),
    "weight_along_rows": Probe(rms, lambda: (rand(8, 8), rand(8, 1))),
    "broadcast_residual": Probe(add_norm, lambda: (rand(8, 8), rand(8, 1), rand(8))),
    "scaled_residual": Probe(lambda x, r, w: rms(torch.add(x, r, alpha=2), w), xrw),
    "mutation_in_between": Probe(norm_then_mutate, xrw),
    "fusing_would_cycle": Probe(weight_from_the_sum, lambda: xrw()[:2]),
    "scale_then_add": Probe(lambda x, y: y + x * 2.5, lambda: xrw()[:2], "muls_add", exact=True),
    "alpha_is_kept": Probe(
        lambda x, y: torch.add(x * 0.5, y, alpha=2),
        lambda: (full(2, 4, 8), full(3, 4, 8)),
        exact=True,
    ),
    "times_one_is_a_copy": Probe(lambda x: x * 1.0, lambda: (rand(4, 8),), exact=True),
    "rounding_is_kept": Probe(
        lambda x: x.bfloat16().float() - 1, lambda: (full(1 + 2**-8, 4, 8, dtype=F32),), exact=True
    ),
    "partial_rotary": Probe(
        partial_rope, lambda: (rand(1, 4, 7, 128), rand(1, 1, 7, 32), rand(1, 1, 7, 32)), "rope"
    ),
    "unknown_operator": Probe(
        lambda x, r, w: add_norm(torch.special.i0e(x), r, w), xrw, "add_rms_norm2", fallbacks=1
    ),
}


@pytest.mark.parametrize("name", PROBES)
def test_probe(name, kernel_set):
    probe = PROBES[name]
    report = check(probe.function, *probe.inputs(), exact=probe.exact)
    assert probe.forms is None or report.formed[probe.forms] > 0, report
    assert sum(report.fallbacks.values()) == probe.fallbacks, report


@pytest.mark.parametrize("rows", [1, 17])
@pytest.mark.parametrize(("left", "right"), [(-128, -128), (-128, 127), (127, 127)])
def test_int8_extremes_do_not_saturate(rows, left, right, kernel_set):
    x, w = full(left, rows, 64, dtype=torch.int8), full(right, 64, 32, dtype=torch.int8)
    one = torch.ones(())
    got = torch.ops.tensorweld.static_quant_linear(x, w, one, x_scale=one, out_dtype=F32)
    assert torch.equal(got, full(64 * left * right, rows, 32, dtype=F32))
