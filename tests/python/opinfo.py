"""Calls of the operators in the importer's tables, made from PyTorch's own OpInfo samples."""

import contextlib
import functools
import math
import operator
import random
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
from exporting import command
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
MOST_ELEMENTS = 3000

# For operators without an OpInfo of their name: one whose samples suit them, or lead to them.
BORROWED = {
    "__and__": "bitwise_and", "__or__": "bitwise_or", "__xor__": "bitwise_xor", "alias": "clone",
    "detach": "clone", "lift_fresh": "clone", "lift_fresh_copy": "clone", "_to_copy": "to",
    "type_as": "add", "copy": "add", "convert_element_type": "to", "_unsafe_view": "view",
    "numpy_T": "T", "log_sigmoid": "logsigmoid", "log_sigmoid_forward": "logsigmoid",
    "feature_dropout": "dropout2d", "convolution": "conv1d", "_safe_softmax": "softmax",
    "_native_batch_norm_legit_no_training": "batch_norm", "_fused_rms_norm": "rms_norm",
    "index": "__getitem__",
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
}  # fmt: skip

# For overloads that no sample reaches, or only a large one: arguments and keywords, from a maker.
OWN_SAMPLES = {
    "to": lambda make: [([make(3, 4)], {"dtype": torch.float16, "layout": torch.strided})],
    "movedim": lambda make: [([make(2, 3, 4), a, b], {}) for a, b in [(0, 2), (-1, 0), (1, 1)]],
    "fill": lambda make: [([make(3, 4), make()], {})],
    "floor_divide": lambda make: [([make(3, 4), divisor], {}) for divisor in (3, 1, -2)],
    "remainder": lambda make: [([make(3, 4), divisor], {}) for divisor in (3, 1, -2)],
    "_grouped_mm": lambda make: [
        ([make(9, 16), make(3, 16, 8), torch.tensor([4, 4, 9], dtype=torch.int32)], {})
    ],
    "slice_scatter": lambda make: [
        ([make(3, 8), make(3, 2), 1, *span], {}) for span in [(1, 3), (-5, -1, 2), (6, 99), (-9, 2)]
    ],
}

# Their other results serve a backward pass, and a call that uses them falls back.
ONLY_FIRST_RESULT = {
    "_scaled_dot_product_flash_attention_for_cpu", "native_layer_norm", "log_sigmoid_forward",
    "_native_batch_norm_legit_no_training", "_fused_rms_norm",
}  # fmt: skip

# PyTorch's own tracers give these views another meaning than eager mode's, where they are written.
MISTRACED = {"lift_fresh", "expand", "expand_as", "broadcast_to"}


def packet_of(overload):
    return overload.overloadpacket.__name__


def in_place_name(packet):
    return f"__i{packet[2:]}" if packet.startswith("__") else f"{packet}_"


@functools.cache
def imported():
    """The overloads in the importer's tables, by packet, and the names of no ATen operator."""
    packets, others = defaultdict(list), set()
    for name in command("--operators", check=True).stdout.split():
        packet, _, overload = name.partition(".")
        spaces = [getattr(space, packet, None) for space in (aten, torch.ops.prims)]
        found = [getattr(each, overload or "default", None) for each in spaces]
        if any(found):
            packets[packet] += filter(None, found)
        else:
            others.add(name)
    return dict(packets), others


def in_place_overloads(packet):
    """All that PyTorch has, whether or not the importer means to take them."""
    forms = getattr(aten, in_place_name(packet), None)
    overloads = [getattr(forms, name) for name in forms.overloads()] if forms else []
    return [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]


# Samples


class Recorder(TorchDispatchMode):
    """Notes the calls of ATen, and those that composite operators make in their turn."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        self.calls.append((packet_of(overload), args, kwargs or {}))
        with self:
            result = overload.decompose(*args, **kwargs or {})
        return overload(*args, **kwargs or {}) if result is NotImplemented else result


@functools.cache
def _opinfos():
    """Importing them takes seconds, and would freeze the flags of torch.backends."""
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    found = defaultdict(list)
    for info in op_db:
        names = {info.name, info.aten_name or "", *(alias.name for alias in info.aliases)}
        for name in {
            n.removeprefix("nn.functional.").replace(".", "_").strip("_") for n in names
        }:  # fmt: skip
            found[name].append(info)
    return found


def _is_small(sample):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return all(x.numel() <= MOST_ELEMENTS for x in leaves if torch.is_tensor(x))


def samples(packet, dtype, most):
    """Arguments and keywords that may suit the packet's overloads, in a random order."""

    def make(*shape):
        return torch.testing.make_tensor(shape, dtype=dtype, device="cpu")

    found = []
    for info in _opinfos()[BORROWED.get(packet, packet).strip("_")]:
        if not info.supports_dtype(dtype, "cpu"):
            continue
        given = list(filter(_is_small, info.sample_inputs("cpu", dtype, set_seed=False)))
        for sample in random.sample(given, min(most, len(given))):
            with contextlib.suppress(Exception), torch.inference_mode(), Recorder() as recorder:
                info(sample.input, *sample.args, **sample.kwargs)
            own = [call[1:] for call in recorder.calls if call[0] == packet]
            found += own or [call[1:] for call in recorder.calls[:1]]
            if not own:
                found.append(((sample.input, *sample.args), sample.kwargs))
    found += OWN_SAMPLES.get(packet, lambda make: [])(make)
    random.shuffle(found)
    return [(list(args), kwargs) for args, kwargs in found]


# Variations on a sample, for what PyTorch's own hardly try


def with_numbers(args, kwargs):
    """Some tensors become numbers, as the Scalar overloads need."""

    def number(x):
        is_due = torch.is_tensor(x) and x.numel() and random.random() < 0.5
        return x.flatten()[0].item() if is_due else x

    return list(map(number, args)), kwargs


