"""Runs a step's Python code once, changing nothing, and makes a recording of it."""

import copy
import dataclasses
import gc
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import numpy as np
import torch

from outboard._src.trace_cache import enclosing
from outboard._src.trace_cache.bytecode import Lookup
from outboard._src.trace_cache.user_code import UserCode
from outboard._src.tracing.guards import is_same
from outboard.torch._function import slots, sources, symbols, trees
from outboard.torch._function.calls import Call
from outboard.torch._function.capture import Capture, cannot_follow
from outboard.torch._function.gradients import Gradients
from outboard.torch._function.guards import Condition, TensorsGuard, placement
from outboard.torch._function.inputs import Inputs
from outboard.torch._function.on_cpu import OnCpu, on_device
from outboard.torch._function.operators import Operators
from outboard.torch._function.optimizers import Optimizers
from outboard.torch._function.recording import Recording, is_small_upload
from outboard.torch._function.scope import Scope
from outboard.torch._function.slots import Item, Slot
from outboard.torch._function.templates import Computed, Copied, Form, Given, Output, Template
from outboard.torch._function.training import TrainingFlags
from outboard.torch._function.variables import Variables
from outboard.torch._lazy import dtypes, record, sending
from outboard.torch._lazy.fragments import fuse
from outboard.torch._lazy.values import Layout, Storage, Value
from outboard.torch._tensors import access, generator
from outboard.torch._tensors.tensor import RemoteTensor, attributes_of, view_of
from outboard_protocol.errors import TracingError

_STALE_TEXT = (
    "return or keep text that shows a tensor or a number, since that would go stale; return the "
    "number, and format it outside"
)


@dataclasses.dataclass
class History:
    """What a function's earlier recordings have found out about its step."""

    slots: dict[Item, None] = dataclasses.field(default_factory=dict)  # It rebinds these.
    optimizers: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)
    variables: Variables = dataclasses.field(default_factory=Variables)
    creating: set[Hashable] = dataclasses.field(default_factory=set)  # keys that have left tensors


