"""The engine in this process, to look at what it compiles."""

import numpy as np

from outboard._src.tensor import TracedTensor, name_in
from outboard._src.tracing import trees
from outboard._src.tracing.trace import Trace, current_trace
from outboard_kernels.cpu.backend import CpuBackend
from outboard_kernels.program import Spec
from outboard_protocol import graph, wire
from outboard_server.compiler.decoding import decode_module
from outboard_server.execution.device import Device, Devices
from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget
from outboard_server.execution.scheduling.callers import Caller
from outboard_server.state import graphs
from outboard_server.state.changes import feeding
from outboard_server.state.contents import Image
from outboard_server.state.runtime import UNLIMITED
from outboard_server.state.transaction import Options, Transaction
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
        self.device = Device(backend, memory)
        self.account = Account("test", UNLIMITED, UNLIMITED, Budget("memory", UNLIMITED))
        self.workspace = Workspace(self.account, "test", Image(), 0)
        self.workspace.load(Image(), self.device)
        self.path = self.workspace.path
        self.workspace.neighbours = {self.path: self.workspace}

    def feed(self, name, array):
        with Caller(self.account):
            self.workspace.feed(name, array)

    def feed_together(self, arrays):
        with Caller(self.account):
            self.workspace.apply(feeding(arrays))

    def fetch(self, name):
        return self.workspace.blob(name).read()

    def traced(self, body, *feeds):
        """Return the graph of a function of tensors."""
        trace = Trace(self)
        specs = [wire.TensorSpec(feed.dtype, feed.shape) for feed in feeds]
        with trace.active():
            names = [trace.add_input(f"x{k}", spec, False) for k, spec in enumerate(specs)]
            results = body(*(TracedTensor(trace, name) for name in names))
            trace.graph.outputs = [name_in(trace, x) for x in trees.flatten(results)[0]]
        return trace.graph

    def run(self, body, *feeds, tf32=False):
        """Run a hand-written graph, or a function of tensors."""
        feeds = [np.array(feed) for feed in feeds]
        if callable(body):
            body = self.traced(body, *feeds)
        function = decode_module(*graph.encode(body, tf32=tf32))
        with Caller(self.account):
            run = Transaction(self.workspace, function, Options(), lambda change, _: change).run
            return run(Devices([self.device]), feeds).tensors

    def describe(self, encoded, inputs):
        """What a trace asks of its server."""
        specs = [Spec(x.dtype, x.shape) for x in inputs]
        arrays = [np.frombuffer(encoded.serialized, np.uint8), *encoded.constants]
        with Caller(self.account):
            return graphs.describe(self.workspace, arrays, specs)

    @property
    def primitives(self):
        """Of the last program."""
        return [instruction.primitive for instruction in self.programs[-1].instructions]
