"""The program that the server makes of some work on the device "outboard"."""

from outboard.torch._lazy import record, sending
from outboard.torch._lazy.fragments import Outline
from outboard.torch._lazy.graphs import Speller
from outboard.torch._tensors import access, generator
from outboard_protocol.graph import Graph, Input
from support.engine import Engine


def program_of(work):
    """Compile what `work()` records for the tensors that it returns."""
    with record.lock, generator.replaced_by(generator.state().clone()), record.nested() as pending:
        results = [access.read(x) for x in work()]
    outline, graph, engine = Outline(pending.instructions), Graph(), Engine()
    skeleton = outline.joined(results, str)
    names = [f"x{k}" for k in range(len(outline.inputs))]
    graph.inputs += map(Input, names)
    graph.outputs += Speller(graph).spell(skeleton, names, outline.numbers, {})
    engine.run(graph, *sending.fetch_all(outline.inputs))
    (program,) = engine.programs
    return program


def primitives_of(work):
    return [instruction.primitive for instruction in program_of(work).instructions]
