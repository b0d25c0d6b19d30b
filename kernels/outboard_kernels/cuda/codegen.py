"""Writes the CUDA source of a fused kernel.

A kernel without a reduction takes each element once. In one with reductions, a team of threads
makes passes over the terms of a result, and between them computes what it needs once for each
result: a softmax is three passes over a row that stays in the cache. Every value is rounded to its
dtype as if it had been stored, so fusing changes no result.

A thread takes a pack of W adjacent elements at a time. Each kernel is compiled for wide packs and
for single elements, and an argument chooses.
"""

import itertools
from collections.abc import Sequence

from outboard_kernels.cuda.expressions import EXPRESSIONS, c_type
from outboard_kernels.cuda.formulas import Formula, heaviest, inputs_of
from outboard_kernels.cuda.plan import WIDTH, Launch, Pointer
from outboard_kernels.cuda.tasks import Fused, Task
from outboard_kernels.cuda.teams import Teams
from outboard_kernels.cuda.views import View
from outboard_kernels.cuda.writer import MAX_BLOCKS, Walk, Writer, blocks_for, index_type
from outboard_kernels.dtypes import computed_in


def generate(kernel: Fused, status: Pointer | None, packs: bool = True) -> Launch:
    """A kernel that commits does nothing if the status shows that a guard has failed."""
    return _Generator(kernel, packs).launch(status)


