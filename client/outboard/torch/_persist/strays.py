"""Warns when a program trains a parameter that a persistent module has got since `persist`.

Such a parameter does not take over the blob of the one that it replaces. A script that ran again
would then overwrite that blob with its fresh layer.
"""

import functools
import warnings
import weakref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from outboard.torch._lazy import blobs
from outboard.torch._persist import commits
from outboard.torch._persist.kinds import KeptModule
from outboard_protocol.errors import quoted

# This has the number of each optimizer's groups when it was last checked.
_checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    register_optimizer_step_post_hook(_check)


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def _check(optimizer: Optimizer, *_: object) -> None:
    if _checked.get(optimizer) == len(groups := optimizer.param_groups):
        return
    _checked[optimizer], all_kept = len(groups), list(commits.by_prefix.values())
    trained = {x for group in groups for x in group["params"] if x.requires_grad}
    trained -= {x for kept in all_kept for x in kept.fixed().values()}
    strays = [
        f"{kept.prefix}/{name}"
        for kept in all_kept
        if isinstance(kept, KeptModule)
        for name, x in kept.thing.named_parameters()
        if x in trained and getattr(x, "_storage", None) not in blobs.bound
    ]
    if strays:
        warnings.warn(
            f"{quoted(strays[0])} is being trained but is not kept, because its module got it "
            "after persist. Change the module before that call, or give it to persist again under "
            "another keyword",
            RuntimeWarning,
            stacklevel=1,
        )
