"""What programs ask of a tensor besides operators, against the CPU."""

import copy
import io
import pickle
import re

import numpy as np
import pytest
import torch
from torch import nn

PRINTED = {
    "floats": lambda: torch.linspace(-1, 1, 6).view(2, 3),
    "scalar": lambda: torch.tensor(2.5),
    "ints": lambda: torch.arange(4),
    "halves": lambda: torch.ones(2, dtype=torch.bfloat16),
    "empty": lambda: torch.zeros(0, 3, dtype=torch.int64),
    "long": lambda: torch.arange(5000.0),
    "large": lambda: torch.arange(4200.0).view(2, 7, 300),
}


@pytest.mark.parametrize("make", PRINTED.values(), ids=PRINTED)
def test_a_tensor_prints_as_on_the_cpu_but_for_its_device(make):
    ours = repr(make().to("outboard").clone())
    assert re.sub(r",\s+device='outboard:0'", "", ours).split() == repr(make()).split()
    assert "device='outboard:0'" in ours


def test_parameters_and_results_print_their_part_in_autograd():
    weight = nn.Parameter(torch.ones(1, device="outboard"))
    assert repr(weight) == (
        "Parameter containing:\ntensor([1.], device='outboard:0', requires_grad=True)"
    )
    assert str(weight * 2) == "tensor([2.], device='outboard:0', grad_fn=<MulBackward0>)"
    assert f"{(weight / 3).sum():.2f} {weight.sum()}" == "0.33 1.0"


def test_contents_come_as_lists_and_as_arrays_only_on_request():
    x = torch.arange(4).view(2, 2).to("outboard").t() + 1
    assert x.tolist() == [[1, 3], [2, 4]] == x.numpy(force=True).tolist()
    for convert in (torch.Tensor.__array__, np.asarray, lambda x: x.numpy()):
        with pytest.raises(TypeError, match=r"outboard:0 device type tensor.*Tensor\.cpu\(\)"):
            convert(x)


def saved(thing, **options):
    torch.save(thing, file := io.BytesIO(), **options)
    file.seek(0)
    return file


COPIES = {
    "deepcopy": copy.deepcopy,
    "save": lambda x: torch.load(saved(x)),
    "save for the device": lambda x: torch.load(saved(x), map_location="outboard"),
    "the old format": lambda x: torch.load(
        saved(x, _use_new_zipfile_serialization=False), map_location="outboard"
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint32])
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_keeps_strides_and_sharing_and_is_independent(duplicate, dtype):
    expected = torch.arange(6).to(dtype).view(2, 3).t()
    base = expected.to("outboard").clone()
    whole, row, empty = duplicate([base, base[1], base.new_empty(0)])
    base.fill_(9)
    assert whole.tolist() == expected.tolist()
    assert (whole.stride(), whole.dtype, empty.shape) == (expected.stride(), dtype, (0,))
    row.fill_(7)
    assert whole.tolist() == [[0, 3], [7, 7], [2, 5]]


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].weight.note = "kept"
    return model


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_has_parameters_like_its_own(duplicate):
    twin = duplicate(model := tied().to("outboard"))
    assert twin[0].weight is twin[1].weight
    assert isinstance(twin[0].weight, nn.Parameter)
    assert (twin[0].weight.note, twin[0].weight.requires_grad) == ("kept", True)
    assert twin[0].weight.tolist() == model[0].weight.tolist()


def test_a_module_moves_with_its_parameters_gradients_hooks_and_optimizer():
    ours = tied()
    theirs, weight, seen = copy.deepcopy(ours), ours[0].weight, []
    weight.register_hook(lambda grad: seen.append(grad.device.type))
    weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.dtype))
    places = [("cpu", torch.float32), ("outboard", torch.float32), ("outboard", torch.float64)]
    places += [("cpu", torch.float32), ("outboard", torch.float64)]
    for model in (ours, theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for device, dtype in places:
            model.to(device := device if model is ours else "cpu", dtype)
            loss = model(torch.ones(2, 3, dtype=dtype, device=device)).sum()
            loss.backward()
            optimizer.step()
    ours.cpu()
    assert ours[0].weight is ours[1].weight is weight
    assert (type(weight), vars(weight)) == (nn.Parameter, {"note": "kept"})
    assert seen == [part for place in places for part in place]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-5)


def test_a_parameters_data_can_be_replaced_across_devices():
    weight = nn.Parameter(torch.ones(2))
    weight.data = weight.data.to("outboard") * 2
    weight.data = weight.data.half()
    assert (weight.device.type, weight.dtype, weight.tolist()) == ("outboard", torch.half, [2, 2])


def test_addresses_tell_which_tensors_share_memory():
    x, other = torch.zeros(2, 3, device="outboard"), torch.zeros(2, 3, device="outboard")
    assert x[1].data_ptr() - x.data_ptr() == 12
    assert x[1].untyped_storage().data_ptr() == x.data_ptr() != other.data_ptr()
    assert x[1].untyped_storage().nbytes() == 24
    assert [x.is_set_to(y) for y in (x.detach(), x.t(), other)] == [True, False, False]


def test_a_lazy_module_gets_its_parameters_on_the_device():
    layer = nn.LazyLinear(2).to("outboard")
    weight = layer.weight
    layer(torch.ones(1, 3, device="outboard")).sum().backward()
    assert weight is layer.weight
    assert (weight.device.type, weight.grad.tolist()) == ("outboard", [[1, 1, 1]] * 2)
