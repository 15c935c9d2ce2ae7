"""Tracing only the layers that differ, for a graph that needs no weights.

A layer that is built like an earlier one, and is called with the same other arguments, leaves only
a mark in the trace. The earlier layer's nodes are then copied to its place.
"""

from types import MethodType
from typing import Any

import torch
from torch.fx import Graph, Node
from transformers.cache_utils import Cache, DynamicCache

from .._torch import pytree
from .._transformers.fakes import model_tensors
from .._transformers.fast_path import Untraceable

BEGIN, END = -1, -2  # in a template's marks; a repeat's has its template's number
_NUMBERING = ("layer_idx", "layer_id", "layer_index", "layer_number")


@torch.library.custom_op("tensorweld_trace::mark", mutates_args=())
def _mark(values: list[torch.Tensor], layer: int, template: int) -> list[torch.Tensor]:
    return [each.clone() for each in values]


_mark.register_fake(lambda values, layer, template: [torch.empty_like(each) for each in values])


def _build_of(layer: torch.nn.Module, number: int, count: int) -> str:
    """All that its code can see of a layer, but for its weights' values and its number."""
    parts: list[Any] = [(k, v.shape, v.dtype) for k, v in model_tensors(layer).items()]
    for module in layer.modules():
        plain = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)}
        config = vars(module.config) if hasattr(module, "config") else {}
        lists = [v[number] for v in config.values() if isinstance(v, list) and len(v) == count]
        parts += [type(module), {k: v for k, v in plain.items() if k not in _NUMBERING}, lists]
    return repr(parts)


class Repeats:
    """It changes the model's layers, so the model is good only for this trace."""

    def __init__(self, model: torch.nn.Module) -> None:
        decoder = model.get_decoder()  # type: ignore[operator]
        own = set(decoder.modules())  # a vision tower may have as many layers
        lists = {k: v for k, v in model.named_modules() if isinstance(v, torch.nn.ModuleList)}
        count = model.config.get_text_config().num_hidden_layers  # type: ignore[operator, union-attr]
        paths = [path for path, each in lists.items() if len(each) == count and each in own]
        if not paths:
            raise Untraceable("it has no list of layers")
        self._path, self._names = paths[0], list(model_tensors(model))
        self._templates: dict[Any, tuple[int, Any, Any]] = {}
        for number, layer in enumerate(lists[self._path]):
            layer.forward = MethodType(
                self._forward(number, _build_of(layer, number, count)), layer
            )

    def _forward(self, number: int, build: str) -> Any:
        def forward(layer: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if number == 0:
                self._templates.clear()
            others = pytree.tree_leaves((args, kwargs))
            cache = next((each for each in others if isinstance(each, Cache)), None)
            key = (
                build,
                hidden.dtype,
                *(id(e) if torch.is_tensor(e) else repr(e) for e in others if e is not cache),
            )
            if key in self._templates:
                template, rest, _ = self._templates[key]
                if isinstance(cache, DynamicCache):
                    _cache_alike(cache, number, template)
                hidden = _marked(hidden, cache, number, template)
            else:
                hidden = _marked(hidden, cache, number, BEGIN)
                output = type(layer).forward(layer, hidden, *args, **kwargs)
                hidden, rest = (
                    (output, None) if torch.is_tensor(output) else (output[0], output[1:])
                )
                hidden = _marked(hidden, cache, number, END)
                if all(each is None for each in rest or ()):
                    self._templates[key] = number, rest, others  # which keeps their ids theirs
            return hidden if rest is None else (hidden, *rest)

        return forward

    def expand(self, graph: Graph) -> None:
        weights = dict(zip(self._names, graph.find_nodes(op="placeholder"), strict=False))
        bodies: dict[int, list[Node]] = {}
        marks = graph.find_nodes(op="call_function", target=torch.ops.tensorweld_trace.mark.default)
        for mark in marks:
            _, number, template = mark.args
            results = mark.args[0]
            if template == BEGIN:
                bodies[number] = [mark]
                while (node := bodies[number][-1].next) not in marks:
                    bodies[number].append(node)
                bodies[number].append(node)
            elif template != END:
                own, theirs = (f"{self._path}.{each}." for each in (number, template))
                copies = {
                    node: weights[own + name.removeprefix(theirs)]
                    for name, node in weights.items()
                    if name.startswith(theirs)
                }
                results = _copy(bodies[template], mark, copies)
            mark.meta["results"] = results
        for mark in reversed(marks):
            for item in list(mark.users):
                item.replace_all_uses_with(mark.meta["results"][item.args[1]])
                graph.erase_node(item)
            graph.erase_node(mark)
        graph.lint()
        if any(not node.users and node.meta["val"].dim() > 1 and name.startswith(self._path)
               for name, node in weights.items()):  # fmt: skip
            raise Untraceable("a layer's weights are not all its own")


def _cache_alike(cache: Any, number: int, template: int) -> None:
    """A dry run must find the types that a repeat would have cached."""
    if template < len(cache.layers) and (first := cache.layers[template]).get_seq_length():
        cache.update(first.keys, first.values, number)
        if hasattr(first, "indexer_keys"):
            cache.update_indexer(first.indexer_keys, number)
    theirs = [each for each in cache.state_types if each.place[0] == template]
    cache.state_types += [each._replace(place=(number, *each.place[1:])) for each in theirs]


def _marked(hidden: torch.Tensor, cache: Any, number: int, template: int) -> torch.Tensor:
    """The layer's part of the cache goes through the mark too."""
    if cache is None or isinstance(cache, DynamicCache):
        return hidden
    held: list[Any] = []  # each tensor's container, and its key there
    if number < len(cache.layers) and (own := cache.layers[number]).is_initialized:
        held += [(vars(own), "keys"), (vars(own), "values")]
        held += [(own.index_keys, index) for index in range(len(own.index_keys))]
    held += [(cache.states, place) for place in cache.states if place[0] == number]
    hidden, *marked = _mark([hidden, *(table[key] for table, key in held)], number, template)
    for (table, key), tensor in zip(held, marked, strict=True):
        table[key] = tensor
    return hidden


def _copy(body: list[Node], mark: Any, copies: dict[Node, Node]) -> list[Node]:
    """`body` runs from a template's first mark to its last. Returns the copy's results."""
    begin, *nodes, end = body
    with mark.graph.inserting_before(mark):
        for node in nodes:
            if begin in node.all_input_nodes:
                copies[node] = mark.args[0][node.args[1]]
            else:
                copies[node] = mark.graph.node_copy(node, lambda each: copies.get(each, each))
    return [copies[each] for each in end.all_input_nodes]
