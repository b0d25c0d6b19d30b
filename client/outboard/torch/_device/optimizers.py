"""Puts `stepping.as_whole` around the step of every optimizer, where PyTorch puts its hooks."""

from torch.optim import Optimizer

from outboard.torch._tensors import stepping


def install() -> None:
    add_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: stepping.as_whole(add_hooks(step)))
    kinds = [Optimizer]
    for kind in kinds:  # A class that has had an instance has its hooks already.
        kinds += kind.__subclasses__()
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = stepping.as_whole(kind.step)
