"""Operators' schemas and small graphs from the real projects, kept as JSON for the tests."""

import json
import operator
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node

FOLDER = Path(__file__).with_name("recorded")
VERSION = 1


def _write(path, key, items, **others):
    """An item to a line, so that a new recording shows what changed."""
    head = json.dumps({"version": VERSION, **others})[:-1]
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in items)
    path.write_text(f'{head}, "{key}": [\n{lines}\n]}}\n')


def read(name, folder=FOLDER):
    recorded = json.loads((folder / f"{name}.json").read_text())
    assert recorded["version"] == VERSION
    return recorded


def add_schemas(folder, schemas):
    """An operator that only another release has stays."""
    known = dict(read("schemas", folder)["schemas"]) if (folder / "schemas.json").exists() else {}
    _write(folder / "schemas.json", "schemas", sorted((known | schemas).items()))


# Graphs


def _encode(value):
    if isinstance(value, Node):
        return {"node": value.name}
    if isinstance(value, torch.Tensor):
        return {"tensor": [_encode(value.dtype), list(value.shape), list(value.stride())]}
    if isinstance(value, list | tuple):
        return [_encode(each) for each in value]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, torch._ops.HigherOrderOperator):
        return {"operator": f"higher_order.{value.name()}"}
    if callable(value):
        return {"operator": "getitem" if value is operator.getitem else str(value)}
    return value


def _decode(value, nodes):
    if isinstance(value, list):
        return [_decode(each, nodes) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        dtype, shape, strides = _decode(content, nodes)
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if kind == "operator":
        return operator.getitem if content == "getitem" else operator.attrgetter(content)(torch.ops)
    return {"node": nodes.get, "device": torch.device, "torch": vars(torch).get}[kind](content)


def encode_graph(graph):
    """With its metadata as it is: stale for some nodes, and absent for others."""
    return [
        [node.name, _encode(node.target) if node.op == "call_function" else node.op,
         _encode(node.args), {key: _encode(each) for key, each in node.kwargs.items()},
         *([_encode(node.meta["val"])] if "val" in node.meta else [])]
        for node in graph.nodes
    ]  # fmt: skip


def write_graph(path, nodes, **facts):
    _write(path, "nodes", nodes, **facts)


def decode_graph(recorded):
    graph, nodes = Graph(), {}
    with FakeTensorMode():
        for name, target, args, kwargs, *value in recorded:
            op, target = (
                (target, name)
                if isinstance(target, str)
                else ("call_function", _decode(target, nodes))
            )
            keywords = {key: _decode(each, nodes) for key, each in kwargs.items()}
            node = graph.create_node(op, target, tuple(_decode(args, nodes)), keywords, name)
            node.meta.update(("val", _decode(each, nodes)) for each in value)
            nodes[name] = node
    return GraphModule(torch.nn.Module(), graph)
