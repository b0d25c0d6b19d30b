"""Code generation: from the statements of a fused kernel to a `Launch` with its CUDA source.

A kernel without a reduction visits each element once. In one with reductions, a group of threads
makes passes over the terms of a result, and between passes computes what there is one of for each
result: a softmax is three passes over a row that stays in the cache. Every value is rounded to its
dtype as if it had been stored, so fusing changes no result.

A thread loads and stores a vector of W adjacent elements at a time. Each kernel is compiled for
both wide vectors and single elements, and an argument chooses between the two.
"""

import itertools
from collections.abc import Sequence

from outboard_kernels.cuda.c_syntax import C_TEMPLATES, c_type
from outboard_kernels.cuda.expressions import Expr, inputs_of, largest
from outboard_kernels.cuda.plan import WIDTH, Launch, Pointer
from outboard_kernels.cuda.statements import Fused, Statement
from outboard_kernels.cuda.thread_groups import ThreadGroups
from outboard_kernels.cuda.views import View
from outboard_kernels.cuda.writer import Loop, Writer, blocks_for, index_type
from outboard_kernels.dtypes import computed_in


def generate(kernel: Fused, status: Pointer | None, vectorize: bool = True) -> Launch:
    """Generate a kernel. One that commits returns at once if `status` shows a failed guard."""
    return _Generator(kernel, vectorize).launch(status)