class Recorder:
    """It serves for one recording."""

    def __init__(self, body: Callable[..., Any], call: Call, history: History) -> None:
        self._body, self._call, self._history = body, call, history
        # The package of this function counts as the user's, which that of a library's model is not.
        is_module = isinstance(getattr(body, "__self__", body), torch.nn.Module)
        is_torchs = str(getattr(body, "__module__", "")).partition(".")[0] == "torch"
        self._origin = Recorder if is_module or is_torchs else body
        self._capture = capture = Capture()
        self._operators = Operators(capture)
        self._inputs = Inputs(capture)
        self._gradients = Gradients(capture, self._operators, self._inputs)
        self._scope = Scope(capture, self._operators, self._inputs, UserCode(self._origin))
        self._optimizers = Optimizers(capture, self._scope)
        self._training = TrainingFlags()
        self._outputs: dict[int, tuple[Output, Value, Form]] = {}
        self._written_inputs: dict[int, Value] = {}
        self._written_state: dict[Storage, Value] = {}
        self._rebound: dict[Slot, Template] = {}
        self._originals: dict[Item, Any] = {}  # of the slots that only the step's end has revealed
        self._edited: dict[int, Template] = {}
        self._deferred: list[tuple[Any, Template]] = []

    def record(self) -> tuple[Recording, list[Any]]:
        """Return the recording, and the inputs of the call for which it is made."""
        sending.send()
        try:
            with self._history.variables.checking() as check:
                with enclosing.guarded(self._origin, any_size=True) as found:
                    result = self._run()
                is_reusable = self._adopt_slots(found)
                guards, is_settled = check(found, self._scope.coverage(), self._capture.drawn)
            is_reusable &= self._settle_escapes(found, is_settled) and is_settled
        except BaseException as error:
            cause = TracingError(f"it was made by a step whose recording failed: {error}")
            for storage in self._capture.made:
                storage.assign(Value(cause))
            raise
        self._history.optimizers.update(self._optimizers.found)
        return self._assemble(result, guards, is_reusable), self._capture.inputs

    def _run(self) -> Template:
        capture, scope, operators = self._capture, self._scope, self._operators
        gradients, optimizers = self._gradients, self._optimizers
        torch.clear_autocast_cache()  # What it has cast before would count as state.
        operators.meet(generator.state())
        try:
            # A model that has been through `torch.compile` is recorded like any other.
            with torch.compiler.set_stance("force_eager"), capture.active():
                for part in (operators, scope, gradients, optimizers, optimizers.schedulers):
                    part.install()
                symbols.install(capture)
                sources.install(capture)
                self._training.install(capture)
                leaves = list(map(self._inputs.stand_in, self._call.leaves, self._call.key.leaves))
                args, kwargs = arguments = trees.unflatten(self._call.key.structure, iter(leaves))
                containers = [(x, _items_of(x)) for x in trees.containers(arguments)]
                for slot in self._history.slots:
                    scope.read(slot)
                with operators:
                    result = self._body(*args, **kwargs)
                return self._collect(result, containers)
        finally:
            for tensor, before in operators.enclosed.values():
                if placement(tensor) != before:
                    tensor.data = view_of(*before)
            gradients.restore()
            scope.restore()
            self._inputs.forget()
            operators.forget()
            capture.symbols.clear()
            optimizers.schedulers.deferred.clear()
            torch.clear_autocast_cache()

    def _collect(self, result: Any, containers: list[tuple[Any, Any]]) -> Template:
        """Find all that the step has changed or made, while its values are still there."""
        scope, capture = self._scope, self._capture
        placed = [*self._operators.enclosed.values(), *self._inputs.placed.values()]
        if moved := [before[0] for x, before in placed if placement(x) != before]:
            name = scope.names.get(moved[0], "a tensor")
            raise cannot_follow(
                f"give {name} other memory or another shape, as assigning to .data does; write to "
                "it in place, as with copy_"
            )
        kept: list[Any] = []  # The outputs are known by the ids of these.
        for slot, contents in [*self._gradients.changes().items(), *scope.changes().items()]:
            self._rebound[slot] = self._template(contents, kept)
            if isinstance(slot, Item) and slot not in self._inputs.reads:
                self._originals[slot] = scope.original(slot)
        for index, (container, before) in enumerate(containers):
            if not is_same(_items_of(container), before):
                contents = list(container) if isinstance(container, list) else dict(container)
                self._edited[index] = self._template(contents, kept)
        for scheduler, arguments in self._optimizers.schedulers.deferred:
            self._deferred.append((scheduler, self._template(arguments, kept)))
        template = self._template(result, kept, is_result=True)
        for position, (tensor, (storage, *_)) in self._inputs.placed.items():
            if storage.value not in capture.placeholders:
                self._written_inputs[position] = access.read(tensor)
        for storage, before in capture.before.items():
            if storage.value and storage.value is not before:
                self._written_state[storage] = storage.value
        return template

    def _template(self, tree: Any, kept: list[Any], is_result: bool = False) -> Template:
        """A result has copies of the inputs and the state, which later steps may change."""

        def leaf_for(x: Any) -> Any:
            if not is_result and (position := self._inputs.position_of(x)) is not None:
                return Given(position)
            if symbol := symbols.symbol_of(x):
                if symbol.formula and not is_result:
                    return Computed(symbol.formula)
                return self._output(id(x), symbol.value, Form())
            if self._capture.is_printed(x):
                raise cannot_follow(_STALE_TEXT)
            if not isinstance(x, torch.Tensor):
                return Copied(copy.copy, x) if isinstance(x, np.ndarray | set) else x
            if (tensor := on_device(self._operators.meet(x))) is None:
                return x if self._operators.is_enclosed_on_cpu(x) else Copied(x.detach().clone)
            if not is_result and self._operators.is_from_outside(tensor):
                return x
            if isinstance(x, torch.nn.Parameter) and self._is_new(x):
                raise cannot_follow("make parameters; call a lazy module once before")
            form = Form(trees.Spec.of(tensor).layout, isinstance(x, OnCpu), x.requires_grad)
            return self._output(id(x), access.read(tensor), form)

        leaves, structure = trees.flatten(tree, lambda x: trees.holds(x, self._varies))
        kept += leaves
        return Template(list(map(leaf_for, leaves)), structure)

    def _varies(self, x: Any) -> bool:
        return self._is_new(x) or self._capture.is_printed(x)

    def _is_new(self, x: Any) -> bool:
        """Whether this is a tensor or a number that lives only as long as the capture."""
        if (tensor := on_device(x)) is not None:
            return tensor._storage in self._capture.made
        return bool(symbols.symbol_of(x))

    def _output(self, identity: int, value: Value, form: Form) -> Output:
        return self._outputs.setdefault(identity, (Output(len(self._outputs)), value, form))[0]

    def _adopt_slots(self, found: enclosing.Findings) -> bool:
        """Take on the slots that the step has rebound. Return whether it took none as fixed."""
        is_general = True
        for slot, original in self._originals.items():
            template, scope = self._rebound[slot], self._scope
            place = scope.owners.get(id(slot.items)), Lookup(slot.key)
            if type(original) is int and place in found.writes and place not in found.reads:
                slot.set((), self._rebound.pop(slot).build(self._capture.inputs, {}))
                scope.counters.append(slot)
                continue
            if self._training.is_set_first(slot) and type(template.leaves[0]) is bool:
                continue  # The step does not read it, so a job may find it either way.
            _, structure, descriptions = slots.take_apart(original)
            was_input = any(map(trees.varies, descriptions))
            if was_input or any(isinstance(x, Output | Given | Computed) for x in template.leaves):
                self._history.slots[slot] = None
            self._inputs.reads[slot] = structure, descriptions
            is_general &= not was_input
        # Each call updates a slot, as in `group["lr"] *= 0.5`, so that needs no warning.
        for read in self._inputs.reads:
            if isinstance(read, Item) and isinstance(read.key, str):
                found.updates.discard((id(read.items), Lookup(read.key, is_item=True)))
        return is_general

    def _settle_escapes(self, found: enclosing.Findings, is_settled: bool) -> bool:
        """Return whether the step has kept nothing. It may make state once, as a cache does."""
        capture, creating, key = self._capture, self._history.creating, self._call.key
        holders = _holders(found, self._is_new)
        if _holders(found, capture.is_printed):
            raise cannot_follow(_STALE_TEXT)
        for seen in (found.reads, found.writes, found.called, found.guards):
            seen.clear()  # These may have what is left of the step's own variables.
        if capture.made or capture.numbers:
            gc.collect()
        storages = [storage for storage in capture.made if storage.value]
        values = [storage.value for storage in storages if storage.value]
        if not (values or capture.numbers):
            creating.discard(key)
            return True
        # Code that makes state lazily first looks whether that is there, and so is not settled.
        if capture.numbers or key in creating or (holders and is_settled):
            what = "a number" if capture.numbers else "a tensor"
            where = f" in `{holders[0]}`" if holders else ""
            made_at = [x.line for x in [*capture.numbers, *capture.behind(values)[-1:]]]
            raise cannot_follow(
                f"keep {what}{where} for later, since its Python code runs only once; return that, "
                "or write it into a tensor that was made before",
                made_at[0] if made_at else None,
            )
        creating.add(key)
        for storage, value in zip(storages, capture.recompute(values), strict=True):
            storage.value = None
            storage.assign(value)
        return False

    def _assemble(self, result: Template, guards: list[Any], is_reusable: bool) -> Recording:
        capture, scope, operators = self._capture, self._scope, self._operators
        instructions = capture.instructions
        ends = [*self._written_state.values(), *self._written_inputs.values()]
        ends += [value for _, value, _ in self._outputs.values()]
        read = {*ends, *[x for instruction in instructions for x in instruction.operands]}
        used = {k: value for k, value in enumerate(capture.placeholders) if value in read}
        fragment, inputs = fuse(
            getattr(self._body, "__name__", "step"), instructions, ends, list(used.values()),
            label=lambda index: str(instructions[index].line),
        )  # fmt: skip
        state = list(map(self._storage_of, inputs[len(used) :]))
        given = [x._storage for x in capture.inputs if isinstance(x, RemoteTensor)]
        small = [x for x in given if x.value and is_small_upload(x.value.place)]
        _upload([*state, *self._written_state, *small])
        tensors = [tensor for tensor, _ in operators.enclosed.values()]
        # A call could not set a flag or add a hook, as the step has.
        is_reusable &= (tensors_guard := TensorsGuard(tensors, operators.flags)).holds()
        for tensor in filter(attributes_of, tensors):
            scope.watch(vars(tensor), f"{scope.names.get(tensor._storage, 'a tensor')}.")
        reads = self._inputs.reads
        leaves = list(self._gradients.differentiated.values())
        return Recording(
            reads=reads,
            guards=[
                *guards,
                *self._optimizers.guards,
                scope.guard(),
                tensors_guard,
                *operators.enclosed_on_cpu.values(),
            ],
            conditions=[Condition(formula, *rest) for formula, rest in capture.conditions.items()],
            has_guessed=capture.has_guessed,
            is_reusable=is_reusable,
            training=self._training,
            differentiated=leaves if any(x.is_of_argument for x in leaves) else [],
            fragment=fragment,
            used=list(used),
            state={storage: scope.names.get(storage, "") for storage in state},
            written_state=list(self._written_state),
            written_inputs=list(self._written_inputs),
            forms=[form for _, _, form in self._outputs.values()],
            result=result,
            rebound=self._rebound,
            edited=self._edited,
            deferred=self._deferred,
            versioned=[x for x in tensors if x._storage in self._written_state],
            kept=[slots.take_apart(x.get(()))[0] for x in reads if _has_objects(reads[x][1])],
        )

    def _storage_of(self, value: Value) -> Storage:
        """Return the storage that has a value from outside. A constant gets one of its own."""
        if (storage := value.storage) and storage not in self._capture.made:
            return storage
        assert isinstance(value.place, np.ndarray)
        storage = Storage(Layout.of(dtypes.as_cpu_tensor(value.place)))
        storage.assign(Value(value.place))
        return storage


def _upload(storages: Iterable[Storage]) -> None:
    """Put the state on the server, so that the first call's graph is that of all later ones."""
    for storage in storages:
        if storage.value and isinstance(storage.value.place, np.ndarray):
            storage.assign(record.node("onnx.Identity", storage.value))
    sending.send()


def _holders(found: enclosing.Findings, is_sought: Callable[[Any], bool]) -> list[str]:
    """Return the names of the variables in which the step has left something that is sought."""
    return [
        name
        for name, x in found.writes.values()
        if trees.holds(x, is_sought, depth=2 if isinstance(x, Collection) else 0)
    ]


def _items_of(container: Any) -> tuple[Any, ...]:
    return tuple(container) if isinstance(container, list) else (*container, *container.values())


def _has_objects(descriptions: Iterable[Hashable]) -> bool:
    return any(isinstance(description, trees.Identity) for description in descriptions)
