"""Finds memory for calls: by unloading idle workspaces, by emptying caches, or by waiting.

A charge never waits. If it does not fit it raises, the attempt unwinds, and room is made here, on
the event loop, where the call holds no workspace, thread or turn. Then the attempt is made again.
"""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from outboard.errors import Error, quoted
from outboard_server.execution.device import Devices
from outboard_server.profiling.recorder import QUEUE, phase
from outboard_server.quotas.budget import Budget, Kind, Shortage
from outboard_server.quotas.host import HostMemory
from outboard_server.scheduling.callers import current_caller
from outboard_server.scheduling.interrupt import forget_frames
from outboard_server.state.catalogue import Workspaces
from outboard_server.state.workspace import Workspace

_Result = TypeVar("_Result")

# A workspace that is being changed counts in its owner's quota. A job changes it for a long time.
Purpose = Literal["read", "change", "job"]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_SECONDS_BEFORE_UNLOADING = 0.2  # for which a call would rather wait for runs to end
_SECONDS_FOR_TRANSFERS = 10.0  # which may never end, since their clients set the pace


@dataclass
class _Use:
    """The calls and jobs that need a workspace to stay in memory."""

    counts: dict[Purpose, int] = field(default_factory=lambda: {"read": 0, "change": 0, "job": 0})
    last_at: float = field(default_factory=time.monotonic)


@dataclass
class _Search:
    """What has been tried for one call."""

    spared: Workspace | None
    started_at: float = field(default_factory=time.monotonic)
    pause: float = _FIRST_PAUSE
    unsaved: set[Workspace] = field(default_factory=set)  # which could not be written
    emptied: set[Budget] = field(default_factory=set)  # whose caches have been dropped
    transfers_end_at: float | None = None


