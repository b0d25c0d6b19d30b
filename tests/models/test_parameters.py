"""Which of a file's tensors training should change."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import normal, parse


def names(blobs):
    return {blob.partition("/")[2] for blob in blobs}


def test_constants_are_told_from_weights_by_their_use(load):
    model = load(
        """m (int64[2] ids) => (y) {
            a = Gather(table, ids)
            b = Sub(a, centre)
            c = BatchNormalization(b, scale, shift, mean, variance)
            turned = Transpose(w)
            d = MatMul(c, turned)
            e = Add(d, lone_bias)
            f = Add(e, epsilon)
            g = Mul(f, factor)
            h = Add(g, hiding_mask)
            i = Mul(h, keeping_mask)
            y = Reshape(i, shape)
        }""",
        **{name: normal(4) for name in ("centre", "scale", "shift", "mean", "variance", "unused")},
        table=normal(5, 4),
        w=normal(1, 4),
        lone_bias=normal(1),
        epsilon=np.float32([1e-6]),
        factor=np.float32(2),
        hiding_mask=np.float32([[0], [-np.inf]]),
        keeping_mask=np.tri(2, 1000, dtype=np.float32),
        shape=[-1],
    )
    assert names(model.parameters) == {"table", "scale", "shift", "w", "lone_bias"}
    assert names(model.blobs) == names(model.parameters) | {"keeping_mask", "mean", "variance"}


def test_a_large_constant_node_is_a_blob_but_no_parameter(load):
    model = parse("m (float[2000] x) => (y) { c = Constant<value = float {0}>() y = Add(x, c) }")
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(normal(2000)))
    loaded = load(model)
    assert (loaded.blobs, loaded.parameters) == (["m/c"], [])


ALIASED = """m (float[2] x) => (y) {
    second = Identity(first)
    a = Mul(x, first)
    b = Mul(a, second)
    y = Mul(b, first)
}"""


def test_pytorchs_alias_is_a_weight_of_its_own_and_a_shared_weight_is_not(ws, load):
    proto = parse(ALIASED, first=np.float32([2, 2]))
    proto.producer_name = "pytorch"
    model = load(proto)
    assert names(model.parameters) == {"first", "second"}
    ws.feed("m/first", np.float32([1, 3]))
    assert_array_equal(model([1, 1])["y"], [2, 18])


def test_in_other_files_an_identity_is_the_same_weight(load):
    assert names(load(ALIASED, first=np.float32([2, 2])).parameters) == {"first"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{}, {"optimize": False}, {"dynamo": False}], ids=["default", "plain", "older"]
)
def test_a_new_pytorch_module_trains_as_in_pytorch(ws, tmp_path, options):
    """The module's layers start equal, so exporters merge them."""
    torch = servers.need_module("torch")
    servers.need_module("onnxscript")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linears = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
            self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(4) for _ in range(2))
            self.batch_norm, self.group_norms = torch.nn.BatchNorm1d(3), torch.nn.ModuleList()
            self.group_norms.extend(torch.nn.GroupNorm(1, 3) for _ in range(2))
            self.register_buffer("fixed", torch.rand(4))
            for linear in self.linears:
                torch.nn.init.zeros_(linear.bias)

        def forward(self, x):
            for linear, norm in zip(self.linears, self.norms, strict=True):
                x = norm(linear(x)).tanh()
            for norm in (self.batch_norm, *self.group_norms):
                x = norm(x).sin()
            return x / self.fixed

    torch.manual_seed(0)
    net, x = Net().eval(), normal(2, 3, 4)
    path = tmp_path / "net.onnx"
    torch.onnx.export(net, (torch.tensor(x),), path, output_names=["y"], verbose=False, **options)
    model = ws.load_onnx(path)
    assert len(model.parameters) == len(list(net.parameters()))

    @ws.function
    def step(x):
        weights = {name: ws[name] for name in model.parameters}
        loss = (model(x)["y"] ** 2).mean()
        for name, slope in zip(weights, ob.grad(loss, list(weights.values())), strict=True):
            ws[name] = weights[name] - 0.01 * slope
        return loss

    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        loss = (net(torch.tensor(x)) ** 2).mean()
        loss.backward()
        optimizer.step()
        assert_allclose(step(x), loss.item(), rtol=1e-4)
