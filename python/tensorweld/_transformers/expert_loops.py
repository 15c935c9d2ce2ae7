"""Loops over experts whose tokens depend on data, as one computation on all (see expert_rows.py).

A loop takes an expert's rows in one of three ways, and puts its results back in the matching way:

    where(one_hot(choices).permute(2, 1, 0)[e])     out.index_add_(0, tokens, rows)
    x.split(counts.tolist())[e]                     cat(all the experts' rows)
    x[bounds[e] : bounds[e + 1]]                    out[bounds[e] : bounds[e + 1]] = rows
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._torch import owner_of, version_counter
from .expert_rows import Groups, Rows, rows_in
from .fast_path import Untraceable
from .origins import Call, Origins

_MOST_KINDS = 3  # each kind of expert runs on the rows of all


class _Expert(int):
    """In the place of a row of `nonzero`'s result."""

    def __getitem__(self, index: int) -> "_Expert":
        return [self][index]

    def item(self) -> int:
        return int(self)


@dataclass
class _Results:
    """What a loop has made so far: the experts, in order, that share each tensor."""

    groups: Groups
    kinds: list[tuple[range, Tensor]] = field(default_factory=list)

    def add(self, rows: Rows) -> None:
        experts, whole = self.kinds[-1] if self.kinds else (range(0), None)
        if rows.groups is not self.groups or rows.expert < experts.stop:
            raise Untraceable("it takes its experts' results out of their order")
        if whole is rows.whole and rows.expert == experts.stop:
            self.kinds[-1] = range(experts.start, rows.expert + 1), rows.whole
        else:
            self.kinds.append((range(rows.expert, rows.expert + 1), rows.whole))
        if len(self.kinds) > _MOST_KINDS:
            raise Untraceable("it loops over experts whose weights are not stacked in one tensor")

    def over(self, background: Any) -> Any:
        for experts, whole in self.kinds:
            background = self.groups.select(experts, whole, background)
        return background


@dataclass
class _Write:
    """One that waits for the experts that are still to come."""

    target: Tensor
    tokens: Tensor | None  # that the rows are added to; else they replace the target's own
    results: _Results

    def finish(self) -> None:
        if self.tokens is None:
            self.target.copy_(self.results.over(self.target))
        else:
            self.target.index_add_(0, self.tokens, self.results.over(0))


