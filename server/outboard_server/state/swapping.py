"""Swaps whole workspaces: each is loaded for its use, and unloaded when memory is short."""

import asyncio
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from outboard_protocol.errors import quoted
from outboard_server.execution.quotas.budget import Budget
from outboard_server.execution.scheduling.callers import current_caller, forget_frames
from outboard_server.state.catalogue import Catalogue
from outboard_server.state.workspace import Workspace

# A workspace that is being changed counts in its owner's quota. A job changes it for a long time.
Purpose = Literal["read", "change", "job"]

_IDLE_SECONDS = 0.25  # A shorter pause is taken for the one between two steps of a loop.
# A busy workspace stays for this long, and then for several times as long as loading it takes.
# Those that do not fit together then alternate in memory, and spend most of the time working.
_MIN_STAY_SECONDS, _BYTES_PER_SECOND_OF_STAY = 1.0, 50 << 20
_DRAINING_SECONDS = 1.0  # New calls are held back this long, so that those in progress can end.
_POLL_SECONDS = 0.005


@dataclass
class _Use:
    """The calls and jobs that need a workspace to stay in memory."""

    counts: Counter[Purpose] = field(default_factory=Counter)
    came_at: float = field(default_factory=time.monotonic)
    last_at: float = -math.inf
    changed_at: float = -math.inf
    is_leaving: bool = False  # A call is unloading it.
    is_stuck: bool = False  # A long run that has not ended yet has kept it from being unloaded.
    is_kept_out: Callable[[], bool] | None = None  # Others are using the memory that it has left.
    may_be_read: bool = False  # It is kept out of its owner's quota only, which reads do not need.

    def end(self, purpose: Purpose) -> None:
        self.counts[purpose] -= 1
        if self.is_stuck and not (self.counts["change"] or self.counts[purpose]):
            # Whoever is waiting for its room gets a moment to act, before the next run starts.
            until = time.monotonic() + _IDLE_SECONDS
            self.is_stuck, self.is_kept_out = False, lambda: time.monotonic() < until

    def is_closed(self, purpose: Purpose) -> bool:
        if self.is_kept_out and not self.is_kept_out():
            self.is_kept_out = None
        is_exempt = purpose == "read" and self.may_be_read
        return self.is_leaving or (self.is_kept_out is not None and not is_exempt)


