"""Runs PyTorch's samples of its operators (OpInfo) on the device "outboard" and on the CPU."""

import math
import random

import torch
from torch.utils._pytree import tree_leaves, tree_map

# Importing PyTorch's test helpers freezes the flags in torch.backends, which other tests of the
# same process set. This block thaws them again when it ends.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db  # noqa: F401
    from torch.testing._internal.opinfo.core import (
        BinaryUfuncInfo,
        SampleInput,
        UnaryUfuncInfo,  # noqa: F401
    )

# These are relative to each element, and also absolute.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 6e-2}
MAX_ELEMENTS = 2000


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def moved(sample, device, copy=torch.clone):
    """Gives a sample's arguments and keywords on a device."""

    def move(x):
        if isinstance(x, torch.Tensor):
            return copy(x.detach().to(device)).requires_grad_(x.requires_grad)
        return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

    return tree_map(move, ((sample.input, *sample.args), sample.kwargs))


def scattered(x):
    """Gives a copy whose axes lie in reverse order, with gaps and an offset."""
    memory = x.new_zeros((*x.shape[::-1], 2))
    return memory[..., 1].permute(tuple(reversed(range(x.ndim)))).copy_(x)


def definite(op, results):
    """Drops what is right in many ways: vectors' signs, and the vectors that complete a basis."""
    if op.name.endswith("svd"):
        left, values, right = results
        count, columns = values.shape[-1], right if op.name == "svd" else right.mT
        results = left[..., :count], values, columns[..., :count]
    return tree_map(torch.abs, results) if op.name.endswith(("svd", "eigh")) else results


def plainly(op, sample, device, copy=torch.clone):
    """Gives the results, the gradients, and the arguments, which some operators change."""
    args, kwargs = moved(sample, device, copy)
    results = definite(op, op(*args, **kwargs))
    ends = [y for y in tensors_in(results) if y.requires_grad]
    if not ends:
        return results, tensors_in(args)
    sources = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
    seeds = [(torch.arange(y.numel()) % 5 / 4 + 0.5).view(y.shape).to(y) for y in ends]
    gradients = torch.autograd.grad(ends, sources, seeds, materialize_grads=True)
    return results, gradients, tensors_in(args)


def with_gaps(op, sample, device):
    return plainly(op, sample, device, scattered)


@torch.no_grad()
def in_place(op, sample, device):
    args, kwargs = moved(sample, device, scattered)
    assert not sample.broadcasts_input  # A few of the CPU's kernels would resize their target.
    assert op.inplace_variant(*args, **kwargs) is args[0]
    return args[0]


@torch.no_grad()
def with_out(op, sample, device):
    args, kwargs = moved(sample, device)
    out = tree_map(lambda y: y.new_empty(0), op(*args, **kwargs))
    op(*args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))
    return definite(op, out)


def ways_to_call(op):
    return (
        [plainly, with_gaps] + [in_place] * bool(op.inplace_variant) + [with_out] * op.supports_out
    )


def samples(op, dtype, count):
    """Gives some of an operator's samples, always the same."""
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    # `op.sample_inputs` would inspect the whole stack, which takes longer than the test.
    every = op.sample_inputs_func(op, "cpu", dtype, has_gradient)
    found = [s for s in every if all(x.numel() <= MAX_ELEMENTS for x in tensors_in(s.input))]
    return random.Random(f"{op.full_name} {dtype}").sample(found, min(count, len(found)))


def compare(call, op, sample, dtype):
    """Checks one call. A sample that the CPU cannot take in this way says nothing."""
    try:
        expected = tree_leaves(call(op, sample, "cpu"))
    except Exception:
        return
    found = tree_leaves(call(op, sample, "outboard"))
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            theirs, ours = torch.tensor(theirs or 0), torch.tensor(ours or 0)
        is_float = theirs.is_floating_point()
        tolerance = max(TOLERANCES[theirs.dtype], TOLERANCES.get(dtype, 0)) if is_float else 0
        torch.testing.assert_close(
            ours.cpu(),
            theirs,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text: f"{call.__name__}, {dtype}, {sample.summary()}: {text}",
        )


def hard_values(dtype):
    """Gives the ends of a dtype's range, ties, zeros of both signs, and what is not a number."""
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, 2, 3, 7, 64, -1, -2, -9, limits.max, limits.min + 1]).to(dtype)
    sizes = torch.tensor(
        [0, 1e-20, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 110.3, 1e20, math.inf], dtype=dtype
    )
    return torch.cat([sizes, -sizes, torch.tensor([math.nan], dtype=dtype)])


def hard_sample(op, dtype):
    """Gives an elementwise operator each hard value, or each pair of them."""
    values = hard_values(dtype)
    first, *rest = (
        torch.cartesian_prod(values, values).T if isinstance(op, BinaryUfuncInfo) else [values]
    )
    return SampleInput(first, args=tuple(rest), kwargs=op.sample_kwargs("cpu", dtype, values)[0])