class _Generator:
    def __init__(self, kernel: Fused, packs: bool) -> None:
        self.kernel = kernel
        self.writer = Writer()
        self.names = (f"v{number}" for number in itertools.count())
        self.by_target = {kernel.spread(task.target): task for task in kernel.tasks}
        self.kept: dict[Task, str] = {}  # the packs that hold what there is one of for each result
        self.written: set[Task] = set()  # in an earlier pass

        stored = [kernel.spread(task.target) for task in kernel.tasks if task in kernel.stored]
        read = (kernel.spread(view) for task in kernel.tasks for view in inputs_of(task.formula))
        self._views = [*dict.fromkeys([*stored, *(v for v in read if v not in self.by_target)])]
        first = next((task for task in kernel.tasks if task.reduction), None)
        order = heaviest(inputs_of(first.formula) if first else self._views).order
        reduced = kernel.reduction.axes if kernel.reduction else ()
        self.results = Walk(
            self.writer, "i", tuple(a for a in order if a not in reduced), self._views
        )
        self.terms = Walk(self.writer, "k", tuple(a for a in order if a in reduced), self._views)
        self._is_along_terms = bool(reduced) and order[-1] in reduced
        walks = self.results, self.terms
        self.packed, other = walks[::-1] if self._is_along_terms else walks
        self._widest = WIDTH if packs and not self.packed.is_trivial else 1
        self._width = self._widest if self.packed.allows_packs(other) else 1

    def launch(self, status: Pointer | None) -> Launch:
        writer, tasks = self.writer, self.kernel.tasks
        writer.line(f"using Index = {index_type(self._views)};")
        if status and any(task.is_commit for task in tasks):
            writer.line(f"if (*{writer.parameter('const u64*', status)}) return;")
        width = writer.parameter("i64", self._width)
        with writer.block(f"with_packs<{self._widest}>({width}, [&](auto pack)", "});"):
            writer.line("constexpr int W = decltype(pack)::width;")
            blocks = self._reducing() if self.kernel.reduction else self._elementwise()
        return writer.launch(blocks)

    def _elementwise(self) -> int:
        count = self.results.count
        with self.writer.block(f"FOR_EACH_PACK(i, {self.writer.index(count)})"):
            self.results.unravel(self._views)
            _Stage(self, [self.results]).write(self.kernel.tasks)
        return blocks_for(count // self._width)

    def _reducing(self) -> int:
        assert self.kernel.reduction
        writer, splits = self.writer, self.kernel.reduction.splits
        teams = Teams.of(self.results.count, self.terms.count, self._is_along_terms, self._width)
        writer.define(results=self.results.count, terms=self.terms.count)
        writer.define(lanes=teams.lanes, tiles=teams.tiles, splits=splits)
        writer.line(f"using Team = {'Rows' if self._is_along_terms else 'Columns'}<W, Index>;")
        with writer.block("for (Index job = blockIdx.x; job < tiles * splits; job += gridDim.x)"):
            writer.line("const Team team(job, lanes, tiles, splits);")
            writer.line("const Index i = team.result;")
            self.results.unravel(self._views)
            for per_result, per_term in self._passes():
                self._write_per_result(per_result)
                self._write_pass(per_term)
        return min(teams.tiles * splits, MAX_BLOCKS)

    def _passes(self) -> list[tuple[list[Task], list[Task]]]:
        """For each pass, the tasks of results that come before it, and the tasks of terms."""
        kernel = self.kernel
        number: dict[Task, int] = {}
        for task in kernel.tasks:
            sources = (self.by_target.get(kernel.spread(view)) for view in inputs_of(task.formula))
            ready = (number[source] + bool(source.reduction) for source in sources if source)
            number[task] = max(ready, default=0)
        last = max(number[task] for task in kernel.tasks if not kernel.is_per_result(task))
        passes: list[tuple[list[Task], list[Task]]] = [([], []) for _ in range(last + 2)]
        for task in kernel.tasks:  # no pass may read what a commit has overwritten
            per_result, per_term = passes[last if task.is_commit else number[task]]
            (per_result if kernel.is_per_result(task) else per_term).append(task)
        return passes

    def _write_per_result(self, tasks: Sequence[Task]) -> None:
        if tasks:
            packs = {task: self._declare(task) for task in tasks}
            with self.writer.block("if (i < results)"):
                _Stage(self, [self.results]).write(tasks, packs)
            self._keep(packs)

    def _write_pass(self, tasks: Sequence[Task]) -> None:
        writer = self.writer
        sums = {task: self._declare(task) for task in tasks if task.reduction}
        if sums or any(task in self.kernel.stored or task.is_guard for task in tasks):
            with writer.block("if (i < results) FOR_EACH_TERM(k, team, terms)"):
                self.terms.unravel(self._views)
                _Stage(self, [self.results, self.terms]).write(tasks, sums)
        self.written.update(self.kernel.stored.intersection(tasks))
        results = {}
        for task, name in sums.items():
            results[task], element = next(self.names), c_type(task.target.dtype)
            writer.line(f"const auto {results[task]} = team.template total<{element}>({name});")
        self._keep(results)

    def _declare(self, task: Task) -> str:
        name, dtype = next(self.names), task.target.dtype
        if task.reduction:
            kind = f"{task.reduction.operation.capitalize()}<{c_type(computed_in(dtype))}>"
            self.writer.line(f"Running<{kind}, Team::results> {name};")
        else:
            self.writer.line(f"Pack<{c_type(dtype)}, Team::results> {name}{{}};")
        return name

    def _keep(self, packs: dict[Task, str]) -> None:
        self.kept |= packs
        for task, pack in packs.items():
            if task in self.kernel.stored:
                store = self.store(task.target, [self.results], pack, " + team.split")
                self.writer.line(f"if (i < results && team.lane == 0) {store}")

    def store(self, target: View, walks: Sequence[Walk], pack: str, shift: str = "") -> str:
        place = self.place(target, walks, mutable=True)
        return f"store({place}{shift}, {self.step(target, walks)}, {pack});"

    def offset(self, view: View, walks: Sequence[Walk]) -> list[str]:
        return [term for walk in walks for term in walk.offset(self.kernel.spread(view))]

    def place(self, view: View, walks: Sequence[Walk], mutable: bool = False) -> str:
        declared = f"{'' if mutable else 'const '}{c_type(view.dtype)}*"
        pointer = self.writer.parameter(declared, view.pointer, (self.kernel.spread(view), mutable))
        offset = " + ".join(self.offset(view, walks))
        return f"{pointer} + ({offset})" if offset else pointer

    def step(self, view: View, walks: Sequence[Walk]) -> str:
        """As `load` and `store` take it: its type tells them if a pack lies side by side."""
        step = self.packed.step(self.kernel.spread(view)) if self.packed in walks else "0"
        return {"0": "repeated", "1": "adjacent"}.get(step, step)


class _Stage:
    """The code of some tasks for one pack: its loads, its arithmetic, and then its stores."""

    def __init__(self, generator: _Generator, walks: Sequence[Walk]) -> None:
        """Within the loops of these walks."""
        self._generator = generator
        self._kernel = generator.kernel
        self._writer = generator.writer
        self._walks = walks
        self._width = "W" if generator.packed in walks else "1"
        self._arithmetic: list[str] = []
        self._elements: dict[Formula, str] = {}
        self._names: dict[str, str] = {}  # by expression

    def write(self, tasks: Sequence[Task], packs: dict[Task, str] | None = None) -> None:
        """Each of the `packs` takes its task's elements. Other tasks are stored, if need be."""
        generator, writer, stores = self._generator, self._writer, []
        for task in tasks:
            if packs and task in packs:
                element = self._element(task.formula)
                line = f".take(e, widen({element}));" if task.reduction else f"[e] = {element};"
                self._arithmetic.append(packs[task] + line)
            elif task in self._kernel.stored:
                pack = next(generator.names)
                writer.line(f"Pack<{c_type(task.target.dtype)}, W> {pack};")
                self._arithmetic.append(f"{pack}[e] = {self._element(task.formula)};")
                stores.append(generator.store(task.target, self._walks, pack))
            elif task.is_guard:
                self._element(task.formula)
        with writer.block(f"FOR_EACH_ELEMENT(e, {self._width})"):
            for line in self._arithmetic:
                writer.line(line)
        for line in stores:
            writer.line(line)

    def _element(self, formula: Formula) -> str:
        """An expression for a formula's element `e`, in the type that it is stored as."""
        if formula not in self._elements:
            self._elements[formula] = self._compute(formula)
        return self._elements[formula]

    def _compute(self, formula: Formula) -> str:
        if isinstance(formula, View):
            return self._read(self._kernel.spread(formula))
        operands = [f"widen({self._element(operand)})" for operand in formula.operands]
        if formula.reports_to:
            status, number = formula.reports_to
            operands.append(self._writer.parameter("u64*", status, status))
            operands.append(self._writer.parameter("i64", number, formula.reports_to))
        expression = EXPRESSIONS[formula.primitive].format(*operands)
        expression = f"convert<{c_type(formula.dtype)}>({expression})"
        if expression not in self._names:
            self._names[expression] = next(self._generator.names)
            self._arithmetic.append(f"const auto {self._names[expression]} = {expression};")
        return self._names[expression]

    def _read(self, view: View) -> str:
        generator, writer, element = self._generator, self._writer, c_type(view.dtype)
        source = generator.by_target.get(view)
        if source in generator.kept:
            return f"{generator.kept[source]}[e]"
        if source and source not in generator.written:
            return self._element(source.formula)
        if view.source == "bits":
            return f"from_bits<{element}>({writer.parameter('i64', view.offset, view)})"
        step = generator.step(view, self._walks)
        if view.source == "memory":
            call = f"load<{self._width}>({generator.place(view, self._walks)}, {step})"
        else:
            start = writer.parameter("i64", view.offset, view)
            place = " + ".join([start, *generator.offset(view, self._walks)])
            if view.source == "count":
                call = f"count<{element}, {self._width}>({place}, {step})"
            else:
                stream = writer.parameter("const u64*", Pointer(view.region), view.region)
                call = f"draw<{self._width}>({stream}, {place}, {step})"
        writer.line(f"const auto {(name := next(generator.names))} = {call};")
        return f"{name}[e]"
