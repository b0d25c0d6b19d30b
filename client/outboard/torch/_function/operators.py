"""Watches each operator of a step, on any device, for the tensors that it takes from outside."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from outboard.torch._function import symbols
from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.guards import CpuTensorGuard, flags_of, placement
from outboard.torch._function.on_cpu import OnCpu, on_device
from outboard.torch._lazy import lines
from outboard.torch._ops.lowering import aten
from outboard.torch._tensors import access
from outboard.torch._tensors.tensor import DEVICE, RemoteTensor
from outboard_protocol.errors import UnsupportedError

# PyTorch lets these take tensors from both the CPU and a device.
_MIXING = (
    aten._to_copy, aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_,
)  # fmt: skip
_DRAW = (
    "draw from PyTorch's CPU generator, since each call would get the same numbers; draw with "
    "device='outboard', or pass the numbers as an argument"
)


class Operators(TorchDispatchMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture
        # These are the tensors from outside, by id, with their placements when they were first met.
        self.enclosed: dict[int, tuple[RemoteTensor, Any]] = {}
        self.flags: list[Any] = []  # and what autograd knew of them then
        self.enclosed_on_cpu: dict[int, CpuTensorGuard] = {}
        # What the step has made is kept until `forget`, so that no id or address is used twice.
        self._views: dict[int, RemoteTensor] = {}  # of the tensors from outside
        self._cpu_storages: dict[int, torch.UntypedStorage] = {}
        # LayerDrop asks `torch.rand(()) < rate` even at a rate of 0, when the number is of no
        # account. So such a draw gives a dummy, with its line, and only another use is refused.
        self._dummies: dict[int, tuple[torch.Tensor, lines.Line]] = {}

    def install(self) -> None:
        """Take over the methods of tensors that reach no operator, or would lose a symbol."""
        capture = self._capture
        for name in ("data", "requires_grad"):
            capture.replace(RemoteTensor, name, self._watched(getattr(RemoteTensor, name)))
        for name in ("requires_grad_", "register_hook", "tolist"):
            capture.wrap(RemoteTensor, name, self._meeting)
        for name in ("numpy", "tolist"):
            capture.wrap(torch.Tensor, name, self._meeting)
        for kind in (RemoteTensor, OnCpu):
            capture.wrap(kind, "item", lambda _, tensor: self._item(tensor))
            capture.wrap(kind, "__bool__", lambda _, tensor: bool(self._item(tensor)))
            capture.wrap(kind, "__format__", capture.printing)
            capture.wrap(kind, "__repr__", capture.printing)

    def _meeting(self, method: Any, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return method(self.meet(tensor), *args, **kwargs)

    def _watched(self, attribute: Any) -> property:
        def assign(tensor: RemoteTensor, value: Any) -> None:
            if self._capture.is_active:
                self.meet(tensor)
                self.meet(value)
            attribute.__set__(tensor, value)

        return property(attribute.__get__, assign)

    def forget(self) -> None:
        self._views.clear()
        self._cpu_storages.clear()
        self._dummies.clear()

    def is_from_outside(self, tensor: RemoteTensor) -> bool:
        return tensor._storage not in self._capture.made and id(tensor) not in self._views

    def meet(self, tensor: Any) -> Any:
        """Note that the step uses this tensor, and return it."""
        if isinstance(tensor, RemoteTensor):
            if id(tensor) not in self.enclosed and self.is_from_outside(tensor):
                self.enclosed[id(tensor)] = tensor, placement(tensor)
                self.flags.append(flags_of(tensor))
                if (storage := tensor._storage).value is None:
                    with self._capture.outside():
                        access.read(tensor)  # This initialises it.
                if storage.value:
                    self._capture.before.setdefault(storage, storage.value)
        elif id(tensor) in self._dummies:
            raise cannot_follow(_DRAW, self._dummies[id(tensor)][1])
        elif self.is_enclosed_on_cpu(tensor) and id(tensor) not in self.enclosed_on_cpu:
            with self._capture.outside():
                self.enclosed_on_cpu[id(tensor)] = CpuTensorGuard(tensor)
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            return self._fresh(args[0])
        if args and (dummy := self._dummies.get(id(args[0]))):
            if op is aten.detach.default:
                return self._dummy(op(args[0]), dummy[1])
            if op is aten.lt.Scalar and args[1] <= 0:
                return self._made(torch.tensor(False))
        operands = list(_leaves([args, list(kwargs.values())]))
        tensors = [self.meet(x) for x in operands if isinstance(x, torch.Tensor)]
        device = kwargs.get("device")
        is_remote = any(isinstance(x, RemoteTensor) for x in tensors)
        varies = any(isinstance(x, OnCpu) or symbols.symbol_of(x) for x in operands)
        if op is aten._local_scalar_dense.default and (is_remote or varies):
            scalar = self._item(args[0])  # PyTorch's C++ computes with ints, so they must be plain.
            return int(scalar) if isinstance(scalar, torch.SymInt) else scalar
        is_moved = op is aten._to_copy.default or op is aten.copy_.default
        target = args[0].device if op is aten.copy_.default else device
        if target.type == DEVICE.type if target else is_remote:
            if varies:
                args, kwargs = tree_map(lambda x: self._beside_the_device(op, x), (args, kwargs))
            return self._made(op(*args, **kwargs), tensors)
        if (varies or (is_remote and is_moved)) and (not target or target.type == "cpu"):
            try:
                return self._through_twins(op, args, kwargs)
            except UnsupportedError:  # The step asks for the CPU, so the CPU may do it.
                if is_remote or _written(op, args, kwargs):
                    raise
                args, kwargs = tree_map_only(OnCpu, OnCpu.contents, (args, kwargs))
        return self._on_cpu(op, args, kwargs)

    def _item(self, tensor: torch.Tensor) -> Any:
        if (count := tensor.numel()) != 1:
            raise RuntimeError(f"a Tensor with {count} elements cannot be converted to Scalar")
        value = access.read(self.meet(on_device(tensor)))
        return symbols.of_scalar(self._capture, value, tensor.dtype)

    def _fresh(self, tensor: torch.Tensor) -> torch.Tensor:
        """Take what `torch.tensor` has made. That of `from_numpy` is an array's, from outside."""
        is_own = isinstance(tensor, RemoteTensor) or tensor.untyped_storage().resizable()
        return self._made(tensor) if is_own else tensor

    def _beside_the_device(self, op: OpOverload, x: Any) -> Any:
        """Return what an operator of the device gets for an operand."""
        if not isinstance(x, OnCpu):
            return x
        if not x.ndim or op.overloadpacket in _MIXING:
            return x.twin
        if not x.is_floating_point():  # It may be a setting, as the lengths of sequences are.
            return x.contents()
        raise RuntimeError(
            f"{op.overloadpacket.__name__} at {lines.current()}: expected all tensors to be on the "
            f"same device, but found {DEVICE} and cpu"
        )

    def _through_twins(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Record an operator of the CPU whose operands differ between calls."""
        if _is_random(op, args, kwargs):
            raise cannot_follow(_DRAW)
        if not all(isinstance(x, OnCpu) for x in _written(op, args, kwargs)):
            raise cannot_follow("write what differs between calls to a tensor on the CPU")
        stand_ins: dict[int, OnCpu] = {}

        def twin(x: Any) -> Any:
            if isinstance(x, OnCpu):
                stand_ins[id(x.twin)] = x
                return x.twin
            return self._made(x.to(DEVICE)) if isinstance(x, torch.Tensor) and x.is_cpu else x

        def stand_in(x: Any) -> Any:
            if id(x) in stand_ins:
                return stand_ins[id(x)]
            return OnCpu(x) if isinstance(x, RemoteTensor) else x

        args, kwargs = tree_map(twin, (args, kwargs))
        if any(parameter.name == "device" for parameter in op._schema.arguments):
            kwargs["device"] = DEVICE
        return tree_map(stand_in, self._made(op(*args, **kwargs), list(_leaves(args))))

    def _on_cpu(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run an operator whose results are the same at each call."""
        for tensor in filter(self.is_enclosed_on_cpu, _written(op, args, kwargs)):
            raise cannot_follow(
                f"change a CPU tensor from outside, as {op.overloadpacket.__name__} does to one of "
                f"{tensor.dtype} and shape {tuple(tensor.shape)}; move it to the device, and if it "
                "is a buffer, as the count of an AveragedModel is, move its module"
            )
        if op is aten.rand.default and not args[0]:
            return self._dummy(torch.zeros((), **kwargs), lines.current())
        if _is_random(op, args, kwargs):
            raise cannot_follow(_DRAW)
        return self._made(op(*args, **kwargs), list(_leaves(args)))

    def _dummy(self, tensor: torch.Tensor, line: lines.Line) -> torch.Tensor:
        self._dummies[id(tensor)] = tensor, line
        return tensor

    def _made(self, results: Any, operands: Any = ()) -> Any:
        """Note an operator's results, and return them."""
        for result in _leaves(results):
            if any(result is operand for operand in operands):
                continue
            if isinstance(result, RemoteTensor):
                if result._storage in self._capture.before:
                    self._views[id(result)] = result
                else:
                    self._capture.made.add(result._storage)
            elif _has_memory(result):
                storage = result.untyped_storage()
                shared = (x.untyped_storage() for x in operands if _has_memory(x))
                if all(storage.data_ptr() != other.data_ptr() for other in shared):
                    self._cpu_storages[storage.data_ptr()] = storage
        return results

    def is_enclosed_on_cpu(self, x: Any) -> bool:
        return _has_memory(x) and x.untyped_storage().data_ptr() not in self._cpu_storages


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple):
        for item in x:
            yield from _leaves(item)
    else:
        yield x


def _has_memory(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and not isinstance(x, OnCpu)
    return is_plain and x.is_cpu and x.layout == torch.strided and x.numel() > 0


def _given(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((p.name for p in op._schema.arguments), args, strict=False)) | kwargs


def _written(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    given = _given(op, args, kwargs)
    return list(_leaves([given[p.name] for p in op._schema.arguments if p.is_write]))


def _is_random(op: OpOverload, args: Any, kwargs: Any) -> bool:
    is_dropout_off = _given(op, args, kwargs).get("train") is False
    return torch.Tag.nondeterministic_seeded in op.tags and not is_dropout_off
