"""Kernel fusion: from a list of statements and calls to a shorter list of kernels and calls.

Kernels stand in a schedule, in which each comes after all that it depends on. A statement starts as
a kernel of its own at the end. Two kernels merge if every thread would read only what it has itself
computed, and if one can move next to the other without breaking a dependency.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from outboard_kernels.cuda.expressions import inputs_of
from outboard_kernels.cuda.plan import Region
from outboard_kernels.cuda.statements import Fused, OpaqueCall, Statement, Work
from outboard_kernels.cuda.views import View
from outboard_kernels.extents import opaque
from outboard_kernels.program import Shape

_MAX_DISTANCE = 48  # how far a kernel may move in the schedule, since moving keeps memory alive
_MAX_INSTRUCTIONS = 128
_MAX_REDUCTIONS = 8
_MAX_TEMPORARIES = 6
_NEGLIGIBLE_BYTES = 1 << 20
_MAX_VIEWS = 40
_MAX_PARAMETERS = 440  # CUDA allows 512, and a kernel needs some for its own sizes.
_SIBLINGS = 4  # how many earlier readers of an input are tried as partners
_MAX_PARTNERS = 24  # This bounds the search, since a commit depends on every reader of its blob.


def fuse(
    work: Sequence[Work], results: Collection[Region], merge: bool
) -> list[Fused | OpaqueCall]:
    """Return the work in an order in which it can run, with the commits after all that can fail."""
    schedule = _Schedule()
    can_fail = [n for n, item in enumerate(work) if isinstance(item, OpaqueCall) or item.is_guard]
    fence = max(can_fail, default=-1) + 1
    for number, item in enumerate(work):
        schedule.append(item)
        if merge and isinstance(item, Statement):
            schedule.merge_last(item, floor=fence if number >= fence else 0)
    return schedule.finish(results)


@dataclass(eq=False, slots=True)
class _Node:
    content: Fused | OpaqueCall
    place: int
    members: list[Work]
    views: set[View] = field(default_factory=set)


class _Schedule:
    def __init__(self) -> None:
        self._nodes: dict[Work, _Node] = {}
        self._numbers: dict[Work, int] = {}
        self._before: dict[Work, list[Work]] = {}
        self._after: dict[Work, list[Work]] = defaultdict(list)
        self._writer: dict[Region, Work] = {}
        self._readers: dict[Region, list[Work]] = defaultdict(list)

    def append(self, item: Work) -> None:
        reads = dict.fromkeys(item.reads)
        before = [self._writer[r] for r in reads | dict.fromkeys(item.outputs) if r in self._writer]
        number = self._numbers[item] = len(self._numbers)
        if isinstance(item, Statement):
            before += self._readers[item.overwrites] if item.overwrites else ()
            kernel = Fused(item.target.shape, item.reduction, [item])
            views = {*inputs_of(item.expr), item.target}
            self._nodes[item] = _Node(kernel, number, [item], views)
        else:
            before += [
                reader for region in item.outputs for reader in self._readers.pop(region, ())
            ]
            self._nodes[item] = _Node(item, number, [item])
        self._before[item] = before
        for earlier in before:
            self._after[earlier].append(item)
        for region in reads:
            self._readers[region].append(item)
        self._writer.update(dict.fromkeys(item.outputs, item))

    def merge_last(self, stmt: Statement, floor: int) -> None:
        """Try merging the newest statement with its producers, and other readers of its inputs."""
        size = stmt.target.spec.size
        large = [view.region for view in inputs_of(stmt.expr) if view.traffic >= size > 1]
        siblings = [other for region in large for other in self._readers[region][-_SIBLINGS - 1 :]]
        partners = sorted({*self._before[stmt], *siblings}, key=self._numbers.__getitem__)
        for partner in reversed(partners[-_MAX_PARTNERS:]):
            nodes = self._nodes[partner], self._nodes[stmt]
            early, late = sorted(nodes, key=lambda node: node.place)
            is_near = stmt.is_commit or late.place - early.place <= _MAX_DISTANCE
            if early is not late and early.place >= floor and is_near:
                self._merge(early, late)

    def finish(self, results: Collection[Region]) -> list[Fused | OpaqueCall]:
        for item, node in self._nodes.items():
            if not isinstance(item, Statement):
                continue
            is_read = any(self._reads_from_memory(later, item) for later in self._after[item])
            if is_read or item.writes in results or item.is_commit:
                assert isinstance(node.content, Fused)
                node.content.stored.add(item)
        return [node.content for node in sorted({*self._nodes.values()}, key=lambda n: n.place)]

    def _reads_from_memory(self, reader: Work, writer: Statement) -> bool:
        is_apart = self._nodes[reader] is not self._nodes[writer]
        return is_apart and writer.writes in (*reader.reads, *reader.outputs)

    def _merge(self, early: _Node, late: _Node) -> None:
        kernel = _joined(early, late)
        if kernel is None or (late.place > early.place + 1 and _needs_much_memory(kernel)):
            return
        links = ((a, b) for b in late.members for a in self._before[b] if self._nodes[a] is early)
        if not all(_is_within_thread(kernel, a, b) for a, b in links):
            return
        if all(place <= early.place for place in self._places(self._before, late)):
            place = early.place
        elif all(place >= late.place for place in self._places(self._after, early)):
            place = late.place
        else:
            return
        kernel.stmts.sort(key=self._numbers.__getitem__)
        merged = _Node(kernel, place, [*kernel.stmts], early.views | late.views)
        self._nodes.update(dict.fromkeys(kernel.stmts, merged))

    def _places(self, neighbours: dict[Work, list[Work]], node: _Node) -> Iterable[int]:
        nodes = (self._nodes[other] for member in node.members for other in neighbours[member])
        return (other.place for other in nodes if other is not node)


def _joined(early: _Node, late: _Node) -> Fused | None:
    """Return one kernel for two nodes, if their shapes allow it and it is not too large."""
    a, b = early.content, late.content
    if isinstance(a, OpaqueCall) or isinstance(b, OpaqueCall):
        return None
    main, other = (a, b) if a.reduction else (b, a)
    if other.reduction:
        assert main.reduction
        alike = other.reduction._replace(operation=main.reduction.operation)
        fits = _same_shape(other.shape, main.shape) and alike == main.reduction
    else:
        fits = _same_shape(other.shape, main.shape) or _fits_results(other, main)
    stmts, views = a.stmts + b.stmts, len(early.views | late.views)
    is_small = (
        fits
        and views <= min(_MAX_VIEWS, _MAX_PARAMETERS // (len(main.shape) + 2))
        and sum(len(stmt.positions) or 1 for stmt in stmts) <= _MAX_INSTRUCTIONS
        and sum(stmt.reduction is not None for stmt in stmts) <= _MAX_REDUCTIONS
    )
    return Fused(main.shape, main.reduction, stmts) if is_small else None


def _needs_much_memory(kernel: Fused) -> bool:
    """Return whether the kernel needs many temporaries at once, which unfused could take turns."""
    read = {v.region: v.traffic for stmt in kernel.stmts for v in inputs_of(stmt.expr)}
    written = {stmt.writes: stmt.target.traffic for stmt in kernel.stmts}
    sizes = read | written
    crossing = [sizes[r] for r in read.keys() ^ written.keys() if r.space == "scratch"]
    return holds_too_many(_MAX_TEMPORARIES, *crossing)


@opaque
def holds_too_many(limit: int, *sizes: int) -> bool:
    """Return whether the sizes add up to more than `limit` times the largest of them."""
    return sum(sizes) > limit * max(sizes, default=0) + _NEGLIGIBLE_BYTES


def _fits_results(kernel: Fused, reducer: Fused) -> bool:
    """Return whether `kernel` can run once for each of the reducer's results."""
    if not reducer.reduction or reducer.reduction.splits > 1:
        return False
    kept = tuple(n for axis, n in enumerate(reducer.shape) if axis not in reducer.reduction.axes)
    # In a commit, one thread would overwrite what the others of its group still read.
    return _same_shape(kernel.shape, kept) and not any(stmt.is_commit for stmt in kernel.stmts)


def _same_shape(a: Shape, b: Shape) -> bool:
    """Compare as `==` does, which on extents would also record where unequal shapes differ."""
    return len(a) == len(b) and _halves_agree(*a, *b)


@opaque
def _halves_agree(*extents: int) -> bool:
    return extents[: len(extents) // 2] == extents[len(extents) // 2 :]


def _is_within_thread(kernel: Fused, first: Work, second: Work) -> bool:
    """Return whether each element of `second` depends only on the same element of `first`."""
    assert isinstance(first, Statement)
    assert isinstance(second, Statement)
    if first.writes == second.writes:
        return False
    if first.writes in second.reads and first.reduction and first.reduction.splits > 1:
        return False
    if not _reads_only(kernel, second, first.target):
        return False
    overwritten = second.overwrites and second.target._replace(region=second.overwrites)
    return not overwritten or _reads_only(kernel, first, overwritten)


def _reads_only(kernel: Fused, stmt: Statement, place: View) -> bool:
    """Return whether `place` is the only view of its region that the statement reads."""
    views = (view for view in inputs_of(stmt.expr) if view.region == place.region)
    return all(kernel.spread(view) == kernel.spread(place) for view in views)
