"""Seeded random programs in PyTorch, with views, broadcasting, shared values and mutation.

A program is a list of lines of Python. Each is drawn from a table, and kept if eager PyTorch
accepts it.
"""

import enum
import functools
import math
import random
import re
from dataclasses import dataclass

import torch
from torch.nn import functional


class Kind(enum.Enum):
    """How a step's result is to agree with eager mode's."""

    INPUT = enum.auto()
    WEIGHT = enum.auto()  # an input that is a parameter
    VIEW = enum.auto()  # it shows in the steps that use it
    BITS = enum.auto()
    WRITE = enum.auto()  # in place, and to the bit
    EQUAL = enum.auto()  # but for the sign of a zero, on which PyTorch's own loops disagree
    FUNCTION = enum.auto()  # but for the last bits of exp and its kin
    SUM = enum.auto()  # but for the order of sums; only moderate operands say anything
    WIDE = enum.auto()  # as a sum, but we may leave out eager mode's inner roundings


@dataclass(frozen=True)
class Step:
    name: str
    source: str
    kind: Kind

    @property
    def operands(self):
        return re.findall(r"\bv\d+\b", self.source)

    @property
    def is_input(self):
        return self.kind in (Kind.INPUT, Kind.WEIGHT)


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    def __str__(self):
        lines = [f"{step.name} = {step.source}" for step in self.steps]
        return "\n".join([*lines, f"outputs = {', '.join(self.outputs)}"])


SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, math.inf, -math.inf, math.nan, 1e-30, 3e4])


def tensor(seed, shape, dtype, *, special=False, layout="dense"):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator)
    if special:
        picks = SPECIAL[torch.randint(len(SPECIAL), shape, generator=generator)]
        values = torch.where(values.abs() < 0.3, picks, values)
    if not dtype.is_floating_point:
        values = values > 0 if dtype == torch.bool else (20 * values).long()
    values = values.to(dtype)
    if layout == "dense" or not shape:
        return values
    if layout == "gapped":
        return values.repeat_interleave(2, -1)[..., ::2]
    return values.movedim(0, -1).contiguous().movedim(-1, 0)


def indices(seed, count, least, bound):
    """Distinct, even where a negative one counts from the end."""
    generator = torch.Generator().manual_seed(seed)
    picks = torch.randperm(bound, generator=generator)[:count]
    return picks - bound * (picks % 2) if least < 0 else picks


