"""Remembers which changing calls have been applied, so that a retry is applied only once."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from outboard.errors import CancelledError, LimitError
from outboard_server.execution.residency import Stored

_MAX_LANES = 4096
_MAX_UNACKNOWLEDGED = 256  # in one lane
_OUTPUT_SECONDS = 600


class CallId(NamedTuple):
    """A lane is a sequence of one client's calls, answered below `acknowledged`."""

    lane: str
    number: int
    acknowledged: int


class Receipt(NamedTuple):
    runs: int  # that committed: several for a step with repeats, none if it changed nothing
    outputs: list[Stored] | None  # None once they have been kept for too long


@dataclass
class Lane:
    acknowledged: int = 0
    receipts: dict[int, Receipt] = field(default_factory=dict)
    used_at: float = field(default_factory=time.monotonic)


class Receipts:
    """Used only in a workspace's order."""

    def __init__(self, lanes: dict[str, Lane] | None = None) -> None:
        self._lanes = lanes or {}  # the least recently used first

    def find(self, call: CallId | None) -> Receipt | None:
        if call is None or (lane := self._lanes.get(call.lane)) is None:
            return None
        if call.number < lane.acknowledged:
            raise CancelledError("this is a late copy of a call that has been answered")
        lane.acknowledged = max(lane.acknowledged, call.acknowledged)
        for number in [number for number in lane.receipts if number < lane.acknowledged]:
            del lane.receipts[number]
        if len(lane.receipts) >= _MAX_UNACKNOWLEDGED and call.number not in lane.receipts:
            raise LimitError(f"a lane may have {_MAX_UNACKNOWLEDGED} unacknowledged calls")
        return lane.receipts.get(call.number)

    def is_overtaken(self, call: CallId | None) -> bool:
        """Whether a later call of its lane has made a change."""
        if call is None or (lane := self._lanes.get(call.lane)) is None:
            return False
        return any(receipt.runs for later, receipt in lane.receipts.items() if later > call.number)

    def record(self, call: CallId | None, receipt: Receipt) -> None:
        if call is None:
            return
        lane = self._lanes.pop(call.lane, None) or Lane(call.acknowledged)
        lane.receipts[call.number], lane.used_at = receipt, time.monotonic()
        self._lanes[call.lane] = lane
        if len(self._lanes) > _MAX_LANES:
            del self._lanes[next(iter(self._lanes))]

    def drop_old_outputs(self) -> None:
        for lane in self._lanes.values():
            if time.monotonic() - lane.used_at > _OUTPUT_SECONDS:
                lane.receipts = {
                    number: receipt._replace(outputs=None) if receipt.outputs else receipt
                    for number, receipt in lane.receipts.items()
                }

    def copy(self) -> dict[str, Lane]:
        return {
            name: Lane(lane.acknowledged, dict(lane.receipts)) for name, lane in self._lanes.items()
        }
