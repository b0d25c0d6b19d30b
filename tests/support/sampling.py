"""Chooses which tests run on the emulated GPU when there is no time for all of them."""

import collections
import hashlib
import math


def sample(test_ids, share, seed):
    """Gives `share` of the ids in each group, rounded up so that no group is left out.

    A test function with several cases is a group. So are all the other tests of a file together.
    A test's rank depends only on its id and the seed. Adding a test therefore leaves the rest of
    the sample almost as it was, and the kernels that are already compiled stay useful.
    """
    cases = collections.Counter(map(_function_of, test_ids))
    groups = collections.defaultdict(list)
    for test_id in test_ids:
        function = _function_of(test_id)
        groups[function if cases[function] > 1 else _file_of(test_id)].append(test_id)

    def rank(test_id):
        return hashlib.sha256(f"{seed} {test_id}".encode()).digest()

    return {
        test_id
        for group in groups.values()
        for test_id in sorted(group, key=rank)[: math.ceil(share * len(group))]
    }


def _function_of(test_id):
    return test_id.partition("[")[0]


def _file_of(test_id):
    return test_id.partition("::")[0]
