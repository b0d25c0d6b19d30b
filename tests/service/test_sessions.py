"""A session's charges end with it, whatever its steps are doing."""

import numpy as np
import pytest

from outboard_server.execution.quotas.budget import Budget
from outboard_server.execution.residency import ManagedTensor
from outboard_server.state.sessions import Session


@pytest.mark.parametrize("how", ["end", "release"])
def test_a_step_that_commits_after_its_carried_tensor_is_freed_leaves_no_charge(how):
    budget, session = Budget("memory", 1000), Session()

    def pay(tensor):
        return budget.charge(tensor.nbytes)

    session.hold(0, [ManagedTensor(np.zeros(100, np.uint8))], pay)
    carried = session.get(0)
    session.end() if how == "end" else session.release([0])
    carried.replace(ManagedTensor(np.ones(100, np.uint8)), pay)
    assert budget.used == 0