class ExpertLoops:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._made: dict[object, tuple[Any, Tensor]] = {}
        self._write: _Write | None = None
        self.hits_of: Tensor | None = None  # the mask whose chosen experts are being gone through

    def _once(self, kind: str, source: Tensor, make: Callable[[], Any]) -> Any:
        key = kind, id(source), version_counter(source)
        if key not in self._made:
            self._made[key] = make(), source
        return self._made[key][0]

    def _choices(self, mask: Any) -> Tensor | None:
        """The [tokens, k] experts of which this is the mask of [experts, k, tokens]."""
        turned = self._origins.of(mask)
        if turned.name != "permute" or turned.args[1:] not in ((2, 1, 0), ((2, 1, 0),)):
            return None
        hot = self._origins.of(turned.args[0])
        return hot.args[0] if hot.name == "one_hot" and isinstance(len(mask), int) else None

    def _hit_mask(self, flags: Tensor) -> Tensor | None:
        """The mask of which they say, for each expert, whether it has a token."""
        compared = self._origins.of(flags)
        if compared.name != "gt" or repr(compared.args[1:]) != "(0,)":
            return None
        summed = self._origins.of(compared.args[0])
        is_count = summed.name == "sum" and self._choices(summed.args[0]) is not None
        axes = summed.argument(1, "dim")
        is_whole = isinstance(axes, tuple | list) and {axis % 3 for axis in axes} == {1, 2}
        return summed.args[0] if is_count and is_whole and flags.dim() == 1 else None

    def _each_expert(self, mask: Tensor) -> Iterator[_Expert]:
        """Also those without a token, for which `check` makes sure that the loop does nothing."""
        self.hits_of = mask
        yield from map(_Expert, range(len(mask)))
        self.hits_of = None

    def _nonzero(self, call: Call) -> Any:
        mask = None if call.kwargs.get("as_tuple") else self._hit_mask(call.args[0])
        return NotImplemented if mask is None else self._each_expert(mask)

    def _where(self, call: Call) -> Any:
        picked = self._origins.of(call.args[0])
        if picked.name == "squeeze":
            picked = self._origins.of(picked.args[0])
        if picked.name != "getitem" or len(call.args) > 1 or call.kwargs or call.args[0].dim() != 2:
            return NotImplemented
        mask, expert = picked.args
        choices = self._choices(mask)
        if choices is None or not isinstance(expert, int) or expert < 0:
            return NotImplemented

        def sort() -> tuple[Groups, Tensor, Tensor]:
            experts, order = choices.reshape(-1).sort()
            counts = experts.float().histc(len(mask), 0, len(mask) - 1).to(torch.int32)
            groups = Groups.of_counts(counts, experts.shape[0])
            return groups, order % choices.shape[1], order // choices.shape[1]

        groups, *indices = self._once("choices", mask, sort)
        return tuple(Rows(groups, int(expert), each, mask is self.hits_of) for each in indices)

    def _split(self, call: Call) -> Any:
        x, sizes = call.args[0], call.argument(1, "split_size")
        found = list(map(self._origins.element, sizes)) if isinstance(sizes, list) else []
        if not (found and found[0]) or call.argument(2, "dim", 0) != 0:
            return NotImplemented
        counts = found[0][0]
        places = [(id(each[0]), each[1]) for each in found if each]
        if len(found) != len(counts) or places != [(id(counts), i) for i in range(len(counts))]:
            return NotImplemented
        groups = self._once("counts", counts, lambda: Groups.of_counts(counts, x.shape[0]))
        return tuple(Rows(groups, expert, x) for expert in range(groups.count))

    def _slice(self, call: Call) -> Any:
        x, part = call.args[:2]
        if not isinstance(part, slice) or part.step is not None:
            return NotImplemented
        start, stop = map(self._origins.element, (part.start, part.stop))
        if not (start and stop and start[0] is stop[0] and start[1] + 1 == stop[1]):
            return NotImplemented
        bounds, rows = start[0], x.shape[0]
        groups = self._once("bounds", bounds, lambda: Groups(bounds, rows, has_all_rows=False))
        return Rows(groups, start[1], x)

    def _put(self, target: Tensor, place: Rows, rows: Rows, tokens: Tensor | None) -> None:
        if place.groups is not rows.groups or place.expert != rows.expert:
            raise Untraceable("it mixes the tokens of different experts")
        if not (self._write and self._write.target is target and self._write.tokens is tokens):
            self.finish()
        self._write = self._write or _Write(target, tokens, _Results(rows.groups))
        self._write.results.add(rows)

    def _assign(self, call: Call) -> Any:
        target, _, rows = call.args
        place = self._slice(call) if isinstance(rows, Rows) else NotImplemented
        return place if place is NotImplemented else self._put(target, place, rows, None)

    def _index_add(self, call: Call) -> Any:
        if call.kwargs or len(call.args) != 4 or len(rows_in(call.args[2:])) != 2:
            return NotImplemented
        target, axis, tokens, rows = call.args
        if axis != 0 or isinstance(target, Rows):
            return NotImplemented
        self._put(target, tokens, rows, tokens.whole)
        return target

    def _cat(self, call: Call) -> Any:
        pieces = rows_in(call.args[0])
        if not pieces or call.argument(1, "dim", 0) != 0:
            return NotImplemented
        results = _Results(pieces[0].groups)
        for each in pieces:
            results.add(each)
        is_whole = len(pieces) == len(call.args[0]) == results.groups.count
        return results.over(0) if is_whole and results.groups.has_all_rows else NotImplemented

    def run(self, call: Call) -> Any:
        """The result of a call that starts or ends a loop's work, or NotImplemented."""
        if call.name not in ("index_add_", "__setitem__") or not rows_in(call.args):
            self._finish_before(call)
        handler = _HANDLERS.get(call.name)
        is_plain = call.args and not isinstance(call.args[0], Rows)
        return handler(self, call) if handler and is_plain else NotImplemented

    def check(self, call: Call, result: Any) -> None:
        """Of a call on other tensors than an expert's rows."""
        makes = isinstance(result, Tensor) and owner_of(result) is result
        if self.hits_of is not None and (makes or call.writes):
            raise Untraceable(f"it calls {call.name} once for each expert that has a token")

    def _finish_before(self, call: Call) -> None:
        if self._write and call.name != "__get__":
            given = [*call.args, *call.kwargs.values()]
            given += [item for each in given if isinstance(each, tuple | list) for item in each]
            bases = (owner_of(each) for each in given if isinstance(each, Tensor))
            if any(base is owner_of(self._write.target) for base in bases):
                self.finish()

    def finish(self) -> None:
        write, self._write = self._write, None
        if write:
            write.finish()


_HANDLERS = {
    "nonzero": ExpertLoops._nonzero,
    "where": ExpertLoops._where,
    "index_add_": ExpertLoops._index_add,
    "split": ExpertLoops._split,
    "cat": ExpertLoops._cat,
    "__getitem__": ExpertLoops._slice,
    "__setitem__": ExpertLoops._assign,
}