class Room:
    """Used on the event loop only."""

    def __init__(self, workspaces: Workspaces, devices: Devices) -> None:
        self._workspaces = workspaces
        self._devices = devices
        self._uses: weakref.WeakKeyDictionary[Workspace, _Use] = weakref.WeakKeyDictionary()

    async def with_room(
        self, attempt: Callable[[], Awaitable[_Result]], spared: Workspace | None = None
    ) -> _Result:
        """Make an attempt that changes nothing if it fails, until it fits or nothing more helps."""
        search = None
        while True:
            try:
                return await attempt()
            except Shortage as shortage:
                forget_frames(shortage)
                search = search or _Search(spared)
                if not await self._relieve(shortage, search):
                    raise

    async def using(
        self, workspace: Workspace, purpose: Purpose, work: Callable[[], Awaitable[_Result]]
    ) -> _Result:
        """Do work, with room, while the workspace is loaded. It must not wait for a client."""

        async def attempt() -> _Result:
            use.counts[purpose] += 1
            try:
                if not workspace.is_in_quota:
                    await self._bring(workspace, purpose)
                return await work()
            finally:
                use.counts[purpose] -= 1
                if purpose != "read" or _is_callers(workspace) or not workspace.is_in_quota:
                    use.last_at = time.monotonic()

        use = self._use_of(workspace)
        return await self.with_room(attempt, workspace)

    async def unload_excess(self, host: Budget) -> None:
        """For when the server's limit has fallen below what is in use."""
        await self._unload_idle(host, -host.free, _Search(None))

    async def _bring(self, workspace: Workspace, purpose: Purpose) -> None:
        """Load the workspace. Its owner pays for it, unless it is only being read by others."""
        quota, is_claimed = workspace.owner.memory, purpose != "read" or _is_callers(workspace)
        if purpose == "read" and is_claimed:  # Even with no room in the quota, its owner can read.
            if workspace.nbytes <= quota.limit:
                await self._unload_idle(quota, workspace.nbytes - quota.free, _Search(workspace))
            is_claimed = workspace.nbytes <= quota.free
        if not workspace.is_loaded:
            self._require_room_in_quota(workspace, is_claimed)
            await self._workspaces.load(workspace)
        if is_claimed and not workspace.is_in_quota:
            if purpose == "read" and workspace.nbytes > quota.free:
                return
            self._require_room_in_quota(workspace, is_claimed)
            workspace.claim(True)

    def _require_room_in_quota(self, workspace: Workspace, is_claimed: bool) -> None:
        quota, what = workspace.owner.memory, f"loading the workspace {quoted(workspace.name)}"
        # One that has outgrown a lowered quota is let in, so that its blobs can be deleted.
        if is_claimed and workspace.nbytes <= quota.limit:
            quota.require(workspace.nbytes, what, alone=True)
        elif is_claimed and any(self._in(quota, but=workspace)):
            quota.require(quota.limit, what, alone=True)

    async def _relieve(self, shortage: Shortage, search: _Search) -> bool:
        """Free some memory, or wait a little. False if nothing would help."""
        caller, budget, excess = current_caller.get(), shortage.budget, shortage.excess
        running, in_transit, cached = (
            shortage.held(kind, but_by=caller.holder)
            for kind in (Kind.RUNNING, Kind.IN_TRANSIT, Kind.CACHED)
        )
        # Workspaces that calls are using will soon be idle, unlike those of jobs.
        candidates = self._unloadable(budget, search)
        unloadable = sum(w.nbytes for w in candidates if not self._use_of(w).counts["job"])
        if shortage.nbytes > budget.limit or excess > running + in_transit + cached + unloadable:
            return False
        is_patient = time.monotonic() - search.started_at < _SECONDS_BEFORE_UNLOADING
        if excess > running or not is_patient:
            if await self._unload_idle(budget, excess, search):
                return True
            unloadable -= sum(w.nbytes for w in search.unsaved.intersection(candidates))
        if excess > running + unloadable:
            if budget not in search.emptied:
                search.emptied.add(budget)
                self._empty_caches(budget)
                return True
            search.transfers_end_at = search.transfers_end_at or (
                time.monotonic() + _SECONDS_FOR_TRANSFERS
            )
            is_late = time.monotonic() > search.transfers_end_at
            if is_late or excess > running + unloadable + in_transit:
                return False
        await self._pause(str(shortage), search)
        return True

    async def _pause(self, reason: str, search: _Search) -> None:
        caller = current_caller.get()
        caller.waiting = reason
        try:
            with phase(QUEUE):
                await asyncio.sleep(search.pause)
        finally:
            caller.waiting = ""
        search.pause = min(2 * search.pause, _LONGEST_PAUSE)
        caller.interrupt.check()

    def _empty_caches(self, budget: Budget) -> None:
        for device in self._devices.all():
            device.forget_plans(budget)
        for workspace in self._workspaces.all():
            workspace.graphs.forget(budget)
            workspace.receipts.drop_large_outputs(budget)

    async def _unload_idle(self, budget: Budget, nbytes: int, search: _Search) -> bool:
        """Unload workspaces, the longest idle first, to free that many bytes. True if any."""
        freed = 0
        for workspace in self._unloadable(budget, search) if nbytes > 0 else ():
            if freed < nbytes and self._is_idle(workspace, budget):
                size = workspace.nbytes
                freed += size if await self._unload(workspace, budget, search) else 0
        return freed > 0

    async def _unload(self, workspace: Workspace, budget: Budget, search: _Search) -> bool:
        if not workspace.is_loaded:  # Another call has just seen to it.
            return True
        try:
            keeper = self._workspaces.keeper(workspace)
            await keeper.save()
        except Error as error:
            forget_frames(error)
            search.unsaved.add(workspace)
            return workspace.is_deleted
        is_saved = keeper.schedule.is_saved(workspace.history.revision)
        if not (is_saved and self._is_idle(workspace, budget)):
            return False
        if self._use_of(workspace).counts["read"] or keeper.is_busy:
            # Readers may keep it in memory, but not at its owner's expense.
            workspace.claim(False)
            return budget is workspace.owner.memory
        workspace.unload()
        return True

    def _unloadable(self, budget: Budget, search: _Search) -> list[Workspace]:
        if not self._workspaces.has_disk:
            return []
        found = [w for w in self._in(budget, but=search.spared) if w not in search.unsaved]
        if isinstance(budget, HostMemory):  # It gains little from those that are mostly on a GPU.
            found = [w for w in found if 2 * w.bytes_on_gpus() < w.nbytes]
        return sorted(found, key=lambda workspace: self._use_of(workspace).last_at)

    def _in(self, budget: Budget, but: Workspace | None) -> list[Workspace]:
        """The workspaces whose memory counts in a budget."""
        return [
            w
            for w in self._workspaces.loaded()
            if w is not but
            and (budget is w.owner.host or (budget is w.owner.memory and w.is_in_quota))
        ]

    def _is_idle(self, workspace: Workspace, budget: Budget) -> bool:
        counts = self._use_of(workspace).counts
        is_being_read = counts["read"] and budget is not workspace.owner.memory
        return not (counts["change"] or counts["job"] or is_being_read)

    def _use_of(self, workspace: Workspace) -> _Use:
        return self._uses.get(workspace) or self._uses.setdefault(workspace, _Use())


def _is_callers(workspace: Workspace) -> bool:
    return current_caller.get().account is workspace.owner
