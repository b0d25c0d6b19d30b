"""Keeps parts of a workspace as they are, for a reader or a snapshot, while it goes on."""

import threading
from collections.abc import Iterable
from typing import Self

from outboard_server.execution.quotas.budget import NO_TAGS, Charge, Tag, TaggedCharge
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.contents import Part


class Leases:
    """The leases on one workspace. A lease costs nothing while the workspace has the same parts.

    Once a part is replaced, deleted or unloaded, only the lease keeps it in memory, and its holder
    pays. So the owner of a workspace never pays for a slow reader. A lease with a `TaggedCharge`
    is a long one, and all of a user's long leases of one value cost its size once.
    """

    def __init__(self) -> None:
        self.open: set[Lease] = set()
        self._lock = threading.Lock()

    def take(self, parts: Iterable[Part], charge: Charge) -> "Lease":
        """Lease parts, under the workspace's lock. The lease takes over the charge, to grow it."""
        lease = Lease(self, set(parts), charge)
        with self._lock:
            self.open.add(lease)
        try:
            for part in lease.free_parts:
                if isinstance(part, ManagedTensor):
                    part.share()
                    lease.shared.append(part)
        except MemoryError:  # A tensor that a run is writing to has to be copied.
            lease.release()
            raise
        return lease

    def long(self) -> list["Lease"]:
        """Return the long leases of blobs that the workspace still has."""
        with self._lock:
            found = [lease for lease in self.open if lease.free_parts]
        return [lease for lease in found if isinstance(lease.charge, TaggedCharge)]

    def note_displaced(self, parts: Iterable[Part]) -> None:
        displaced = set(parts)
        with self._lock:
            for lease in self.open:
                if kept := lease.free_parts & displaced:
                    lease.free_parts -= kept
                    lease.charge_for(kept)

    def note_returned(self, parts: Iterable[Part]) -> None:
        """Stop charging long leases for the blobs that the workspace has again, after loading."""
        present = set(parts)
        with self._lock:
            for lease in self.open:
                if isinstance(lease.charge, TaggedCharge) and present.issuperset(lease.shared):
                    lease.free_parts.update(lease.shared)
                    lease.charge.reset(0, NO_TAGS)

    def end(self, lease: "Lease") -> None:
        with self._lock:
            self.open.remove(lease)
        while lease.shared:
            lease.shared.pop().unshare()
        lease.free_parts.clear()
        lease.charge.release()


class Lease:
    def __init__(self, leases: Leases, parts: set[Part], charge: Charge) -> None:
        self.free_parts = parts  # those that the workspace still has, and pays for
        self.shared: list[ManagedTensor] = []
        self.charge = charge
        self._leases = leases

    def charge_for(self, parts: set[Part]) -> None:
        charge, nbytes = self.charge, sum(part.nbytes for part in parts)
        if isinstance(charge, TaggedCharge):
            charge.grow(nbytes, {_tag_of(p): 1 for p in parts if isinstance(p, ManagedTensor)})
        else:
            charge.resize(charge.nbytes + nbytes)

    def release(self) -> None:
        self._leases.end(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _tag_of(blob: ManagedTensor) -> Tag:
    """An untagged blob gets a tag apart from its value's, since a restore would read a copy."""
    return blob.tag or Tag(f"held {blob.version.serial}", blob.nbytes)
