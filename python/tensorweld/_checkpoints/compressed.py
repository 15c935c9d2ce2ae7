"""Loading a quantised checkpoint into a Transformers model, with its weights kept narrow.

The model is built without storage. Each of its tensors is then taken from the files, and each
tensor of the files must be taken, so that nothing is left random or silently dropped.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .adapted_linear import order_of, quant_linear, share_orders
from .floats import warn_of_unused
from .method import Method
from .quant_experts import QuantExperts, parts_of, projections_of
from .quant_linear import QuantLinear
from .saved_names import SavedNames
from .tensors import Tensors


def _stacked_order(name: str, layers: Sequence[QuantLinear], experts: int) -> Tensor | None:
    orders = list(map(order_of, layers))
    if all(each is None for each in orders):
        return None
    plain = torch.arange(layers[0].in_features)
    stack = torch.stack([plain if each is None else each for each in orders])
    by_expert: Tensor = stack.unflatten(0, (experts, -1))
    if (by_expert != by_expert[:, :1]).any():
        raise ValueError(f"{name}: an expert's gate and up with different g_idx are not supported")
    return by_expert[:, 0].contiguous()


def _stacked(name: str, layers: Sequence[QuantLinear], experts: int) -> QuantLinear:
    """One layer for all experts, from each one's in turn."""

    def kind(layer: QuantLinear) -> Any:
        parts = (layer.weight, layer.weight_scale, layer.weight_offset)
        layouts = [(each.dtype, each.shape) for each in parts if each is not None]
        return layer.encoding, layer.quantiser, layouts

    if any(kind(each) != kind(layers[0]) for each in layers):
        raise ValueError(
            f"{name}: experts with different schemes or input scales are not supported"
        )

    def stack(part: str) -> Any:
        parts: list[Any] = [getattr(each, part, None) for each in layers]
        return None if parts[0] is None else torch.cat(parts).unflatten(0, (experts, -1))

    weight, scale, offset = map(stack, ("weight", "weight_scale", "weight_offset"))
    parts = (layers[0].encoding, weight, scale, offset, None, layers[0].quantiser)
    order = _stacked_order(name, layers, experts)
    return quant_linear(*parts, order=order, factor=stack("factor"))


def _take_experts(tensors: Tensors, name: str, experts: Any, method: Method) -> Any:
    """Most files have linear layers for each expert, where the model has stacks of them."""
    holder = QuantExperts(experts)
    for projection in projections_of(experts):
        placeholder = getattr(experts, projection)
        shape = placeholder.mT.shape if experts.is_transposed else placeholder.shape
        if stack := method.take_stack(
            tensors, f"{name}.{projection}", shape, experts.is_transposed
        ):
            holder.set_projection(projection, stack)
            continue
        if f"{name}.{projection}" in tensors.left:
            continue  # it is stored as the model has it
        if experts.is_transposed or experts.has_bias or not experts.is_concatenated:
            raise ValueError(f"{name}: quantised experts of this layout are not supported")
        (count, rows, columns), parts = shape, parts_of(projection)
        layers = [f"{name}.{index}.{part}" for index in range(count) for part in parts]
        linear = torch.nn.Linear(columns, rows // len(parts), False, "meta", placeholder.dtype)
        if not any(map(tensors.is_quantised, layers)):
            floats = torch.cat(
                [tensors.take_like(f"{each}.weight", linear.weight) for each in layers]
            )
            setattr(experts, projection, torch.nn.Parameter(floats.view_as(placeholder), False))
            continue
        taken = []
        for layer in layers:
            if not method.quantises(tensors, layer, linear):
                raise ValueError(
                    f"{layer}: experts that are only partly quantised are not supported"
                )
            taken.append(method.take_linear(tensors, layer, linear))
        holder.set_projection(projection, _stacked(name, taken, count))
    if not any(isinstance(each, QuantLinear) for each in holder.modules()):
        return experts
    for part, placeholder in list(experts.named_parameters(recurse=False)):
        if placeholder.is_meta:  # such as a bias, to which the holder would give another name
            tensor = tensors.take_like(f"{name}.{part}", placeholder)
            setattr(experts, part, torch.nn.Parameter(tensor, False))
    return holder


def assign(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def compute_buffers(model: Any) -> None:
    """Those that checkpoints leave out, such as RoPE's frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        assign(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()


def _is_plain_linear(module: torch.nn.Module) -> bool:
    """A subclass may only spell the product otherwise, which small integers show exactly."""
    if type(module).forward is torch.nn.Linear.forward:
        return True
    if not isinstance(module, torch.nn.Linear):
        return False
    probe, x = copy.deepcopy(module), torch.arange(-3.0, 3).view(1, 2, 3)
    probe.weight = torch.nn.Parameter(torch.arange(-5.0, 7).view(4, 3))
    probe.bias = None if module.bias is None else torch.nn.Parameter(torch.arange(4.0))
    try:
        return torch.equal(probe(x), torch.nn.Linear.forward(probe, x))
    except Exception:  # it may expect anything of its input, and return anything
        return False


def _load_quantised_layers(model: Any, tensors: Tensors, method: Method) -> None:
    for name, module in list(model.named_modules()):
        if projections_of(module):
            model.set_submodule(name, _take_experts(tensors, name, module, method))
        elif module is model.get_output_embeddings() and not tensors.has_layer(name):
            continue  # it is tied, whatever the config's lists say of it
        elif method.quantises(tensors, name, module):
            if not _is_plain_linear(module):
                raise ValueError(f"{name}: a quantised {type(module).__name__} is not supported")
            model.set_submodule(name, method.take_linear(tensors, name, module))
    share_orders(model)


def _load_float_tensors(model: Any, tensors: Tensors) -> None:
    """Tied tensors stay tied, unless the checkpoint has different values for them."""
    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta:
            names_of[tensor].append(name)
    for placeholder, names in names_of.items():
        stored = [name for name in names if name in tensors.left] or names
        values = {name: tensors.take_like(name, placeholder) for name in stored}
        if isinstance(placeholder, torch.nn.Parameter):
            values = {name: torch.nn.Parameter(value, False) for name, value in values.items()}
        shared = values.pop(stored[0])
        for name in names:
            differs = name in values and not torch.equal(values[name], shared)
            assign(model, name, values[name] if differs else shared)


def _is_spare(name: str, modules: Mapping[str, torch.nn.Module]) -> bool:
    """Whether it is of a whole tower, head or layer that the model lacks."""
    path = owner = name.rpartition(".")[0]
    while path not in modules:
        path = path.rpartition(".")[0]
    is_in_layer = any(step.isdigit() for step in path.split("."))
    return path != owner and not is_in_layer and any(True for _ in modules[path].children())


def _check_leftovers(model: Any, tensors: Tensors) -> None:
    harmless = [r"rotary_emb\.inv_freq$", r"\.position_ids$"]
    harmless += model._keys_to_ignore_on_load_unexpected or ()
    left = [x for x in sorted(tensors.left) if not any(re.search(each, x) for each in harmless)]
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in left:
        if not _is_spare(name, modules):
            raise tensors.error(name, "is unexpected: neither the model nor its scheme has it")
    warn_of_unused(tensors.checkpoint, list(map(tensors.saved_name, left)))


def fill_quantised(model: Any, tensors: Tensors, method: Method) -> None:
    """Gives a model that has no storage its tensors, and its quantised layers."""
    compute_buffers(model)
    SavedNames(model).translate(tensors)
    _load_quantised_layers(model, tensors, method)
    _load_float_tensors(model, tensors)
    method.finish(tensors)
    _check_leftovers(model, tensors)
