"""Counting a graph's calls, and holding our fusions against a project's own."""

from collections import Counter


def calls(graph):
    """By the operators' names, without their overloads."""
    targets = (node.target for node in graph.nodes if node.op == "call_function")
    return Counter(str(each.overloadpacket) for each in targets if hasattr(each, "overloadpacket"))


def show(counts):
    return (
        ", ".join(f"{n} {name.partition('.')[2]}" for name, n in sorted(counts.items())) or "none"
    )


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
