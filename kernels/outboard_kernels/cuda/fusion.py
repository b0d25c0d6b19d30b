"""Merges tasks into kernels.

Kernels stand in a row, in which each comes after all that it depends on. A task starts as a kernel
of its own at the end. Two kernels merge if every thread would read only what it has itself
computed, and one of them can move to the other without passing anything that it must not.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from outboard_kernels.cuda.formulas import inputs_of
from outboard_kernels.cuda.plan import Region
from outboard_kernels.cuda.tasks import Call, Fused, Task, Work
from outboard_kernels.cuda.views import View

_MAX_DISTANCE = 48  # that a kernel moves along the row, since moving keeps memory alive
_MAX_INSTRUCTIONS = 128
_MAX_REDUCTIONS = 8
_MAX_TEMPORARIES = 6
_NEGLIGIBLE_BYTES = 1 << 20
_MAX_VIEWS = 40
_MAX_PARAMETERS = 440  # of CUDA's 512, which leaves enough for a kernel's own sizes
_SIBLINGS = 4  # of the earlier readers of an input, that are tried
_MAX_PARTNERS = 24  # in all, since a commit follows every reader of its blob


def fuse(work: Sequence[Work], results: Collection[Region], merge: bool) -> list[Fused | Call]:
    """The work in an order in which it can run, with the commits after all that can fail."""
    row = _Row()
    can_fail = [n for n, item in enumerate(work) if isinstance(item, Call) or item.is_guard]
    fence = max(can_fail, default=-1) + 1
    for number, item in enumerate(work):
        row.append(item)
        if merge and isinstance(item, Task):
            row.merge_last(item, floor=fence if number >= fence else 0)
    return row.finish(results)


@dataclass(eq=False, slots=True)
class _Node:
    content: Fused | Call
    place: int
    members: list[Work]
    views: set[View] = field(default_factory=set)


class _Row:
    def __init__(self) -> None:
        self._nodes: dict[Work, _Node] = {}
        self._numbers: dict[Work, int] = {}
        self._before: dict[Work, list[Work]] = {}
        self._after: dict[Work, list[Work]] = defaultdict(list)
        self._writer: dict[Region, Work] = {}
        self._readers: dict[Region, list[Work]] = defaultdict(list)

    def append(self, item: Work) -> None:
        reads = dict.fromkeys(item.reads)
        before = [self._writer[r] for r in reads | {item.writes: None} if r in self._writer]
        number = self._numbers[item] = len(self._numbers)
        if isinstance(item, Task):
            before += self._readers[item.overwrites] if item.overwrites else ()
            kernel = Fused(item.target.shape, item.reduction, [item])
            self._nodes[item] = _Node(
                kernel, number, [item], {*inputs_of(item.formula), item.target}
            )
        else:
            self._nodes[item] = _Node(item, number, [item])
        self._before[item] = before
        for earlier in before:
            self._after[earlier].append(item)
        for region in reads:
            self._readers[region].append(item)
        self._writer[item.writes] = item

    def merge_last(self, task: Task, floor: int) -> None:
        """With the kernels that give it its inputs, and those that read the same large ones."""
        size = task.target.spec.size
        large = [view.region for view in inputs_of(task.formula) if view.traffic >= size > 1]
        siblings = [other for region in large for other in self._readers[region][-_SIBLINGS - 1 :]]
        partners = sorted({*self._before[task], *siblings}, key=self._numbers.__getitem__)
        for partner in reversed(partners[-_MAX_PARTNERS:]):
            nodes = self._nodes[partner], self._nodes[task]
            early, late = sorted(nodes, key=lambda node: node.place)
            is_near = task.is_commit or late.place - early.place <= _MAX_DISTANCE
            if early is not late and early.place >= floor and is_near:
                self._merge(early, late)

    def finish(self, results: Collection[Region]) -> list[Fused | Call]:
        for item, node in self._nodes.items():
            is_read = any(self._reads_from_memory(later, item) for later in self._after[item])
            if isinstance(item, Task) and (is_read or item.is_commit or item.writes in results):
                assert isinstance(node.content, Fused)
                node.content.stored.add(item)
        return [node.content for node in sorted({*self._nodes.values()}, key=lambda n: n.place)]

    def _reads_from_memory(self, reader: Work, writer: Work) -> bool:
        is_apart = self._nodes[reader] is not self._nodes[writer]
        return is_apart and writer.writes in (*reader.reads, reader.writes)

    def _merge(self, early: _Node, late: _Node) -> None:
        kernel = _joined(early, late)
        if kernel is None or (late.place > early.place + 1 and _would_hoard(kernel)):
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
        kernel.tasks.sort(key=self._numbers.__getitem__)
        merged = _Node(kernel, place, [*kernel.tasks], early.views | late.views)
        self._nodes.update(dict.fromkeys(kernel.tasks, merged))

    def _places(self, neighbours: dict[Work, list[Work]], node: _Node) -> Iterable[int]:
        nodes = (self._nodes[other] for member in node.members for other in neighbours[member])
        return (other.place for other in nodes if other is not node)


def _joined(early: _Node, late: _Node) -> Fused | None:
    """One kernel for the tasks of two, if their shapes allow it and it is not too large."""
    a, b = early.content, late.content
    if isinstance(a, Call) or isinstance(b, Call):
        return None
    main, other = (a, b) if a.reduction else (b, a)
    if other.reduction:
        assert main.reduction
        alike = other.reduction._replace(operation=main.reduction.operation) == main.reduction
        fits = other.shape == main.shape and alike
    else:
        fits = other.shape == main.shape or _fits_results(other, main)
    tasks, views = a.tasks + b.tasks, len(early.views | late.views)
    is_small = (
        fits
        and views <= min(_MAX_VIEWS, _MAX_PARAMETERS // (len(main.shape) + 2))
        and sum(len(task.positions) or 1 for task in tasks) <= _MAX_INSTRUCTIONS
        and sum(task.reduction is not None for task in tasks) <= _MAX_REDUCTIONS
    )
    return Fused(main.shape, main.reduction, tasks) if is_small else None


def _would_hoard(kernel: Fused) -> bool:
    """Whether it would need many temporaries at once, that could have lived one after another."""
    read = {v.region: v.traffic for task in kernel.tasks for v in inputs_of(task.formula)}
    written = {task.writes: task.target.traffic for task in kernel.tasks}
    sizes = read | written
    crossing = [sizes[r] for r in read.keys() ^ written.keys() if r.space == "scratch"]
    return holds_too_many(crossing, _MAX_TEMPORARIES)


def holds_too_many(sizes: Collection[int], limit: int) -> bool:
    """Counted in the largest of them."""
    return sum(sizes) > limit * max(sizes, default=0) + _NEGLIGIBLE_BYTES


def _fits_results(kernel: Fused, reducer: Fused) -> bool:
    """Commits do not: one thread would overwrite what the others of its team still read."""
    if not reducer.reduction or reducer.reduction.splits > 1:
        return False
    kept = tuple(n for axis, n in enumerate(reducer.shape) if axis not in reducer.reduction.axes)
    return kernel.shape == kept and not any(task.is_commit for task in kernel.tasks)


def _is_within_thread(kernel: Fused, first: Work, second: Work) -> bool:
    """Whether whatever orders two tasks happens element for element."""
    assert isinstance(first, Task)
    assert isinstance(second, Task)
    if first.writes == second.writes:
        return False
    if first.writes in second.reads and first.reduction and first.reduction.splits > 1:
        return False
    if not _reads_only(kernel, second, first.target):
        return False
    overwritten = second.overwrites and second.target._replace(region=second.overwrites)
    return not overwritten or _reads_only(kernel, first, overwritten)


def _reads_only(kernel: Fused, task: Task, place: View) -> bool:
    """Whether this is all that the task reads of the view's region."""
    views = (view for view in inputs_of(task.formula) if view.region == place.region)
    return all(kernel.spread(view) == kernel.spread(place) for view in views)