class Swapper:
    """Knows who needs each workspace in memory. Only the event loop uses it."""

    def __init__(self, workspaces: Catalogue) -> None:
        self._workspaces = workspaces
        self._uses: weakref.WeakKeyDictionary[Workspace, _Use] = weakref.WeakKeyDictionary()

    async def pin(self, workspace: Workspace, purpose: Purpose) -> None:
        """Keep a workspace loaded until `unpin`, or raise a `Shortage` if it does not fit."""
        use = self._use_of(workspace)
        while use.is_closed(purpose):
            await _pause()
        use.counts[purpose] += 1
        try:
            if not workspace.is_in_quota:
                await self._bring(workspace, purpose, use)
        except BaseException:
            use.end(purpose)
            raise

    def unpin(self, workspace: Workspace, purpose: Purpose) -> None:
        use = self._use_of(workspace)
        use.end(purpose)
        # To its owner's quota, a workspace that only others read is idle.
        if purpose != "read" or _is_callers(workspace) or not workspace.is_in_quota:
            use.last_at = time.monotonic()
        if purpose != "read":
            use.changed_at = use.last_at

    async def load_to_lend(self, workspace: Workspace) -> None:
        """Load a workspace for another's runs. The server pays, so it competes for no quota."""
        use = self._use_of(workspace)
        while use.is_closed("read"):
            await _pause()
        if not workspace.is_loaded:
            await self._workspaces.load(workspace)
            use.came_at = time.monotonic()

    def unloadable(self, budget: Budget, but: Workspace | None = None) -> list[Workspace]:
        """List the workspaces in a budget that have no running job, the best to unload first."""

        def order(workspace: Workspace) -> tuple[bool, float]:
            is_on_gpu = budget is workspace.owner.host and workspace.is_mostly_on_gpu()
            return is_on_gpu, max(self._use_of(workspace).last_at, workspace.lent_at)

        found = self._counted_in(budget, but) if self._workspaces.has_disk else []
        found = [workspace for workspace in found if budget is not workspace.owner.disk]
        return sorted((w for w in found if not self._use_of(w).counts["job"]), key=order)

    def held_for_long(self, budget: Budget, but: Workspace | None) -> list[Workspace]:
        """List the workspaces that a job or a long run keeps in a budget."""
        uses = {workspace: self._use_of(workspace) for workspace in self._counted_in(budget, but)}
        return [workspace for workspace, use in uses.items() if use.counts["job"] or use.is_stuck]

    def is_idle(self, workspace: Workspace, budget: Budget) -> bool:
        use = self._use_of(workspace)
        is_quota = budget is workspace.owner.memory
        since = use.changed_at if is_quota else max(use.last_at, workspace.lent_at)
        has_rested = time.monotonic() - since > _IDLE_SECONDS
        return has_rested and not self.is_needed(workspace, budget)

    def is_needed(self, workspace: Workspace, budget: Budget) -> bool:
        """Whether a call in progress needs it to count in that budget."""
        counts = self._use_of(workspace).counts
        has_readers = counts["read"] or workspace.borrowers
        is_being_read = has_readers and budget is not workspace.owner.memory
        return bool(counts["change"] or counts["job"] or is_being_read)

    def is_stuck(self, workspace: Workspace) -> bool:
        return self._use_of(workspace).is_stuck

    def has_stayed_enough(self, workspace: Workspace, wanted_since: float) -> bool:
        since = min(wanted_since, self._use_of(workspace).came_at)
        return time.monotonic() - since > stay_for(workspace.nbytes)

    async def unload(
        self,
        workspaces: Sequence[Workspace],
        budget: Budget,
        keep_out: Callable[[float], bool] | None = None,
    ) -> list[Workspace]:
        """Take workspaces out of a budget together, and return those that could not be saved.

        Their users then wait for as long as `keep_out`, given the seconds since, says so.
        """
        while any(self._use_of(workspace).is_leaving for workspace in workspaces):
            await _pause()  # Another call is seeing to it.
        uses = {w: self._use_of(w) for w in workspaces if w.counts_in(budget)}
        uses = {workspace: use for workspace, use in uses.items() if not use.is_stuck}
        for use in uses.values():
            use.is_leaving = True
        try:
            if not await self._drain(list(uses), budget):
                return []
            unsaved = [w for w in uses if not await self._save_and_drop(w, budget)]
            left_at = time.monotonic()
            for workspace, use in uses.items():
                if keep_out and workspace not in unsaved:
                    use.is_kept_out = lambda: keep_out(time.monotonic() - left_at)
                    use.may_be_read = budget is workspace.owner.memory
            return unsaved
        finally:
            for use in uses.values():
                use.is_leaving = False

    async def _drain(self, workspaces: Sequence[Workspace], budget: Budget) -> bool:
        give_up_at = time.monotonic() + _DRAINING_SECONDS
        while needed := [w for w in workspaces if self.is_needed(w, budget)]:
            if time.monotonic() > give_up_at:
                for workspace in needed:
                    self._use_of(workspace).is_stuck = True
                return False
            await _pause()
        return True

    async def _save_and_drop(self, workspace: Workspace, budget: Budget) -> bool:
        try:
            writer = self._workspaces.writer(workspace)
            await writer.save()
            # A restore, or the end of a job, may have been waiting for the folder.
            while writer.is_busy:
                await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:  # It is in the log, and is no concern of the call in need.
            forget_frames(error)
            return workspace.is_deleted
        was_lent = time.monotonic() - workspace.lent_at < stay_for(workspace.nbytes)
        is_wanted = was_lent or workspace.is_held_by_others
        is_lent = workspace.borrowers or (is_wanted and budget is workspace.owner.memory)
        if self._use_of(workspace).counts["read"] or is_lent:
            workspace.charge_owner(False)  # Readers keep it in memory, at the server's expense.
        else:
            workspace.unload()
        return True

    async def _bring(self, workspace: Workspace, purpose: Purpose, use: _Use) -> None:
        """Load a workspace and charge its owner, unless it is read by others or past quota."""
        quota, must_charge = workspace.owner.memory, purpose != "read"
        would_charge = (
            not must_charge and _is_callers(workspace) and workspace.nbytes <= quota.limit
        )
        for other in self.unloadable(quota, workspace) if would_charge else ():
            if workspace.cost_in(quota) > quota.free and self.is_idle(other, quota):
                await self.unload([other], quota)
        if not workspace.is_loaded:
            if must_charge:
                self._require_room_in_quota(workspace)
            await self._workspaces.load(workspace)
            use.came_at = time.monotonic()
        if workspace.is_in_quota:
            return
        if must_charge:
            self._require_room_in_quota(workspace)
        if must_charge or (would_charge and workspace.cost_in(quota) <= quota.free):
            workspace.charge_owner(True)
            use.came_at = time.monotonic()

    def _require_room_in_quota(self, workspace: Workspace) -> None:
        quota, what = workspace.owner.memory, f"loading the workspace {quoted(workspace.name)}"
        # One that has outgrown a lowered quota is let in alone, so that its blobs can be deleted.
        if workspace.nbytes <= quota.limit:
            quota.require(workspace.cost_in(quota), what, alone=True)
        elif others := sum(other.nbytes for other in self._counted_in(quota, but=workspace)):
            quota.require(min(quota.limit, max(1, quota.free + others)), what, alone=True)

    def _counted_in(self, budget: Budget, but: Workspace | None) -> list[Workspace]:
        return [w for w in self._workspaces.loaded() if w is not but and w.counts_in(budget)]

    def _use_of(self, workspace: Workspace) -> _Use:
        return self._uses.get(workspace) or self._uses.setdefault(workspace, _Use())


def stay_for(nbytes: int) -> float:
    """Return the seconds for which a busy workspace of that size may stay loaded."""
    return _MIN_STAY_SECONDS + nbytes / _BYTES_PER_SECOND_OF_STAY


async def _pause() -> None:
    await asyncio.sleep(_POLL_SECONDS)
    if caller := current_caller.get(None):
        caller.interrupt.check()


def _is_callers(workspace: Workspace) -> bool:
    return current_caller.get().account is workspace.owner
