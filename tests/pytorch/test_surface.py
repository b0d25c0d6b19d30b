"""What programs ask of a tensor besides operators, against the CPU."""

import copy
import io
import pickle
import re

import numpy as np
import pytest
import torch
from torch import nn

import outboard as ob
from outboard.torch._lazy import record
from support.servers import need_module, run_python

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


def test_the_address_of_a_dropped_storage_is_used_again():
    addresses = {torch.empty(1, device="outboard").data_ptr() for _ in range(50)}
    assert len(addresses) < 5


@pytest.mark.parametrize("make", [lambda k, d: k(device=d), lambda k, d: k().to(d)])
def test_a_lazy_module_with_buffers_works_as_on_the_cpu(make):
    x, layer = torch.randn(5, 4), make(nn.LazyBatchNorm1d, "outboard")
    torch.testing.assert_close(layer(x.to("outboard")).cpu(), nn.LazyBatchNorm1d()(x))
    torch.testing.assert_close(layer.running_mean.cpu(), x.mean(0) / 10)


def test_another_index_and_another_class_are_refused():
    x = torch.ones(1, device="outboard")
    with pytest.raises(ob.InvalidArgumentError, match="there is no outboard:1"):
        x.to("outboard:1")
    with pytest.raises(ob.UnsupportedError, match="cannot run as_subclass with Image"):
        x.as_subclass(type("Image", (torch.Tensor,), {}))


def test_a_program_that_stays_on_the_cpu_keeps_autograds_threads_and_gets_none_of_ours():
    run_python(
        "import threading, torch, outboard.torch\n"
        "x, seen = torch.ones(1, requires_grad=True), []\n"
        "x.register_hook(lambda _: seen.append(torch._C._is_multithreading_enabled()))\n"
        "x.sum().backward()\n"
        "torch.optim.SGD([x], 1).step()\n"
        "assert (seen, x.item(), threading.active_count()) == ([True], 0, 1)"
    )


def test_a_lazy_module_gets_its_parameters_on_the_device():
    layer = nn.LazyLinear(2).to("outboard")
    weight = layer.weight
    layer(torch.ones(1, 3, device="outboard")).sum().backward()
    assert weight is layer.weight
    assert (weight.device.type, weight.grad.tolist()) == ("outboard", [[1, 1, 1]] * 2)


@pytest.mark.parametrize(
    "reach",
    [
        np.from_dlpack,
        torch.from_dlpack,
        lambda x: torch.utils.dlpack.to_dlpack(x),
        lambda x: x.untyped_storage().byteswap(x.dtype),
        lambda x: x.untyped_storage().fill_(0),
        lambda x: torch.UntypedStorage(8).copy_(x.untyped_storage()),
        lambda x: torch.UntypedStorage(8).to(device=x.device),
    ],
)
def test_reaching_for_a_tensors_memory_is_an_error(reach):
    with pytest.raises((BufferError, RuntimeError), match=r"outboard|no data"):
        reach(torch.ones(2, device="outboard"))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_tensor_can_be_made_of_the_devices_scalars():
    x = torch.arange(2.0, device="outboard")
    assert torch.tensor([x[1], x.storage()[0]]).tolist() == [1, 0]


def test_programs_that_ask_the_accelerator_work():
    x = torch.ones(2, device="outboard") + 1
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), 2, pin_memory=True, num_workers=2)
    with torch.accelerator.device_index(0), torch.device("outboard"):
        y = torch.ones(2)
    assert [(x + y + b.to("outboard", non_blocking=True)).sum().item() for b in loader] == [16, 16]
    for module in (torch.accelerator, torch.outboard):
        module.synchronize()
        module.empty_cache()
    with torch.random.fork_rng(device_type="outboard"):
        drawn = torch.rand(2, device="outboard")
    assert drawn.tolist() == torch.rand(2, device="outboard").tolist()


def test_a_state_dict_is_saved_in_one_round_trip_and_names_nothing_of_ours():
    model = tied().to("outboard").double()
    sends = record.main.round
    file = saved(model.state_dict())
    assert record.main.round == sends + 1
    assert b"outboard" not in file.getvalue()
    state = torch.load(file)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state["1.bias"].tolist() == model[1].bias.tolist()


def test_transformers_and_peft_save_and_load(tmp_path):
    transformers, peft = need_module("transformers"), need_module("peft")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
    original, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(3)[None]
    expected = original(tokens).logits
    original.to("outboard").save_pretrained(tmp_path / "base")
    load = transformers.GPT2LMHeadModel.from_pretrained
    model = load(tmp_path / "base", device_map="outboard")
    assert model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(model(tokens.to("outboard")).logits.cpu(), expected)
    lora = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(model, lora).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected = tuned(tokens.to("outboard")).logits.cpu()
    for device in ("cpu", "outboard"):
        again = peft.PeftModel.from_pretrained(
            load(tmp_path / "base").to(device), tmp_path / "adapter"
        )
        torch.testing.assert_close(again(tokens.to(device)).logits.cpu(), expected)