def attend(q, k, v, mask, scale, cap):
    """Attention as models write it."""
    scores = q @ k.mT * scale
    scores = torch.tanh(scores / cap) * cap if cap else scores
    return (scores + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


FLOATS = ["torch.float32", "torch.float32", "torch.bfloat16", "torch.bfloat16", "torch.float16"]
WHOLES = ["torch.int64", "torch.int32", "torch.int8", "torch.uint8", "torch.bool", "torch.bool"]
SCOPE = dict(torch=torch, F=functional, inf=math.inf, tensor=tensor, indices=indices, attend=attend)
MOST_ELEMENTS = 40_000

# In a line, {x} is any value, {f} any of floats and {w} of integers. The other fields are
# Writer's methods, which suit that operand.
TABLE = {
    Kind.VIEW: """
        {x}.reshape({regrouped}) | {x}.view({regrouped}) | {x}.flatten() | {x}.unsqueeze({axis})
        {x}.squeeze() | {x}.permute({order}) | {x}.transpose({axis}, {axis}) | {x}.mT
        {x}.movedim({axis}, {axis}) | {x}[{span}] | {x}[..., {span}] | {x}[{span}, {span}]
        {x}.select({axis}, {small}) | {x}.narrow({axis}, {small}, {count}) | {x}.expand({wider})
        {x}.chunk({count}, {axis})[{small}] | {x}.split({count}, {axis})[{small}]
        {x}.unbind({axis})[{small}] | {x}.contiguous() | {x}.detach()""",
    Kind.BITS: """
        {x} + {partner} | {x} - {partner} | {x} * {partner} | {x} / {partner} | {x} + {twin}
        {x} * {twin} | {x} + {number} | {number} - {x} | {x} * {number} | {x} / {number}
        {number} / {x} | -{x} | {x}.abs() | {x}.square() | {x}.reciprocal() | {f} ** 2 | {f} ** 3
        {x}.floor() | {x}.ceil() | {x}.trunc() | {x}.round() | {x}.sign() | {x}.isnan()
        {x}.isinf() | {x}.isfinite() | {f}.nan_to_num() | {x} == {partner} | {x} != {number}
        {x} < {partner} | {x} <= {number} | {x} > {number} | {x} >= {partner} | ~{x}
        {x} & {partner} | torch.bitwise_or({x}, {partner}) | {x} ^ {partner} | {x}.logical_not()
        {x}.logical_and({partner}) | {x}.logical_xor({partner}) | {x}.to({float}) | {x}.float()
        {x}.double().to({float}) | {x}.bool() | torch.where({mask}, {x}, {partner})
        torch.where({mask}, {number}, {x}) | {x}.masked_fill({mask}, {number}) | {x}.clone()
        torch.cat(({x}, {twin}), {axis}) | torch.stack(({x}, {twin}), {axis}) | {x}.flip({axis})
        {x}.roll({small}, {axis}) | {x}.repeat({counts}) | {x}.repeat_interleave({count}, {axis})
        F.pad({x}, ({small}, {small}), value={number}) | {x}.tril({small}) | {x}.triu({small})
        {x}[{rows}] | {x}[..., {columns}] | {x}.index_select(0, {rows}.abs()) | {x}.diff(dim={axis})
        torch.full_like({x}, {number}) | {x} * torch.arange({width}) | {x} + torch.eye({width})
        {x}.argmax({axis}) | {x}.argmin({axis}) | {x}.any({axis}) | {x}.all()
        {w} // {count} | {w} % {count} | {x}.argsort(dim={axis}, stable=True)
        {x}.gather(-1, {x}.argsort(dim=-1, stable=True)) | {x}.max({axis})[1]
        {x}.scatter(-1, {x}.argsort(dim=-1, stable=True), {twin})""",
    Kind.WRITE: """
        {target}.add_({other}) | {target}.mul_({number}) | {target}.sub_({number})
        {target}.copy_({other}) | {target}.fill_({number}) | {target}.zero_() | {target}.neg_()
        {target}.masked_fill_({mask}, {number}) | {target}[..., {span}].mul_({number})
        {target}[{span}].fill_({number}) | {target}.index_put_(({rows},), {row})
        {target}.index_copy_(0, {all_rows}, {copy})""",
    Kind.EQUAL: """
        {x}.relu() | torch.maximum({x}, {partner}) | torch.minimum({x}, {partner})
        {x}.clamp({number}, {number}) | {x}.clamp(min={partner}) | {x}.clamp_max({number})
        {x}.amax({axis}, {flag}) | {x}.amin({axis}, {flag}) | {x}.max() | {x}.min()
        F.hardtanh({f}) | F.leaky_relu({f}) | {x}.sort({axis})[0] | {x}.topk({count})[0]""",
    Kind.FUNCTION: """
        {x}.exp() | {x}.expm1() | {x}.exp2() | {x}.log() | {x}.log1p() | {x}.log2() | {x}.sqrt()
        {x}.rsqrt() | {x}.sin() | {x}.cos() | {x}.tan() | {x}.tanh() | {x}.erf() | {x}.sigmoid()
        {f} ** {number} | 2 ** {f} | F.silu({f}) | F.gelu({f}) | F.gelu({f}, approximate='tanh')
        F.elu({f}) | F.softplus({f}) | F.mish({f}) | F.logsigmoid({f}) | F.hardswish({f})
        {f}.erfinv()""",
    Kind.SUM: """
        {x}.sum({axis}, {flag}) | {x}.sum() | {x}.sum(({axis}, {axis})) | {f}.mean({axis}, {flag})
        {x}.cumsum({axis}) | {f}.softmax({axis}) | {f}.var({axis})
        {f}.float().logsumexp({axis}) | {x}.to({whole})
        torch.addcmul({f}, {twin}, {twin}) | {f} @ {matrix}.mT | {f} @ {twin}.mT | {f} @ {vector}
        F.linear({f}, {matrix}) | F.linear({f}.flatten(0, -2), {square}, {vector})
        F.layer_norm({f}, ({width},), {vector}, {vector}, 1e-2)
        F.rms_norm({f}, ({width},), {vector}) | F.layer_norm({f}, ({width},), None, None, 0.1)""",
    Kind.WIDE: """
        {f}.log_softmax({axis}) | torch.baddbmm({f}[..., :1], {f}, {twin}.mT, beta=2, alpha=0.3)
        torch.add({x}, {partner}, alpha={count})""",
}
LINES = [
    (kind, line.strip()) for kind, text in TABLE.items() for line in re.split(r"\n| \| ", text)[1:]
]


@functools.lru_cache(maxsize=4096)
def compiled(source):
    return compile(source, "<step>", "eval")


class Writer:
    """Draws one program. `self.x` names the operand of the line that is being drawn."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.steps, self.values, self.pool = [], {}, []
        self.read_only = set()  # the names of weights, of repeating views, and of views of those
        self.dtype = self.pick(FLOATS)
        self.x = self.new([self.size() for _ in range(self.pick([1, 2, 2, 3, 3, 4]))], self.dtype)

    def add(self, source, kind=Kind.BITS, *, shared=True):
        step = Step(f"v{len(self.steps)}", source, kind)
        value = eval(compiled(source), SCOPE, self.values)
        if value.numel() > MOST_ELEMENTS or value.dim() > 5:
            raise ValueError("too large")
        self.steps.append(step)
        self.values[step.name] = value
        aliased = [name for name in step.operands if self.shares_memory(name, step.name)]
        if kind is Kind.WEIGHT or "expand" in source or self.read_only.intersection(aliased):
            self.read_only.add(step.name)
        if shared:
            self.pool.append(step.name)
        return step.name

    def shares_memory(self, a, b):
        return self.values[a].untyped_storage() is self.values[b].untyped_storage()

    def new(self, shape, dtype, kind=Kind.INPUT):
        while math.prod(shape) > MOST_ELEMENTS:
            shape = shape[1:]
        special = ", special=True" * ("float" in str(dtype) and self.chance(0.08))
        layout = self.pick(["", "", "", ", layout='gapped'", ", layout='turned'"])
        return self.add(f"tensor({self.seed()}, {list(shape)}, {dtype}{special}{layout})", kind)

    def chance(self, share):
        return self.random.random() < share

    def seed(self):
        return self.random.randrange(1000)

    def size(self):
        return 0 if self.chance(0.01) else self.pick([1, 2, 2, 3, 4, 4, 6, 8, 17, 64, 70])

    @property
    def value(self):
        return self.values[self.x]

    def existing(self, suits):
        """A recent value, so that programs grow deep, or now and then any."""
        names = [name for name in self.pool if suits(name, self.values[name])]
        return self.pick(names[-2:] if self.chance(0.7) else names) if names else None

    def operand(self, suits, dtype=None):
        self.x = self.existing(suits) or self.new([self.size(), self.size()], dtype or self.dtype)
        return self.x

    def __getitem__(self, field):
        operands = {
            "x": lambda name, value: True,
            "f": lambda name, value: value.is_floating_point(),
            "w": lambda name, value: not value.is_floating_point(),
            "target": lambda name, value: name not in self.read_only,
        }
        if field in operands:
            return self.operand(operands[field], self.whole() if field == "w" else None)
        return getattr(self, field)()

    # Fields: settings

    def number(self):
        return self.pick([0, 1, 2, -3, 0.5, -0.5, 1.2345678, 1e-3, 100.0, "True", "(-inf)"])

    def small(self):
        return self.pick([0, 0, 1, 1, 2, -1, -2])

    def count(self):
        return self.pick([1, 2, 2, 3])

    def counts(self):
        return [self.pick([1, 1, 2]) for _ in range(self.value.dim() + self.pick([0, 1]))]

    def flag(self):
        return self.chance(0.5)

    def float(self):
        return self.pick(FLOATS)

    def whole(self):
        return self.pick(["torch.int64", "torch.int32", "torch.int16", "torch.int8"])

    def axis(self):
        return self.random.randrange(-max(self.value.dim(), 1), max(self.value.dim(), 1))

    def order(self):
        return self.random.sample(range(self.value.dim()), self.value.dim())

    def span(self):
        ends = ["", "", "", 1, 2, -1, -2, 5, 99]
        return f"{self.pick(ends[:-2])}:{self.pick(ends)}:{self.pick(['', '', '', 2, 3])}"

    def width(self):
        return self.value.shape[-1]

    def regrouped(self):
        count, shape = self.value.numel(), []
        if self.value.dim() and self.chance(0.5):
            return self.pick([[-1, self.width()], [1, -1, self.width()], [-1, 2, self.width()]])
        for _ in range(self.pick([0, 1, 2, 3])):
            shape.append(self.pick([n for n in (1, 2, 3, 4, 17, 64) if count % n == 0]))
            count //= shape[-1]
        return self.random.sample([*shape, count], len(shape) + 1)

    def wider(self):
        shape = [self.size() if size == 1 else size for size in self.value.shape]
        return [self.count()] * self.pick([0, 1]) + shape

    # Fields: other operands

    def narrower(self):
        shape = [1 if self.chance(0.25) else size for size in self.value.shape]
        return shape[self.random.randrange(len(shape) + 1) * self.chance(0.4) :]

    def fits(self, value):
        pairs = zip(reversed(value.shape), reversed(self.value.shape), strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)

    def partner(self):
        found = self.chance(0.6) and self.existing(lambda _, value: self.fits(value))
        dtype = self.value.dtype if self.chance(0.7) else self.pick(FLOATS + WHOLES)
        return found or self.new(self.narrower(), dtype)

    def twin(self):
        like = self.value
        found = self.existing(lambda _, v: (v.shape, v.dtype) == (like.shape, like.dtype))
        return found if found and self.chance(0.6) else self.new(like.shape, like.dtype)

    def mask(self):
        found = self.existing(lambda _, value: value.dtype == torch.bool and self.fits(value))
        return found or self.new(self.narrower(), torch.bool)

    def apart(self, name):
        """What a write reads must not overlap what it writes."""
        return f"{name}.clone()" if self.shares_memory(name, self.x) else name

    def other(self):
        name = self.partner()
        if self.values[name].is_floating_point() and not self.value.is_floating_point():
            raise ValueError("the cast may be out of range")
        return self.apart(name)

    def copy(self):
        return self.apart(self.twin())

    def row(self):
        return self.new(self.value.shape[1:], self.value.dtype)

    def picks(self, count, least, bound):
        return self.add(
            f"indices({self.seed()}, {count}, {least}, {bound})", Kind.INPUT, shared=False
        )

    def rows(self):
        return self.picks(self.count(), -1, self.value.shape[0])

    def all_rows(self):
        return self.picks(self.value.shape[0], 0, self.value.shape[0])

    def columns(self):
        return self.picks(self.count(), -1, self.width())

    def weight(self, *shape):
        return self.new(shape, self.value.dtype, self.pick([Kind.WEIGHT, Kind.WEIGHT, Kind.INPUT]))

    def vector(self):
        return self.weight(self.width())

    def matrix(self):
        return self.weight(self.size(), self.width())

    def square(self):
        return self.weight(self.width(), self.width())

    # What the rules fuse. Later lines may use the inner values too, or write to them.

    def norm(self):
        x = self["f"]
        if self.chance(0.6):
            x = self.add(f"{x} + {self.twin()}")
        h = self.add(f"{x}.float()")
        if self.chance(0.5):
            h = self.add(f"{h} - {self.add(f'{h}.mean(-1, True)', Kind.SUM)}")
        variance = self.add(f"{self.add(f'{h}.pow(2)')}.mean(-1, True)", Kind.SUM)
        scale = self.add(f"{self.add(f'{variance} + 1e-5')}.rsqrt()", Kind.FUNCTION)
        h, weight, back = self.add(f"{h} * {scale}"), self.vector(), f"to({self.value.dtype})"
        endings = [
            f"{weight} * {h}.{back}",
            f"({h} * (1 + {weight}.float())).{back}",
            f"{h}.{back} * {weight} + {self.vector()}",
            f"({h} * {weight}.float() + {self.vector()}.float()).{back}",
        ]
        self.add(self.pick(endings))

    def rope(self):
        x = self["f"]
        cos, sin = (self.new(self.value.shape[-2:], self.value.dtype) for _ in range(2))
        half = self.width() // 2
        halves = f"torch.cat((-{x}[..., {half}:], {x}[..., :{half}]), -1)"
        pairs = f"torch.stack((-{x}[..., 1::2], {x}[..., ::2]), -1).flatten(-2)"
        self.add(f"{x} * {cos} + {self.add(self.pick([halves, pairs]))} * {sin}")

    def gate(self):
        x = self["f"]
        gate, up = (self.add(f"F.linear({x}, {self.square()})", Kind.SUM) for _ in range(2))
        gate = self.add(f"F.{self.pick(['silu', 'gelu'])}({gate})", Kind.FUNCTION)
        self.add(f"{self.add(f'{gate} * {up}')} * 0.22 + {x}")

    def gelu(self):
        x = self["f"]
        inner = self.add(f"0.7978845608028654 * ({x} + 0.044715 * {x} ** 3)")
        self.add(f"0.5 * {x} * (1 + {self.add(f'{inner}.tanh()', Kind.FUNCTION)})")

    def attention(self):
        q = self.operand(lambda _, value: value.is_floating_point() and value.dim() > 2)
        *leading, tokens, width = self.value.shape
        keys, dtype = self.size() + 1, self.value.dtype
        k, v = (self.new([*leading, keys, width], dtype) for _ in range(2))
        mask = self.new([tokens, keys], dtype)
        calls = [
            f"attend({q}, {k}, {v}, {mask}, 0.25, {self.pick([0, 2.0])})",
            f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask} > -0.5)",
            f"F.scaled_dot_product_attention({q}, {k}, {v}, is_causal=True)",
        ]
        self.add(self.pick(calls), Kind.WIDE)

    def convolution(self):
        x = self.operand(lambda _, value: value.is_floating_point() and value.dim() == 3)
        channels = self.value.shape[1]
        weight, bias = self.weight(channels, 1, self.count()), self.weight(channels)
        settings = f"{self.count()}, {self.count() - 1}, {self.count()}, {channels}"
        self.add(f"F.conv1d({x}, {weight}, {bias}, {settings})", Kind.SUM)

    def grow(self):
        """Tries to add a line or a few. PyTorch refuses many, as for an axis that is absent."""
        try:
            if self.chance(0.1):
                motifs = [self.norm, self.norm, self.rope, self.gate, self.gelu, self.attention]
                self.pick([*motifs, self.convolution])()
                return
            kind = self.pick([Kind.VIEW] * 4 + [Kind.WRITE] * 2 + [None] * 10)
            kind, line = self.pick([each for each in LINES if kind in (None, each[0])])
            subject = re.search(r"{(x|f|w|target)}", line)
            line = line.replace(subject[0], self[subject[1]])
            self.add(line.format_map(self), kind, shared=kind is not Kind.WRITE)
        except (RuntimeError, IndexError, TypeError, ValueError):
            pass


def without_dead_steps(program):
    """Writes stay, since they may reach an input or an output through a view."""
    needed, steps = set(program.outputs), []
    for step in reversed(program.steps):
        if step.name in needed or step.kind is Kind.WRITE:
            needed.update(step.operands)
            steps.append(step)
    return Program(tuple(reversed(steps)), program.outputs)


def random_program(seed):
    writer = Writer(seed)
    wanted = writer.random.randint(3, 14)
    while sum(not step.is_input for step in writer.steps) < wanted:
        writer.grow()
    used = {name for step in writer.steps for name in step.operands}
    results = [step.name for step in writer.steps if not step.is_input]
    outputs = [name for name in results if name not in used or writer.chance(0.1)]
    return without_dead_steps(Program(tuple(writer.steps), tuple(outputs)))
