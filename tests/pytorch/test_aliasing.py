"""Random programs of views and writes, which must do on the device what they do on the CPU."""

import contextlib
import math
import random

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS = 14


class Program:
    """Two programs with one seed make the same choices, as long as their tensors agree."""

    def __init__(self, seed, device, differentiates):
        self.rng, self.device = random.Random(seed), device
        self.leaves = [self.new(self.shape()).requires_grad_(differentiates) for _ in range(2)]
        self.tensors = [*self.leaves, *(leaf * 1 for leaf in self.leaves), self.new(self.shape())]

    def shape(self):
        return [self.rng.choice([1, 2, 2, 3, 4]) for _ in range(self.rng.randint(1, 4))]

    def new(self, shape, device=None):
        numbers = [float(self.rng.randint(-4, 4)) for _ in range(math.prod(shape))]
        return torch.tensor(numbers).view(shape).to(device or self.device, copy=True)

    def axis(self, x):
        return self.rng.randrange(max(1, x.ndim))

    def key(self, x):
        def part(n):
            start, stop = sorted(self.rng.randint(0, n) for _ in range(2))
            return self.rng.choice([start - 1, slice(start, stop + 1), slice(start, None, 2), ...])

        return tuple(slice(None) if (p := part(n)) is ... else p for n in x.shape)

    def placement(self, x):
        """Return a shape, strides and an offset, which mostly lie within the storage."""
        shape = self.shape()[:2]
        return shape, [self.rng.randint(0, 3) for _ in shape], self.rng.randint(0, 2)

    def step(self, actions):
        name, x = self.rng.choice(list(actions)), self.rng.choice(self.tensors[-6:])
        try:
            result = actions[name](self, x)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return name, "refused"
        if isinstance(result, torch.Tensor) and all(result is not y for y in self.tensors):
            self.tensors.append(result)
        return name, list(map(metadata, self.tensors))

    def gradients(self):
        try:
            loss = sum((x * self.new(x.shape)).sum() for x in self.tensors if x.requires_grad)
            found = torch.autograd.grad(loss, self.leaves, materialize_grads=True)
        except RuntimeError as error:
            return "stale" if "modified by an inplace operation" in str(error) else "refused"
        return [gradient.tolist() for gradient in found]


def metadata(x):
    strides = [stride for n, stride in zip(x.shape, x.stride(), strict=True) if n > 1]
    version = None if x.is_inference() else x._version
    placed = (strides, x.storage_offset()) if x.numel() else None
    return x.shape, placed, version, x.requires_grad


def is_written_once(x):
    """Whether each element has a place of its own, or PyTorch can see that it has not."""
    places = torch.arange(4096).as_strided(x.shape, x.stride())
    return len(places.unique()) == x.numel()


def writing(write):
    """PyTorch leaves open what becomes of a place that one operator writes twice."""
    return lambda p, x: write(p, x) if is_written_once(x) else None


def shifted(p, x):
    """Return two views of one storage, whose overlap PyTorch can see."""
    flat, gap = x.view(-1), p.rng.randint(0, x.numel())
    return (flat[gap:], flat[: len(flat) - gap]) if flat.is_contiguous() else (flat, flat)


def resized(p, x):
    kept = x.numel() if x.is_contiguous() else 0
    x.resize_(p.shape()).flatten()[kept:].fill_(7)  # What lies beyond may be uninitialised.


def rebound(p, x):
    x.data = p.rng.choice([y for y in p.tensors if y.is_inference() == x.is_inference()])