def with_other_dtype(args, kwargs):
    if places := [i for i, x in enumerate(args) if torch.is_tensor(x)]:
        args, place = list(args), random.choice(places)
        x = args[place]
        if x.is_floating_point() and x.is_contiguous():
            x = x * torch.rand(x.shape).div(64).add(1)  # so that rounding it shows
        args[place] = x.to(random.choice([*DTYPES, *FLOATS, torch.float64]))
    return args, kwargs


def with_special_values(args, kwargs):
    special = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-4, 100, -100, math.inf, -math.inf, math.nan]

    def sprinkle(x):
        if not x.is_floating_point():
            return x
        values = torch.tensor(special, dtype=x.dtype)[torch.randint(len(special), x.shape)]
        return torch.where(torch.rand(x.shape) < 0.5, values, x)

    return tree_map_only(torch.Tensor, sprinkle, args), kwargs


def variations(packet):
    """For attention and convolutions, PyTorch's own backends differ on what is not finite."""
    is_finite = "scaled_dot_product" in packet or packet in ("conv1d", "convolution")
    return [with_numbers, with_other_dtype, *([] if is_finite else [with_special_values])]


# Cases

PLAIN, IN_PLACE, SOURCE_WRITTEN, RESULT_WRITTEN = "plain", "in place", "source written", "written"


def _storages(tree):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(tree) if torch.is_tensor(x)}


@dataclass
class Case:
    """One call. The last two forms show whether its result shares its first tensor's memory."""

    overload: torch._ops.OpOverload
    form: str
    args: list
    kwargs: dict
    wanted: list = field(default_factory=list)
    places: list | None = None  # of the tensors among its results, if there are several
    may_alias: bool = True  # if so its outputs are copied, to be nodes of its own

    def __post_init__(self):
        self.args, self.kwargs = tree_map_only(
            torch.Tensor, lambda x: x.detach().clone(), (self.args, self.kwargs)
        )
        copies = tree_map_only(torch.Tensor, torch.clone, self.args)
        results = self.overload(*copies, **self.kwargs)
        self.may_alias = self.form != PLAIN or bool(_storages(copies) & _storages(results))
        if packet_of(self.overload) in ONLY_FIRST_RESULT:
            self.places = [0]
        elif not torch.is_tensor(results):
            self.places = [i for i, x in enumerate(results) if torch.is_tensor(x)]
        self.wanted = self.play(lambda f, *args, **kwargs: f(*args, **kwargs), lambda x: x)

    def play(self, call, give):
        """`call` makes a call, and `give` an input of each tensor."""
        given = []

        def argument(x):
            is_written = self.form != PLAIN and not given
            given.append(call(aten.clone.default, give(x)) if is_written else give(x))
            return given[-1]

        args, kwargs = tree_map_only(torch.Tensor, argument, (self.args, self.kwargs))
        result = call(self.overload, *args, **kwargs)
        results = [result]
        if self.places is not None:
            results = [call(operator.getitem, result, place) for place in self.places]
        if self.form == SOURCE_WRITTEN:
            call(aten.fill_.Scalar, given[0], 7)
        elif self.form == RESULT_WRITTEN:
            call(aten.fill_.Scalar, results[-1], 7)
        outputs = results if self.form == PLAIN else [*results, given[0]]
        return [call(aten.clone.default, x) for x in outputs] if self.may_alias else outputs

    def __str__(self):
        def show(x):
            values = f"={x.flatten().tolist()}" if x.numel() <= 4 else ""
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{values}"

        args, kwargs = tree_map_only(torch.Tensor, show, (self.args, self.kwargs))
        return f"{self.overload}, {self.form}: {args} {kwargs}"


def _fits(overload, args, kwargs):
    """ATen would take a number for a tensor, or the other way round, as no trace has it."""
    if overload is torch.ops.prims.sum.default and not args[0].is_floating_point():
        return False  # its traced dtype is not its eager one
    for parameter, value in zip(overload._schema.arguments, args, strict=False):
        takes_tensor = "Tensor" in str(parameter.type)
        if torch.is_tensor(value) and not takes_tensor:
            return False
    return True


def _cases_from(overload, form, arguments, most):
    found = []
    for args, kwargs in arguments:
        if len(found) == most:
            break
        with contextlib.suppress(Exception):  # PyTorch does not take it
            if _fits(overload, args, kwargs):
                generator = torch.get_rng_state()
                case = Case(overload, form, args, kwargs)
                if case.wanted and torch.equal(generator, torch.get_rng_state()):  # not random
                    found.append(case)
    return found


def cases(packet, dtypes, most):
    """For each overload and dtype, up to `most` samples, and fewer of each variation and form."""
    found, some = [], max(most // 4, 1)
    overloads = [(each, PLAIN) for each in imported()[0][packet] if not each._schema.is_mutable]
    overloads += [(each, IN_PLACE) for each in in_place_overloads(packet)]
    for dtype in dtypes:
        with warnings.catch_warnings(action="ignore"):
            given = samples(packet, dtype, 8 * most)
            varied = [[vary(*each) for each in given * 2] for vary in variations(packet)]
            for overload, form in overloads:
                count = most if form == PLAIN else some
                found += _cases_from(overload, form, given + varied[0], count)
                is_main = dtype in (torch.float32, torch.bfloat16, torch.int32)
                for arguments in varied if is_main else []:
                    found += _cases_from(overload, form, arguments, some)
                if form == PLAIN and dtype == torch.float32 and packet not in MISTRACED:
                    found += _cases_from(overload, SOURCE_WRITTEN, given, 2)
                    found += _cases_from(overload, RESULT_WRITTEN, given, 2)
    return found
