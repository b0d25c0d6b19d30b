"""The sample of tests that the emulated GPU runs."""

import subprocess
import sys

import pytest

from support.sampling import sample
from support.servers import ROOT

MANY_CASES = [f"a.py::test_many[emulated-{number}]" for number in range(100)]
TWO_CASES = ["a.py::test_two[emulated-x]", "a.py::test_two[emulated-y]"]
SINGLE_CASES = [f"a.py::test_{number}[emulated]" for number in range(8)]
ANOTHER_FILE = ["b.py::test_alone[emulated]"]
GROUPS = [MANY_CASES, TWO_CASES, SINGLE_CASES, ANOTHER_FILE]
ALL = [test_id for group in GROUPS for test_id in group]


@pytest.mark.parametrize(("share", "sizes"), [(0.25, [25, 1, 2, 1]), (1, [100, 2, 8, 1])])
def test_each_group_has_its_share_and_at_least_one_test(share, sizes):
    chosen = sample(ALL, share, seed=0)
    assert [len(chosen.intersection(group)) for group in GROUPS] == sizes


def test_the_seed_decides_and_the_order_does_not():
    assert sample(ALL, 0.25, seed=0) == sample(ALL[::-1], 0.25, seed=0) != sample(ALL, 0.25, seed=1)


def test_a_new_case_displaces_at_most_one_other():
    before, after = (sample(test_ids, 0.25, seed=0) for test_ids in (ALL[1:], ALL))
    assert len(before - after) <= 1


def test_pytest_samples_only_the_emulated_device_and_prints_the_seed():
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet"]
    command += ["--device=cpu", "--device=emulated", "--sample=0.01", "--sample-seed=7"]
    command += ["tests/operators/test_half_precision.py::test_a_gradient_is_summed_in_32_bits"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert (printed.count("[cpu-"), printed.count("[emulated-")) == (4, 1)
    assert "--sample 0.01 --sample-seed 7" in printed
