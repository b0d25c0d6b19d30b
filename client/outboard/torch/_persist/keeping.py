"""`persist` and `use`, and what keeps the blobs in step with the objects from then on."""

import atexit
import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from outboard._src.transport.connection import Connection
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.watchers import watchers
from outboard._src.workspace import Workspace
from outboard.torch._lazy import blobs, box, leaving, record, sending
from outboard.torch._lazy.values import Blob, Value
from outboard.torch._persist.kept import Found, Kept, whole_storage
from outboard.torch._persist.kinds import KeptOptimizer, kept_as
from outboard.torch._tensors import stepping
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import Error, InvalidArgumentError, TracingError, quoted

_kept: dict[str, Kept] = {}  # by prefix. All are in the device's workspace.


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


def use(workspace: Workspace) -> None:
    """Have the device compute in this workspace. The tensors that exist move there."""
    with _preparing(workspace):
        _move_to(workspace)


def persist(workspace: Workspace, /, **things: Any) -> Persisted:
    """Keep modules, optimizers, schedulers and tensors in blobs, each under its keyword.

    If the workspace has those blobs, the objects take their values, and nothing is uploaded.
    Either way, the objects move to the device, and the device to this workspace.
    """
    with _preparing(workspace):
        new = _tie(things, staying=_kept if _is_here(workspace._remote) else {})
        specs = workspace.blobs()
        found = {kept: kept.find(workspace, specs) for kept in new}
        _require_contents(found)
        replaced = [x for kept in new if found[kept] for x in kept.fixed().values()]
        leaving.abandon(set(filter(None, map(whole_storage, replaced))))
        _move_to(workspace)
        for kept in new:
            if earlier := _kept.pop(kept.prefix, None):
                earlier.end()
        try:
            _follow(found)
            _kept.update({kept.prefix: kept for kept in new})
            _flush()
        except BaseException:
            for kept in new:
                _kept.pop(kept.prefix, None)
                kept.end()
            raise
    # Handlers run in reverse order, and this one must come before an embedded server's end.
    atexit.unregister(_flush_last)
    atexit.register(_flush_last)
    return Persisted(all(found.values()), [x for x in new if isinstance(x, KeptOptimizer)])


@contextlib.contextmanager
def _preparing(workspace: Workspace) -> Iterator[None]:
    if not isinstance(workspace, Workspace):
        raise InvalidArgumentError(
            f"expected a workspace, from client.workspace(name), not a {type(workspace).__name__}"
        )
    with record.lock:
        if record.is_nested():
            raise TracingError("call persist and use outside a recorded function")
        with contextlib.suppress(*leaving.GONE):  # The tensors that this loses keep the error.
            _flush()
        yield


def _tie(things: dict[str, Any], staying: dict[str, Kept]) -> list[Kept]:
    """Return a `Kept` for each thing, with optimizers after the modules that they change."""
    new = []
    for prefix, thing in things.items():
        if not prefix or "/" in prefix:
            raise InvalidArgumentError(f"a keyword of persist cannot be {quoted(prefix)}")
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


def _is_here(remote: RemoteWorkspace) -> bool:
    """Whether this is the device's workspace, as the same user sees it."""
    ours = (present := box.present()) and present._remote
    return bool(ours and ours.is_same(remote) and _token(ours) == _token(remote))


def _token(remote: RemoteWorkspace) -> str:
    return remote.connection.channel.credentials.token


def _move_to(workspace: Workspace) -> None:
    present, stays = box.present(), _is_here(workspace._remote)
    if present and stays and present._remote.connection is workspace._remote.connection:
        return
    has_lost = leaving.move(workspace, with_blobs=not stays)
    if not stays:
        _end_all()
        for storage in list(blobs.bound):
            blobs.release(storage)
    if has_lost:
        box.tell_of_loss()


def _end_all() -> None:
    while _kept:
        _kept.popitem()[1].end()


def _follow(found: dict[Kept, Found | None]) -> None:
    for kept, stored in found.items():
        if stored:
            kept.adopt(stored)
        else:
            kept.start()
    for kept in found:
        kept.catch_up()


def _reload() -> None:
    """Have the objects take their blobs' values again, which have changed behind their backs."""
    if not _kept:
        return
    workspace = box.workspace()
    try:
        specs = workspace.blobs()
        found = {kept: kept.find(workspace, specs) for kept in _kept.values()}
        if missing := [kept for kept, stored in found.items() if not stored]:
            raise missing[0].mismatch("they are gone")
    except Error as error:
        for kept in _kept.values():
            for storage in kept.storages.values():
                blobs.lose(storage, error)
        _end_all()
    else:
        _follow(found)


def _commit(thorough: bool = False) -> None:
    """Have the next send assign all that has changed, in one step, or else nothing."""
    if record.is_nested():  # While a function is recorded, the objects hold stand-ins.
        return
    all_kept = list(_kept.values())
    if not (thorough or any(kept.has_changed() for kept in all_kept)):
        return
    optimizers = [kept for kept in all_kept if isinstance(kept, KeptOptimizer)]
    if any(stepping.is_under_way(kept.thing) for kept in optimizers):
        _hold_back()
        return
    if any(x.is_torn() for x in optimizers) and not any(x.has_stepped() for x in optimizers):
        _hold_back("an optimizer's step was cut short, until another step or load_state_dict")
        return
    steps = {kept.thing: kept.has_stepped() - kept.is_undone() for kept in optimizers}
    for kept in all_kept:
        kept.note(steps)
    contents = {kept: kept.contents() for kept in all_kept}
    if lost := [name for each in contents.values() for name, x in each.items() if _is_lost(x)]:
        _hold_back(f"{quoted(lost[0])} has no value, until it gets one")
        return
    for kept, each in contents.items():
        kept.commit(each)


def _hold_back(reason: str | None = None) -> None:
    for kept in _kept.values():
        kept.hold_back()
    if reason and any(kept.has_changed() for kept in _kept.values()):
        message = f"persist leaves the blobs at their last whole state because {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _is_lost(x: object) -> bool:
    value = x._storage.value if isinstance(x, RemoteTensor) else None
    return bool(value and isinstance(value.place, Error))


def _flush() -> None:
    """Send the record if it reads or writes blobs."""
    with record.lock:
        if not (present := box.present()) or present._remote.connection.channel.is_closing:
            return
        _commit(thorough=True)
        for instruction in record.main.instructions:
            reads = (type(x) is Value and type(x.place) is Blob for x in instruction.operands)
            if any(reads) or any(x.storage and x.storage.blob for x in instruction.results):
                sending.send()
                return


def _flush_last() -> None:
    try:
        _flush()
    except leaving.OUTAGES:
        raise
    except Error:  # One bad operator should not take the other writes with it.
        _flush()
        raise


class _Watcher:
    """Whoever reaches the workspace by other means finds it as the program has left it."""

    def before_call(self, remote: RemoteWorkspace) -> None:
        if blobs.bound and not record.is_in_use() and _is_here(remote):
            _flush()

    def after_restore(self, remote: RemoteWorkspace) -> None:
        with record.lock:
            if _is_here(remote):
                _reload()

    def before_close(self, connection: Connection) -> None:
        present = box.present()
        if blobs.bound and present and present._remote.connection is connection:
            _flush_last()


def _disown() -> None:
    """A forked child must not commit its parent's writes a second time."""
    _kept.clear()
    blobs.bound.clear()
    atexit.unregister(_flush_last)


box.before_send.append(_commit)
box.after_loss.append(_reload)
watchers.append(_Watcher())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