VIEWS = {
    "index": lambda p, x: x[p.key(x)],
    "transpose": lambda p, x: x.transpose(p.axis(x), p.axis(x)),
    "permute": lambda p, x: x.permute(p.rng.sample(range(x.ndim), x.ndim)),
    "view": lambda p, x: x.view(p.rng.choice([(-1,), (2, -1), (-1, 1, 2)])),
    "reshape": lambda p, x: x.reshape(p.rng.choice([(-1,), (2, -1), (-1, 1, 2)])),
    "expand": lambda p, x: x.unsqueeze(0).expand(2, *x.shape),
    "squeeze": lambda p, x: x.squeeze(),
    "diagonal": lambda p, x: x.diagonal(p.rng.randint(-1, 1), p.axis(x), p.axis(x)),
    "unfold": lambda p, x: x.unfold(p.axis(x), 2, p.rng.randint(1, 2)),
    "chunk": lambda p, x: x.chunk(2, p.axis(x))[-1],
    "as_strided": lambda p, x: x.as_strided(*p.placement(x)),
    "detach": lambda p, x: x.detach(),
    "data": lambda p, x: x.data,
}
COPIES = {
    "clone": lambda p, x: x.clone(),
    "contiguous": lambda p, x: x.contiguous(),
    "channels_last": lambda p, x: x.contiguous(memory_format=torch.channels_last),
    "there and back": lambda p, x: x.cpu().to(p.device, copy=True),
    "product": lambda p, x: x * x.sign(),
    "zeros_like": lambda p, x: torch.zeros_like(x),
    "cat": lambda p, x: torch.cat([x, x], p.axis(x)),
}
WRITES = {
    "add_": writing(lambda p, x: x.add_(p.new(x.shape[1:]))),
    "mul_": writing(lambda p, x: x.mul_(x.sign())),
    "relu_": writing(lambda p, x: x.relu_()),
    "cumsum_": writing(lambda p, x: x.cumsum_(p.axis(x))),
    "fill_": lambda p, x: x.fill_(p.rng.randint(0, 9)),
    "zero_": lambda p, x: x.zero_(),
    "copy_": writing(lambda p, x: x.copy_(p.rng.choice(p.tensors).sum())),
    "upload": writing(lambda p, x: x.copy_(p.new(x.shape, "cpu"))),
    "set a slice": writing(lambda p, x: x.__setitem__(p.key(x), 5)),
    "set by a mask": writing(lambda p, x: x.__setitem__(x > 0, -1)),
    "set by a list": writing(lambda p, x: x.__setitem__([0][: len(x)], p.new(x.shape[1:]))),
    "add_ to an expansion": lambda p, x: x.expand(2, *x.shape).add_(1),
    "overlapping copy_": writing(lambda p, x: torch.Tensor.copy_(*shifted(p, x))),
    "overlapping add_": writing(lambda p, x: torch.Tensor.add_(*shifted(p, x))),
    "out": writing(lambda p, x: torch.add(p.new(x.shape), 1, out=x)),
    "out of itself": writing(lambda p, x: torch.neg(x, out=x)),
    "empty out": lambda p, x: torch.neg(x, out=x.new_empty(0)),
    "transpose_": lambda p, x: x.transpose_(p.axis(x), p.axis(x)),
    "unsqueeze_": lambda p, x: x.unsqueeze_(0),
    "squeeze_": lambda p, x: x.squeeze_(),
}
REBINDINGS = {
    "resize_": resized,
    "resize_as_": lambda p, x: x.resize_as_(p.rng.choice(p.tensors)).zero_(),
    "as_strided_": lambda p, x: x.as_strided_(*p.placement(x)),
    "set_": lambda p, x: x.set_(p.rng.choice(p.tensors)),
    "set_ to a place": lambda p, x: x.set_(p.new([12]), 1, [2, 3], [1, 4]),
    "set_ to nothing": lambda p, x: x.set_(),
    "data =": rebound,
}


@pytest.mark.parametrize("mode", ["plain", "autograd", "inference"])
@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_does_what_it_does_on_the_cpu(seed, mode):
    actions = VIEWS | COPIES | WRITES | ({} if mode == "autograd" else REBINDINGS)
    ours, theirs = (Program(f"{mode}{seed}", d, mode == "autograd") for d in ("outboard", "cpu"))
    history = []
    with torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        for step in range(1, STEPS + 1):
            expected = theirs.step(actions)
            history.append(expected[0])
            assert ours.step(actions) == expected, history
            if step == STEPS // 2:  # The rest then starts from tensors that the server holds.
                torch.outboard.synchronize()
    assert [x.tolist() for x in ours.tensors] == [x.tolist() for x in theirs.tensors], history
    if mode == "autograd":
        assert ours.gradients() == theirs.gradients(), history
