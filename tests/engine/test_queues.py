"""Who waits for whom, in front of workspaces and threads."""

import asyncio
import threading

import pytest

from outboard_server.execution.quotas.accounts import Account
from outboard_server.execution.quotas.budget import Budget
from outboard_server.execution.scheduling import workers
from outboard_server.execution.scheduling.callers import Caller


class Team:
    def __init__(self):
        self.workers, self.released, self.order = workers.Workers(), threading.Event(), []

    def call(self, user, subject, blocks=False):
        def work():
            self.order.append(user)
            assert not blocks or self.released.wait(60)

        async def call():
            with Caller(Account(user, 0, 0, Budget("memory", 0))):
                await self.workers.in_order(subject, work)

        return asyncio.create_task(call())


def run(test):
    async def with_a_team():
        team = Team()
        try:
            async with asyncio.timeout(30):
                await test(team)
        finally:
            team.released.set()

    asyncio.run(with_a_team())


@pytest.fixture(autouse=True)
def two_threads_each(monkeypatch):
    monkeypatch.setattr(workers, "_THREADS_PER_USER", 2)


def test_a_user_who_has_no_thread_left_holds_no_workspace():
    async def test(team):
        bobs = [team.call("bob", name, blocks=True) for name in ("one", "two", "shared")]
        await team.call("ada", "shared")
        assert not any(call.done() for call in bobs)

    run(test)


def test_calls_that_wait_for_a_workspace_hold_no_thread():
    async def test(team):
        waiting = [team.call(user, "shared", blocks=True) for user in ("ada", "bob", "bob", "bob")]
        await team.call("bob", "own")
        assert not any(call.done() for call in waiting)

    run(test)


def test_writers_take_turns_at_a_workspace():
    async def test(team):
        calls = [team.call(user, "shared", blocks=True) for user in ["bob"] * 4 + ["ada"] * 2]
        await asyncio.sleep(0)
        team.released.set()
        await asyncio.gather(*calls)
        assert team.order == ["bob", "ada", "bob", "ada", "bob", "bob"]

    run(test)


def test_a_cancelled_call_lasts_as_long_as_its_thread():
    async def test(team):
        first, second = (team.call("ada", "w", blocks=True) for _ in range(2))
        await asyncio.sleep(0.01)
        first.cancel()
        second.cancel()
        await asyncio.wait([second])
        assert not first.done()
        team.released.set()
        await team.call("ada", "w")
        assert first.cancelled()
        assert len(team.order) == 2

    run(test)
