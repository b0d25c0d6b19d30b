"""`outboard`, with a server that hands every step to a thread and runs none inline."""

from unittest import mock

from outboard.cli import main
from outboard_server.execution.scheduling.workers import Workers


async def _never(workers: Workers) -> bool:
    return False


if __name__ == "__main__":
    with mock.patch.object(Workers, "may_run_inline", _never):
        main()
