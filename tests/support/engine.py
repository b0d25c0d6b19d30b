"""The engine in this process, to look at what it compiles."""

import numpy as np

from outboard import graph, wire
from outboard.tensor import TracedTensor, name_in
from outboard.tracing import trees
from outboard.tracing.trace import Trace, current_trace
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Spec
from outboard_server.box import UNLIMITED
from outboard_server.execution.device import Device, Devices
from outboard_server.graph.decoding import decode_function
from outboard_server.quotas.accounts import Account, Caller, current_caller
from outboard_server.scheduling.interrupt import Interrupt
from outboard_server.state.contents import Image
from outboard_server.state.transaction import Options
from outboard_server.state.workspace import Workspace


def blob(name, value=None):
    """Within a function that an engine runs, assign a blob if given a value; and read it."""
    trace = current_trace()
    if value is not None:
        trace.assign_blob(name, name_in(trace, value))
    return TracedTensor(trace, trace.read_blob(name))


class Engine:
    def __init__(self, backend=None, memory=None):
        self.programs = []
        backend = backend or CpuBackend()
        compile = backend.compile
        backend.compile = lambda program, by: self.programs.append(program) or compile(program, by)
        self.device, account = Device(backend, memory), Account("test", UNLIMITED, UNLIMITED)
        current_caller.set(Caller(account))
        self.workspace = Workspace(account, "test", Devices([self.device]), self.device, Image())

    def run(self, body, *feeds, tf32=False):
        """Run a hand-written graph, or a function of tensors."""
        feeds = [np.array(feed) for feed in feeds]
        if callable(body):
            trace = Trace(self)
            specs = [wire.TensorSpec(feed.dtype, feed.shape) for feed in feeds]
            with trace.active():
                names = [trace.add_input(f"x{k}", spec, False) for k, spec in enumerate(specs)]
                results = body(*(TracedTensor(trace, name) for name in names))
                trace.graph.outputs = [name_in(trace, x) for x in trees.flatten(results)[0]]
            body = trace.graph
        function = decode_function(*graph.encode(body, tf32=tf32))
        return self.workspace.run(function, feeds, Interrupt(), Options())

    def describe(self, encoded, inputs):
        """What a trace asks of its server."""
        specs = [Spec(x.dtype, x.shape) for x in inputs]
        with self.workspace.turn(Interrupt()) as turn:
            return self.workspace.describe(decode_function(*encoded), specs, turn)

    @property
    def primitives(self):
        """Of the last program."""
        return [instruction.primitive for instruction in self.programs[-1].instructions]