class _Generator:
    def __init__(self, kernel: Fused, vectorize: bool) -> None:
        self.kernel = kernel
        self.writer = Writer()
        self.names = (f"v{number}" for number in itertools.count())
        self.by_target = {kernel.spread(stmt.target): stmt for stmt in kernel.stmts}
        self.kept: dict[Statement, str] = {}  # the variables that hold per-result values
        self.written: set[Statement] = set()  # those that an earlier pass has stored

        stored = [kernel.spread(stmt.target) for stmt in kernel.stmts if stmt in kernel.stored]
        read = (kernel.spread(view) for stmt in kernel.stmts for view in inputs_of(stmt.expr))
        self._views = [*dict.fromkeys([*stored, *(v for v in read if v not in self.by_target)])]
        first = next((stmt for stmt in kernel.stmts if stmt.reduction), None)
        order = largest(inputs_of(first.expr) if first else self._views).order
        reduced = kernel.reduction.axes if kernel.reduction else ()
        kept = tuple(axis for axis in order if axis not in reduced)
        self.results = Loop(self.writer, "i", kept, self._views)
        self.terms = Loop(self.writer, "k", tuple(a for a in order if a in reduced), self._views)
        self._is_along_terms = bool(reduced) and order[-1] in reduced
        # The loop over the axis that is innermost in memory is the one that takes vectors.
        loops = self.results, self.terms
        self.vectorized, other = loops[::-1] if self._is_along_terms else loops
        self._widest = WIDTH if vectorize and not self.vectorized.is_trivial else 1
        self._width = self.vectorized.vector_width(other) if self._widest > 1 else 1

    def launch(self, status: Pointer | None) -> Launch:
        writer, stmts = self.writer, self.kernel.stmts
        writer.line(f"using Index = {index_type(self._views)};")
        if status and any(stmt.is_commit for stmt in stmts):
            writer.line(f"if (*{writer.parameter('const u64*', status)}) return;")
        width = writer.parameter("i64", self._width)
        with writer.block(f"with_vectors<{self._widest}>({width}, [&](auto vec)", "});"):
            writer.line("constexpr int W = decltype(vec)::width;")
            blocks = self._reducing() if self.kernel.reduction else self._elementwise()
        return writer.launch(blocks)

    def _elementwise(self) -> int:
        count = self.results.count
        with self.writer.block(f"FOR_EACH_VECTOR(i, {self.writer.index(count)})"):
            self.results.unravel(self._views)
            _Body(self, [self.results]).write(self.kernel.stmts)
        return blocks_for(count, self._width)

    def _reducing(self) -> int:
        assert self.kernel.reduction
        writer, splits = self.writer, self.kernel.reduction.splits
        results, terms = self.results.count, self.terms.count
        groups = ThreadGroups.of(results, terms, self._is_along_terms, self._width)
        writer.define(results=results, terms=terms)
        writer.define(lanes=groups.lanes, tiles=groups.tiles, splits=splits)
        writer.line(f"using Group = {'Rows' if self._is_along_terms else 'Columns'}<W, Index>;")
        with writer.block("for (Index b = blockIdx.x; b < tiles * splits; b += gridDim.x)"):
            writer.line("const Group group(b, lanes, tiles, splits);")
            writer.line("const Index i = group.result;")
            self.results.unravel(self._views)
            for per_result, per_term in self._passes():
                self._write_per_result(per_result)
                self._write_pass(per_term)
        return groups.blocks(splits)

    def _passes(self) -> list[tuple[list[Statement], list[Statement]]]:
        """Return, for each pass, the per-result statements before it and its per-term ones."""
        kernel = self.kernel
        number: dict[Statement, int] = {}
        for stmt in kernel.stmts:
            sources = (self.by_target.get(kernel.spread(view)) for view in inputs_of(stmt.expr))
            ready = (number[source] + bool(source.reduction) for source in sources if source)
            number[stmt] = max(ready, default=0)
        last = max(number[stmt] for stmt in kernel.stmts if not kernel.is_per_result(stmt))
        passes: list[tuple[list[Statement], list[Statement]]] = [([], []) for _ in range(last + 2)]
        for stmt in kernel.stmts:  # Commits go last, so that no pass reads what they overwrite.
            per_result, per_term = passes[last if stmt.is_commit else number[stmt]]
            (per_result if kernel.is_per_result(stmt) else per_term).append(stmt)
        return passes

    def _write_per_result(self, stmts: Sequence[Statement]) -> None:
        if stmts:
            vecs = {stmt: self._declare(stmt) for stmt in stmts}
            with self.writer.block("if (i < results)"):
                _Body(self, [self.results]).write(stmts, vecs)
            self._keep(vecs)

    def _write_pass(self, stmts: Sequence[Statement]) -> None:
        writer = self.writer
        sums = {stmt: self._declare(stmt) for stmt in stmts if stmt.reduction}
        if sums or any(stmt in self.kernel.stored or stmt.is_guard for stmt in stmts):
            with writer.block("if (i < results) FOR_EACH_TERM(k, group, terms)"):
                self.terms.unravel(self._views)
                _Body(self, [self.results, self.terms]).write(stmts, sums)
        self.written.update(self.kernel.stored.intersection(stmts))
        results = {}
        for stmt, name in sums.items():
            results[stmt], element = next(self.names), c_type(stmt.target.dtype)
            writer.line(f"const auto {results[stmt]} = group.template total<{element}>({name});")
        self._keep(results)

    def _declare(self, stmt: Statement) -> str:
        name, dtype = next(self.names), stmt.target.dtype
        if stmt.reduction:
            kind = f"{stmt.reduction.operation.capitalize()}<{c_type(computed_in(dtype))}>"
            self.writer.line(f"Accumulator<{kind}, Group::results> {name};")
        else:
            self.writer.line(f"Vec<{c_type(dtype)}, Group::results> {name}{{}};")
        return name

    def _keep(self, vecs: dict[Statement, str]) -> None:
        """Make per-result values available to later passes, and store those that must be."""
        self.kept |= vecs
        for stmt, vec in vecs.items():
            if stmt in self.kernel.stored:
                store = self.store(stmt.target, [self.results], vec, " + group.split")
                self.writer.line(f"if (i < results && group.lane == 0) {store}")

    def store(self, target: View, loops: Sequence[Loop], vec: str, shift: str = "") -> str:
        place = self.place(target, loops, mutable=True)
        return f"store({place}{shift}, {self.stride(target, loops)}, {vec});"

    def offset(self, view: View, loops: Sequence[Loop]) -> list[str]:
        return [term for loop in loops for term in loop.offset(self.kernel.spread(view))]

    def place(self, view: View, loops: Sequence[Loop], mutable: bool = False) -> str:
        declared = f"{'' if mutable else 'const '}{c_type(view.dtype)}*"
        pointer = self.writer.parameter(declared, view.pointer, (self.kernel.spread(view), mutable))
        offset = " + ".join(self.offset(view, loops))
        return f"{pointer} + ({offset})" if offset else pointer

    def stride(self, view: View, loops: Sequence[Loop]) -> str:
        """Return a vector's stride as C++. `load` and `store` specialise on the two named ones."""
        view = self.kernel.spread(view)
        stride = self.vectorized.inner_stride(view) if self.vectorized in loops else "0"
        return {"0": "repeated", "1": "adjacent"}.get(stride, stride)


