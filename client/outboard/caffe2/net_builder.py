"""Builds a net, with its branches and loops, from `with` blocks.

    with NetBuilder() as builder:
        y = ops.Const(0.0)
        with ops.IfNet(ops.LT(["x", y])):
            ops.Negative("x", y)
        with ops.Else():
            ops.Copy("x", y)
    (net,) = builder.get()

A blob that a block assigns is local to it, unless it was used or in `initial_scope` before.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Self

from outboard.caffe2._arguments import MakeArgument
from outboard.caffe2._blobs import Blob, BlobReference, blob_name, require_operator_name
from outboard.caffe2._net import Net
from outboard.caffe2.caffe2_pb2 import NetDef, TensorProto
from outboard_protocol.errors import GraphError

_current: ContextVar[NetBuilder | None] = ContextVar("builder", default=None)


class NetBuilder:
    """Within its block, `ops` adds to its net. Branches and loops are always If and While."""

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Iterable[Blob] | None = None,
        _use_control_ops: bool = True,
    ) -> None:
        self._parent = _current.get()
        self.name: str = name or (self._parent.name if self._parent else "net")
        self._net = Net(self.name)
        self._initial_scope = set(map(blob_name, initial_scope or ()))

    @staticmethod
    def current() -> NetBuilder:
        builder = _current.get()
        if builder is None:
            raise GraphError("`ops` works only inside `with NetBuilder():`")
        return builder

    def current_net(self) -> Net:
        return self._net

    def get(self) -> list[Net]:
        """Return the net that was built, in a list of one."""
        return [self._net]

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _current.reset(self._token)
        if self._parent and error_type is None:
            self._join(self._parent)

    def _join(self, parent: NetBuilder) -> None:
        """Add the finished block to the one around it."""
        parent._net.AppendNet(self._net)

    def _visible(self) -> set[str]:
        outer = self._parent._visible() if self._parent else set()
        return outer | self._initial_scope | self._net.UsedBlobNames()


class _Block(NetBuilder):
    """A branch, a loop's body or its condition."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        self._outer = NetBuilder.current()

    def _as_subnet(self) -> NetDef:
        """Return a net of one Do, which shares only the blobs that the block reads or can see."""
        body = self._net.Proto()
        shared = self._outer._visible() | self._initial_scope | set(body.external_input)
        assigned = dict.fromkeys(name for op in body.op for name in op.output if name in shared)
        positions = {name: at for at, name in enumerate([*body.external_input, *assigned])}
        subnet = Net(f"{body.name}/do")
        scope = subnet.CreateScope([], subnet.NextBlob(f"{body.name}/scope"))
        subnet.Do(
            _exactly([*body.external_input, scope]),
            _exactly([*assigned, scope]),
            net=body,
            inner_blobs=positions.keys(),
            outer_blobs_idx=positions.values(),
        )
        subnet.AddExternalOutput(*assigned)
        return subnet.Proto()


class _If(_Block):
    def __init__(self, condition: Blob, name: str | None) -> None:
        super().__init__(name)
        self._condition = condition

    def _join(self, parent: NetBuilder) -> None:
        branch = self._as_subnet()
        inputs = [self._condition, *_exactly(branch.external_input)]
        parent._net.If(inputs, _exactly(branch.external_output), then_net=branch)


class _Else(_Block):
    def _join(self, parent: NetBuilder) -> None:
        branch, operators = self._as_subnet(), parent._net.Proto().op
        op = operators[-1] if operators else None
        if op is None or op.type != "If" or any(arg.name == "else_net" for arg in op.arg):
            raise GraphError("ops.Else() must come straight after an ops.IfNet() block")
        op.arg.append(MakeArgument("else_net", branch))
        op.input.extend([name for name in branch.external_input if name not in op.input])
        op.output.extend([name for name in branch.external_output if name not in op.output])
        parent._net._append(operators.pop())  # Appending it again declares its new inputs.


class _While(_Block):
    condition: tuple[BlobReference, NetDef] | None = None

    def _join(self, parent: NetBuilder) -> None:
        if self.condition is None:
            raise GraphError("ops.WhileNet() needs an ops.Condition() block")
        (blob, test), body = self.condition, self._as_subnet()
        inputs = dict.fromkeys([str(blob), *test.external_input, *body.external_input])
        outputs = dict.fromkeys([*test.external_output, *body.external_output])
        parent._net.While(_exactly(inputs), _exactly(outputs), loop_net=body, cond_net=test)


class _Condition(_Block):
    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        loop = self._outer
        if not isinstance(loop, _While) or loop.condition:
            raise GraphError("ops.Condition() belongs in an ops.WhileNet() block, once")
        self._loop, self._outer = loop, loop._outer  # The body's local blobs are hidden from it.

    def _join(self, parent: NetBuilder) -> None:
        operators = self._net.Proto().op
        if not operators or not operators[-1].output:
            raise GraphError("ops.Condition() must end with the operator that gives the condition")
        blob = BlobReference(operators[-1].output[0])
        if blob not in self._outer._visible():  # Declaring it keeps it from being local.
            self._outer._net.ConstantFill([], blob, value=False, dtype=TensorProto.BOOL)
        self._loop.condition = blob, self._as_subnet()
        self._loop._initial_scope.update(self._net.Proto().external_input)


def _exactly(names: Iterable[Blob]) -> list[BlobReference]:
    """Return full names as references, so that the name scope leaves them alone."""
    return [BlobReference(name) for name in names]


class Operations:
    """`ops.Relu(...)`, `ops.Const(...)` and the like add to the innermost block's net."""

    def net(self) -> Net:
        return NetBuilder.current().current_net()

    def __getattr__(self, op_type: str) -> Any:
        require_operator_name(self, op_type)
        return getattr(self.net(), op_type)

    def IfNet(self, cond: Blob, name: str | None = None) -> NetBuilder:
        """Open a block that runs if `cond`, a boolean of one element, is true."""
        return _If(cond, name)

    def Else(self, name: str | None = None) -> NetBuilder:
        """Open a block that runs if the IfNet just before it does not."""
        return _Else(name)

    def WhileNet(self, name: str | None = None) -> NetBuilder:
        """Open a block that repeats while the Condition within it holds."""
        return _While(name)

    def Condition(self, name: str | None = None) -> NetBuilder:
        """Open a block that runs before each trip. Its last operator's output is the condition."""
        return _Condition(name)


ops = Operations()
