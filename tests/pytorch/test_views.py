"""Views and writes in place, against the CPU."""

import pytest
import torch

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