class _Body:
    """A loop body: the code of some statements for one vector, as loads, arithmetic and stores."""

    def __init__(self, generator: _Generator, loops: Sequence[Loop]) -> None:
        self._generator = generator
        self._kernel = generator.kernel
        self._writer = generator.writer
        self._loops = loops  # the loops around it
        self._width = "W" if generator.vectorized in loops else "1"
        self._arithmetic: list[str] = []
        self._elements: dict[Expr, str] = {}
        self._names: dict[str, str] = {}  # variables, by the C++ that they hold

    def write(self, stmts: Sequence[Statement], vecs: dict[Statement, str] | None = None) -> None:
        """Write the code. A statement in `vecs` fills that variable; others store if they must."""
        generator, writer, stores = self._generator, self._writer, []
        for stmt in stmts:
            if vecs and stmt in vecs:
                element = self._element(stmt.expr)
                line = f".take(e, widen({element}));" if stmt.reduction else f"[e] = {element};"
                self._arithmetic.append(vecs[stmt] + line)
            elif stmt in self._kernel.stored:
                vec = next(generator.names)
                writer.line(f"Vec<{c_type(stmt.target.dtype)}, W> {vec};")
                self._arithmetic.append(f"{vec}[e] = {self._element(stmt.expr)};")
                stores.append(generator.store(stmt.target, self._loops, vec))
            elif stmt.is_guard:
                self._element(stmt.expr)
        with writer.block(f"FOR_EACH_ELEMENT(e, {self._width})"):
            for line in self._arithmetic:
                writer.line(line)
        for line in stores:
            writer.line(line)

    def _element(self, expr: Expr) -> str:
        """Return the C++ for element `e` of an expression, in the type that it is stored as."""
        if expr not in self._elements:
            self._elements[expr] = self._compute(expr)
        return self._elements[expr]

    def _compute(self, expr: Expr) -> str:
        if isinstance(expr, View):
            return self._read(self._kernel.spread(expr))
        operands = [f"widen({self._element(operand)})" for operand in expr.operands]
        if expr.reports_to:
            status, number = expr.reports_to
            operands.append(self._writer.parameter("u64*", status, status))
            operands.append(self._writer.parameter("i64", number, expr.reports_to))
        code = C_TEMPLATES[expr.primitive].format(*operands)
        code = f"convert<{c_type(expr.dtype)}>({code})"
        if code not in self._names:
            self._names[code] = next(self._generator.names)
            self._arithmetic.append(f"const auto {self._names[code]} = {code};")
        return self._names[code]

    def _read(self, view: View) -> str:
        generator, writer, element = self._generator, self._writer, c_type(view.dtype)
        source = generator.by_target.get(view)
        if source in generator.kept:
            return f"{generator.kept[source]}[e]"
        if source and source not in generator.written:
            return self._element(source.expr)
        if view.source == "bits":
            return f"from_bits<{element}>({writer.parameter('i64', view.offset, view)})"
        stride = generator.stride(view, self._loops)
        if view.source == "memory":
            call = f"load<{self._width}>({generator.place(view, self._loops)}, {stride})"
        else:
            start = writer.parameter("i64", view.offset, view)
            place = " + ".join([start, *generator.offset(view, self._loops)])
            if view.source == "count":
                call = f"count<{element}, {self._width}>({place}, {stride})"
            else:
                stream = writer.parameter("const u64*", Pointer(view.region), view.region)
                call = f"draw<{self._width}>({stream}, {place}, {stride})"
        writer.line(f"const auto {(name := next(generator.names))} = {call};")
        return f"{name}[e]"
