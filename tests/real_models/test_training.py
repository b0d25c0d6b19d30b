import numpy as np
import onnx
import pytest

import outboard as ob
from support.onnx_models import save
from support.pretrained import assert_same_outputs, images, in_onnx_runtime, in_pytorch, tokens

pytestmark = pytest.mark.timeout(1200)

INPUTS = tokens(4, 12)
LABELS = np.array([0, 1, 2, 1])
HEAD = np.random.default_rng(0).standard_normal((768, 3), np.float32) / 28


def our_loss(model, head):
    return ob.cross_entropy(model(**INPUTS)["pooler_output"] @ head, LABELS)


def their_loss(module, head):
    import torch

    pooled = module(**{name: torch.tensor(x) for name, x in INPUTS.items()}).pooler_output
    return torch.nn.functional.cross_entropy(pooled @ head, torch.tensor(LABELS))


def relative_error(ours, theirs):
    """Of several arrays taken as one vector."""
    error = sum(np.sum((a - b) ** 2, dtype=np.float64) for a, b in zip(ours, theirs, strict=True))
    return np.sqrt(error / sum(np.sum(b**2, dtype=np.float64) for b in theirs))


def test_gradients_of_all_of_bert_agree_with_pytorch(ws, onnx_file):
    import torch

    model, module = ws.load_onnx(onnx_file("bert", optimize=False)), in_pytorch("bert")
    their_loss(module, torch.tensor(HEAD)).backward()
    theirs = {f"bert/{name}": weight.grad.numpy() for name, weight in module.named_parameters()}
    assert sorted(model.parameters) == sorted(theirs)
    ours = ws.function(lambda: ob.grad(our_loss(model, HEAD), [ws[name] for name in theirs]))()
    assert relative_error(ours, list(theirs.values())) < 1e-3


def test_the_input_gradient_of_resnet_agrees_with_pytorch(ws, onnx_file, tmp_path):
    """In float64: in float32, rounding flips enough ReLUs that PyTorch is 1e-3 off by itself."""
    import torch

    proto = onnx.load(onnx_file("resnet", optimize=False))
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    model = ws.load_onnx(save(proto, tmp_path / "resnet.onnx"))

    x = images(1, 224)["pixel_values"].astype(np.float64)
    ours = ws.function(lambda x: ob.grad(ob.cross_entropy(model(x)["logits"], [7]), [x]))(x)
    logits = in_pytorch("resnet").double()(x := torch.tensor(x, requires_grad=True)).logits
    torch.nn.functional.cross_entropy(logits, torch.tensor([7])).backward()
    assert relative_error(ours, [x.grad.numpy()]) < 1e-6


def test_fine_tuning_bert_follows_pytorch_and_exports(ws, onnx_file, tmp_path):
    """PyTorch's side is in float64, so that only our rounding errors add up over the steps."""
    import torch

    model, module, rate = ws.load_onnx(onnx_file("bert")), in_pytorch("bert").double(), 0.001
    before = model(**INPUTS)["pooler_output"]
    ws.feed("head", HEAD)

    @ws.function
    def step():
        weights = {name: ws[name] for name in [*model.parameters, "head"]}
        loss = our_loss(model, weights["head"])
        for name, slope in zip(weights, ob.grad(loss, list(weights.values())), strict=True):
            ws[name] = weights[name] - rate * slope
        return loss

    head = torch.tensor(HEAD, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([*module.parameters(), head], rate)
    for _ in range(5):
        optimizer.zero_grad()
        (loss := their_loss(module, head)).backward()
        optimizer.step()
        assert step() == pytest.approx(loss.item(), abs=1e-4)

    after = model(**INPUTS)
    assert np.abs(after["pooler_output"] - before).max() > 0.01
    model.export(tmp_path / "tuned.onnx")
    assert_same_outputs(after, in_onnx_runtime(tmp_path / "tuned.onnx")(**INPUTS))
