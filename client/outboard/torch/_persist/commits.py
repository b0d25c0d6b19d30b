"""Keeps the blobs in step with the objects that `persist` has been given."""

import atexit
import os
import warnings

from outboard._src.transport.connection import Connection
from outboard._src.transport.remote import RemoteWorkspace
from outboard._src.transport.watchers import watchers
from outboard.torch._lazy import blobs, box, leaving, record, sending
from outboard.torch._lazy.values import Blob, InFluxError, Value
from outboard.torch._persist.kept import Found, Kept
from outboard.torch._persist.kinds import KeptOptimizer
from outboard.torch._tensors import stepping
from outboard.torch._tensors.tensor import RemoteTensor
from outboard_protocol.errors import Error, quoted

by_prefix: dict[str, Kept] = {}  # All are in the device's workspace.


def is_here(remote: RemoteWorkspace) -> bool:
    """Whether this is the device's workspace, as the same user sees it."""
    ours = (present := box.present()) and present._remote
    return bool(ours and ours.is_same(remote) and _token(ours) == _token(remote))


def _token(remote: RemoteWorkspace) -> str:
    return remote.connection.channel.credentials.token


def end_all() -> None:
    while by_prefix:
        by_prefix.popitem()[1].end()


def follow(found: dict[Kept, Found | None]) -> None:
    for kept, stored in found.items():
        if stored:
            kept.adopt(stored)
        else:
            kept.start()
    for kept in found:
        kept.catch_up()


def _reload() -> None:
    """Have the objects take their blobs' values again, which have changed behind their backs."""
    if not by_prefix:
        return
    workspace = box.workspace()
    try:
        specs = workspace.blobs()
        found = {kept: kept.find(workspace, specs) for kept in by_prefix.values()}
        if missing := [kept for kept, stored in found.items() if not stored]:
            raise missing[0].mismatch("they are gone")
    except Error as error:
        for kept in by_prefix.values():
            for storage in kept.storages.values():
                blobs.lose(storage, error)
        end_all()
    else:
        follow(found)


def catch_up_with_job(remote: RemoteWorkspace) -> None:
    """Have the objects take what a job has written, once the program's own changes are sent."""
    if is_here(remote):
        flush()
        _reload()


def _commit(thorough: bool = False) -> None:
    """Have the next send assign all that has changed, in one step, or else nothing.

    Unless it is `thorough`, a change of a plain Python value waits for that of a tensor.
    """
    if record.is_nested():  # While a function is recorded, the objects hold stand-ins.
        return
    all_kept = list(by_prefix.values())
    if not (thorough or any(kept.has_changed() for kept in all_kept)):
        return
    optimizers = [kept for kept in all_kept if isinstance(kept, KeptOptimizer)]
    values = (storage.value for kept in all_kept for storage in kept.storages.values())
    is_in_flux = any(value and type(value.place) is InFluxError for value in values)
    if is_in_flux or any(stepping.is_under_way(kept.thing) for kept in optimizers):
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
    for kept in by_prefix.values():
        kept.hold_back()
    if reason and any(kept.has_changed() for kept in by_prefix.values()):
        message = f"persist leaves the blobs at their last whole state because {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _is_lost(x: object) -> bool:
    value = x._storage.value if isinstance(x, RemoteTensor) else None
    return bool(value and isinstance(value.place, Error))


def flush() -> None:
    """Send the record if it reads or writes blobs."""
    with record.lock:
        if not (present := box.present()) or present._remote.connection.channel.is_closing:
            return
        _commit(thorough=True)
        operands = (x for instruction in record.main.instructions for x in instruction.operands)
        reads_blobs = any(type(x) is Value and type(x.place) is Blob for x in operands)
        if reads_blobs or record.main.assigns_blobs():
            sending.send()


def flush_at_exit() -> None:
    # Handlers run in reverse order, and this one must come before an embedded server's end.
    atexit.unregister(_flush_last)
    atexit.register(_flush_last)


def _flush_last() -> None:
    try:
        flush()
    except leaving.OUTAGES:
        raise
    except Error:  # One bad operator should not take the other writes with it.
        flush()
        raise


class _Watcher:
    """Whoever reaches the workspace by other means finds it as the program has left it."""

    def before_call(self, remote: RemoteWorkspace) -> None:
        is_read = blobs.foreign_workspaces and remote.path in blobs.foreign_workspaces
        if not record.is_in_use() and (is_read or (blobs.bound and is_here(remote))):
            flush()

    def after_restore(self, remote: RemoteWorkspace) -> None:
        with record.lock:
            if is_here(remote):
                _reload()

    def before_close(self, connection: Connection) -> None:
        present = box.present()
        if blobs.bound and present and present._remote.connection is connection:
            _flush_last()


def _disown() -> None:
    """A forked child must not commit its parent's writes a second time."""
    by_prefix.clear()
    blobs.bound.clear()
    blobs.foreign_workspaces.clear()
    atexit.unregister(_flush_last)


box.before_send.append(_commit)
box.after_loss.append(_reload)
watchers.append(_Watcher())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
