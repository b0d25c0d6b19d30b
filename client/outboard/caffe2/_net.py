"""`Net`, which builds a NetDef operator by operator."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from outboard.caffe2 import caffe2_pb2
from outboard.caffe2._blobs import (
    Blob,
    BlobReference,
    Blobs,
    ScopedBlobReference,
    ScopedName,
    blob_name,
    listed,
    references,
    require_operator_name,
)
from outboard.caffe2._gradients import backward_pass, shift_skip
from outboard.caffe2._operators import CreateOperator
from outboard.caffe2.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from outboard.caffe2.utils import TryReadProtoWithClass
from outboard_protocol.errors import GraphError, InvalidArgumentError, quoted

_FILLS = {
    np.dtype(np.bool_): "GivenTensorBoolFill",
    np.dtype(np.int32): "GivenTensorIntFill",
    np.dtype(np.int64): "GivenTensorInt64Fill",
}
_net_names: Counter[str] = Counter()


class Net:
    """Builds a NetDef. `net.Relu("x", "y")` adds an operator, and returns its outputs.

    It starts empty, or from a NetDef, of which it takes a copy unless `inplace`.
    """

    def __init__(self, name_or_proto: str | NetDef, inplace: bool = False) -> None:
        if isinstance(name_or_proto, NetDef):
            self._net = name_or_proto if inplace else copy.deepcopy(name_or_proto)
        elif isinstance(name_or_proto, str):
            self._net = NetDef(name=name_or_proto)
        else:
            raise InvalidArgumentError(f"a Net needs a name or a NetDef, not {name_or_proto!r:.80}")
        self._net.name = _unused_net_name(self._net.name)
        self._defined_cache: set[str] | None = None
        self._names_issued: Counter[str] = Counter()

    def Proto(self) -> NetDef:
        """Return the NetDef itself, which the caller may change."""
        self._defined_cache = None
        return self._net

    def Name(self) -> str:
        return self._net.name

    def __str__(self) -> str:
        return self._net.name

    # Operators

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator_name(self, op_type)
        return functools.partial(self._add_operator, op_type)

    def _add_operator(
        self, op_type: str, inputs: Blobs = (), outputs: Blobs | int | None = None, **kwargs: Any
    ) -> Any:
        """Add an operator. `outputs` may be a count, to name them. Several return as a tuple."""
        if outputs is None:
            outputs = self.NextName(op_type)
        elif isinstance(outputs, int):
            outputs = [self.NextName(op_type, index) for index in range(outputs)]
        op = CreateOperator(op_type, inputs, outputs, **kwargs)
        self._append(op)
        results = tuple(BlobReference(name, self) for name in op.output)
        return results[0] if len(results) == 1 else results or None

    def _append(self, op: OperatorDef) -> None:
        for name in op.input:
            if name not in self._defined:
                self.AddExternalInput(name)
        self._net.op.append(op)
        self._defined.update(op.output)

    def Const(self, array: Any, blob_out: Blob | None = None, dtype: Any = None) -> BlobReference:
        """Add a blob with this value. It stays bool, int32 or int64, and is otherwise float32."""
        values = np.asarray(array, dtype)
        fill = _FILLS.get(values.dtype, "GivenTensorFill")
        return self._add_operator(fill, [], blob_out, shape=values.shape, values=values)

    def AddGradientOperators(
        self, ys: Blobs | Mapping[Blob, Blob | None], skip: int = 0
    ) -> dict[Any, BlobReference]:
        """Differentiate the sum of `ys`, and return the gradient blob of each blob on the way.

        `ys` may map each of them to the blob that holds its own gradient; None stands for ones.
        The first `skip` operators are left out.
        """
        pairs = ys.items() if isinstance(ys, Mapping) else [(y, None) for y in listed(ys)]
        seeds = {blob_name(y): None if seed is None else blob_name(seed) for y, seed in pairs}
        if not seeds:
            raise InvalidArgumentError("AddGradientOperators needs a blob to differentiate")
        for target in seeds:
            self.GetBlobRef(target)
        op, gradients = backward_pass(self._net, seeds, skip)
        self._net.op.append(op)
        self._defined.update(op.output)
        return {
            BlobReference(blob, self): BlobReference(gradient, self)
            for blob, gradient in gradients.items()
        }

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """Set the net's device option to this GPU."""
        self._net.device_option.device_type = caffe2_pb2.CUDA
        self._net.device_option.device_id = gpu_id

    def set_rand_seed(
        self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False
    ) -> None:
        """Seed the net or, with `seed_on_op_def`, each operator that it has now."""
        options: list[DeviceOption] = [self._net.device_option]
        if seed_on_op_def:
            options = [op.device_option for op in self._net.op]
        for index, option in enumerate(options):
            option.random_seed = seed + index * sequence_seed

    # Names

    @property
    def _defined(self) -> set[str]:
        if self._defined_cache is None:
            outputs = (name for op in self._net.op for name in op.output)
            self._defined_cache = {*self._net.external_input, *outputs}
        return self._defined_cache

    def BlobIsDefined(self, blob: Blob) -> bool:
        """Return whether the blob is an external input, or an operator's output."""
        return blob_name(blob) in self._defined

    def UsedBlobNames(self) -> set[str]:
        """Return the names of all blobs that the net reads, writes or declares."""
        inputs = (name for op in self._net.op for name in op.input)
        return {*self._defined, *inputs, *self._net.external_output}

    def UsesBlob(self, blob: Blob) -> bool:
        return blob_name(blob) in self.UsedBlobNames()

    def GetBlobRef(self, blob: Blob) -> BlobReference:
        """Return a reference to a blob, or raise if the net does not use it."""
        if not self.BlobIsDefined(blob) and not self.UsesBlob(blob):
            raise GraphError(f"the net {quoted(self.Name())} has no blob {quoted(blob_name(blob))}")
        return BlobReference(blob, self)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """Return a name for a new blob, to which the name scope is still to be applied."""
        stem = f"{self.Name()}/{prefix}" if prefix else f"{self.Name()}_blob"
        suffix = "" if output_id is None else f":{output_id}"
        return self._next_name(stem, "_", suffix, ScopedName(""))

    def NextBlob(self, prefix: str = "unnamed") -> BlobReference:
        """Return a reference to a new blob, whose name starts with `prefix`."""
        return BlobReference(self._next_name(prefix, "_auto_"), self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        return self.NextBlob(ScopedName(prefix))

    def _next_name(self, stem: str, separator: str, suffix: str = "", scope: str = "") -> str:
        """Return an unused name: the stem itself at first, and later the stem with a number."""
        key = scope + stem + suffix
        while True:
            self._names_issued[key] += 1
            count = self._names_issued[key]
            name = f"{stem}{separator}{count}{suffix}" if count > 1 else stem + suffix
            if scope + name not in self._defined:
                return name

    # Inputs and outputs

    def AddExternalInput(self, *inputs: Blob) -> Any:
        """Declare blobs that the net reads from the workspace. Several come back as a list."""
        added = [BlobReference(blob, self) for blob in inputs]
        for name in map(str, added):
            if name not in self._defined or name not in self._net.external_input:
                self._net.external_input.append(name)
                self._defined.add(name)
        return added[0] if len(added) == 1 else added

    def AddExternalOutput(self, *outputs: Blob) -> None:
        """Declare blobs as results of the net."""
        for name in [str(self.GetBlobRef(blob)) for blob in outputs]:
            if name not in self._net.external_output:
                self._net.external_output.append(name)

    AddExternalInputs = AddExternalInput
    AddExternalOutputs = AddExternalOutput

    def AddScopedExternalInputs(self, *inputs: Blob) -> Any:
        return self.AddExternalInput(*map(ScopedBlobReference, inputs))

    def AddScopedExternalOutputs(self, *outputs: Blob) -> None:
        self.AddExternalOutput(*references(outputs))

    def is_external_input(self, blob: Blob) -> bool:
        return blob_name(blob) in self._net.external_input

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    # Whole nets

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Blob] | None = None,
        op_id_mask: Iterable[int] | None = None,
    ) -> Net:
        """Return a copy with blobs renamed by `blob_remap`, and only the `op_id_mask` operators."""
        proto = copy.deepcopy(self._net)
        proto.name = name
        if op_id_mask is not None:
            del proto.op[:]
            proto.op.extend(self._net.op[index] for index in op_id_mask)
        _rename(proto, {blob_name(old): blob_name(new) for old, new in (blob_remap or {}).items()})
        return Net(proto, inplace=True)

    def AppendNet(self, net: Net, device_option: DeviceOption | None = None) -> Self:
        """Add another net's operators after these. `device_option` replaces their own."""
        other, offset = copy.deepcopy(net._net), len(self._net.op)
        self.AddExternalInput(*(name for name in other.external_input if name not in self._defined))
        for op in other.op:
            shift_skip(op, offset)
            if device_option is not None:
                op.device_option.CopyFrom(device_option)
            self._append(op)
        self.AddExternalOutput(*filter(self.BlobIsDefined, other.external_output))
        return self


def as_net_def(net: Any) -> NetDef:
    """Return the NetDef of a Net, a ModelHelper or a NetDef, or parse one from bytes or text."""
    if isinstance(net, str | bytes):
        return TryReadProtoWithClass(NetDef, net)
    proto = net.Proto() if hasattr(net, "Proto") else net
    if not isinstance(proto, NetDef):
        raise InvalidArgumentError(f"expected a Net or a NetDef, not {type(net).__name__}")
    return proto


def _rename(net: NetDef, new_names: Mapping[str, str]) -> None:
    lists = [net.external_input, net.external_output]
    for op in net.op:
        lists += [op.input, op.output, op.control_input]
        for argument in op.arg:
            if argument.HasField("n") and op.type != "Do":  # A Do's net has names of its own.
                _rename(argument.n, new_names)
    for names in lists:
        names[:] = [new_names.get(name, name) for name in names]


def _unused_net_name(stem: str) -> str:
    name = stem
    while name in _net_names:
        _net_names[stem] += 1
        name = f"{stem}_{_net_names[stem]}"
    _net_names[name] = 0
    return name
