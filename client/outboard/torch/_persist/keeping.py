"""`persist`, which ties objects to blobs."""

from typing import Any

from outboard._src.workspace import Workspace
from outboard.torch._lazy import leaving
from outboard.torch._persist import commits, strays
from outboard.torch._persist.kept import Found, Kept, whole_storage
from outboard.torch._persist.kinds import KeptOptimizer, kept_as
from outboard.torch._persist.using import move_to, preparing
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import InvalidArgumentError, quoted


class Persisted:
    """From `persist`. It is true if it has `resumed`: if the workspace had blobs for everything."""

    def __init__(self, resumed: bool, optimizers: list[KeptOptimizer]) -> None:
        self.resumed = resumed
        self._optimizers = optimizers

    @property
    def steps(self) -> int:
        """How many steps the first optimizer has taken, in all runs."""
        return int(self._optimizers[0].steps) if self._optimizers else 0

    def __bool__(self) -> bool:
        return self.resumed

    def __repr__(self) -> str:
        return f"<Persisted: {'resumed' if self.resumed else 'started afresh'}>"


def persist(workspace: Workspace, /, **things: Any) -> Persisted:
    """Keep modules, optimizers, schedulers and tensors in blobs, each under its keyword.

    If the workspace has those blobs, the objects take their values, and nothing is uploaded.
    Either way, the objects move to the device, and the device to this workspace.
    """
    with preparing(workspace):
        new = _tie(things, staying=commits.by_prefix if commits.is_here(workspace._remote) else {})
        specs = workspace.blobs()
        found = {kept: kept.find(workspace, specs) for kept in new}
        _require_contents(found)
        replaced = [x for kept in new if found[kept] for x in kept.fixed().values()]
        leaving.abandon(set(filter(None, map(whole_storage, replaced))))
        move_to(workspace)
        for kept in new:
            if earlier := commits.by_prefix.pop(kept.prefix, None):
                earlier.end()
        try:
            commits.follow(found)
            commits.by_prefix.update({kept.prefix: kept for kept in new})
            commits.flush()
        except BaseException:
            for kept in new:
                commits.by_prefix.pop(kept.prefix, None)
                kept.end()
            raise
    commits.flush_at_exit()
    strays.watch()
    return Persisted(all(found.values()), [x for x in new if isinstance(x, KeptOptimizer)])


def _tie(things: dict[str, Any], staying: dict[str, Kept]) -> list[Kept]:
    """Return a `Kept` for each thing, with optimizers after the modules that they change."""
    new = []
    for prefix, thing in things.items():
        if not prefix or "/" in prefix:
            raise InvalidArgumentError(f"a keyword of persist cannot be {quoted(prefix)}")
        # `model = get_peft_model(model, ...)` keeps its keyword. The wrapper's own tensors then go
        # under "model+", since the inner module still needs the blobs under "model".
        while (inner := staying.get(prefix)) and _is_wrapped(inner.thing, thing):
            prefix += "+"
        others = (kept for name, kept in staying.items() if name != prefix)
        new.append(kept_as(prefix, thing, {x for kept in others for x in kept.taken()}))
    return sorted(new, key=lambda kept: isinstance(kept, KeptOptimizer))


def _is_wrapped(inner: Any, outer: Any) -> bool:
    return inner is not outer and any(x is inner for x in getattr(outer, "modules", tuple)())


def _require_contents(found: dict[Kept, Found | None]) -> None:
    """Raise unless each object that has no blobs yet can be put into them."""
    moving = {id(x) for kept in found for x in kept.fixed().values()}
    for kept in found:
        if isinstance(kept, KeptOptimizer):
            parameters = (x for group in kept.thing.param_groups for x in group["params"])
            if not all(isinstance(x, RemoteTensor) or id(x) in moving for x in parameters):
                raise InvalidArgumentError(
                    f"{quoted(kept.prefix)} has parameters that are not on the device 'outboard'; "
                    "move their module there, or persist it too"
                )
        if not found[kept]:
            if meta := [name for name, x in kept.fixed().items() if x.is_meta]:
                raise InvalidArgumentError(
                    f"the workspace has no blob {quoted(meta[0])}, and the tensor is on the meta "
                    "device, so it has no values to start with"
                )
            kept.contents()
