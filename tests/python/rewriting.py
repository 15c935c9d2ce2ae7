"""Tracing a function, rewriting its graph, and holding the result against the function."""

import copy
from collections import Counter

import tensorweld
import torch
from checks import assert_matches, observe
from torch.fx.experimental.proxy_tensor import make_fx


def trace(function, *inputs, mode="fake", **settings):
    with torch.no_grad():
        traced = make_fx(function, tracing_mode=mode, _allow_non_fake_inputs=True, **settings)
        return traced(*copy.deepcopy(inputs))


def trace_model(model, ids, mode="fake"):
    """The graph, and its inputs. The weights are among them, as in AOTAutograd's graphs."""
    state = dict([*model.named_parameters(), *model.named_buffers()])

    def forward(ids, *weights):
        given = dict(zip(state, weights, strict=True))
        mask = {"full_attention": None, "sliding_attention": None}
        keywords = dict(
            use_cache=False, attention_mask=mask if hasattr(model.config, "layer_types") else None
        )
        return torch.func.functional_call(model, given, ids, keywords).logits

    inputs = (ids, *(weight.detach() for weight in state.values()))
    return trace(forward, *inputs, mode=mode), inputs


def calls(module):
    """How often the graph calls each operator, without its overload's name."""
    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    return Counter(str(getattr(target, "overloadpacket", target.__name__)) for target in targets)


def assert_sound(module):
    """It is in order, and every node's metadata describes what the node computes."""
    module.graph.lint()
    for node in module.graph.nodes:
        if node.op == "call_function":
            assert "val" in node.meta or not node.users, node


def rewrite(function, *inputs, manager=None, mode="fake", compile_range=None, exact=False):
    """Returns the graph and the report, once values, writes and shared storage are as before."""
    module = trace(function, *inputs, mode=mode)
    report = (manager or tensorweld.PassManager())(module, compile_range)
    assert_sound(module)
    assert_matches(observe(module, inputs), observe(function, inputs), exact)
    return module, report


def reasons(report):
    return {miss.rule: miss.reason for miss in report.misses}
