"""Views and writes in place, against the CPU."""

import pytest
import torch

from outboard import UnsupportedError

VIEWS = {
    "transposed": lambda x: x.transpose(0, 2),
    "sliced": lambda x: x[1, :, 1:3],
    "stepped": lambda x: x[:, ::2, ::3],
    "diagonal": lambda x: x[0, :3, :3].diagonal(),
    "element": lambda x: x[1, 2, 3],
    "across rows": lambda x: x.view(-1)[2:12].view(2, 5).t(),
    "empty": lambda x: x[:, 2:2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_through_a_view_reaches_its_base(view):
    ours, theirs = (torch.arange(24.0).reshape(2, 3, 4).to(d) for d in ("outboard", "cpu"))
    for x in (ours, theirs):
        view(x).add_(2)
    assert torch.equal(ours.cpu(), theirs)
    assert torch.equal(view(ours).cpu(), view(theirs))


def test_a_view_keeps_its_gradient_when_its_base_changes_shape():
    def gradient(device):
        weights = torch.arange(9.0, device=device, requires_grad=True)
        base = weights.view(3, 3) * 1
        row = base[0]
        base.t_()
        (row.square().sum() + base[0].sum()).backward()
        return weights.grad.tolist()

    assert gradient("outboard") == gradient("cpu")


def test_integers_can_be_viewed_as_others_of_their_size():
    x = torch.tensor([-1, 2], dtype=torch.int8, device="outboard")
    x.view(torch.uint8)[1] = 254
    assert (x.tolist(), x.view(torch.uint8).tolist()) == ([-1, -2], [255, 254])


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_a_view_of_a_floats_bits_is_refused_at_once(dtype):
    with pytest.raises(UnsupportedError, match=f"view of torch.float32 as {dtype}"):
        torch.ones(2, device="outboard").view(dtype)
