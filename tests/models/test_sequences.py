"""Lists of tensors inside a model, as PyTorch's exporters write them."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import outboard as ob
from support import servers
from support.onnx_models import normal

torch = servers.need_module("torch")
servers.need_module("onnxscript")
onnxruntime = servers.need_module("onnxruntime")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(normal(6, seed=1)))


class Pieces(Scaled):
    def forward(self, x):
        rows, (a, b), chunks = (x * self.w).unbind(0), x.split([2, 4], 1), x.chunk(4, 1)
        return rows[-1] * rows[1].sum() + a.sum() * b.mean() + chunks[2].prod()


class Appended(Scaled):
    def forward(self, x):
        rows: list[torch.Tensor] = []
        state = x[0] * self.w
        for row in x.unbind(0):
            state = torch.tanh(state + row)
            if bool(state.sum() > -1):
                rows.append(state)
        rows.insert(0, self.w)
        return torch.stack(rows) * len(rows)


class Ragged(Scaled):
    def forward(self, x):
        parts = [x[0] * self.w]
        for i in range(x.size(0)):
            parts.append(x[i][: i + 1] * parts[i].sum())
        parts.pop()
        return torch.cat(parts)


def assert_agrees(ws, path, module, *inputs):
    model = ws.load_onnx(path, replace=True)
    (parameter,), (weight,) = model.parameters, module.parameters()

    @ws.function
    def step(*inputs):
        (y,) = model(*inputs).values()
        return y, ob.grad((y * y).sum(), ws[parameter])

    y, gradient = step(*inputs)
    expected = module(*map(torch.tensor, inputs))
    options = onnxruntime.SessionOptions()
    options.enable_mem_reuse = False  # This and the optimiser fail on some of these files.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_allclose(y, session.run(None, feeds)[0], rtol=1e-4, atol=1e-6)
    assert_allclose(y, expected.detach(), rtol=1e-4, atol=1e-6)
    assert_allclose(gradient, *torch.autograd.grad((expected**2).sum(), weight), 1e-4, 1e-5)


def has_sequences(path):
    return "Sequence" in onnx.printer.to_text(onnx.load(path))


@pytest.mark.parametrize("kind", [Pieces, Appended, Ragged])
def test_scripted_lists(ws, tmp_path, kind):
    module, path = kind(), tmp_path / "m.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "dynamo": False}
    torch.onnx.export(torch.jit.script(module), (torch.ones(4, 6),), path, **options)
    assert has_sequences(path)
    for rows in (4, 5, 4):
        assert_agrees(ws, path, module, normal(rows, 6, seed=rows))


def test_pieces_from_the_default_exporter(ws, tmp_path):
    module, path = Pieces(), tmp_path / "m.onnx"
    torch.onnx.export(module, (torch.ones(4, 6),), path, optimize=False, verbose=False)
    assert has_sequences(path)
    assert_agrees(ws, path, module, normal(4, 6))


@pytest.mark.parametrize(
    "options",
    [{"optimize": False}, {"optimize": True}, {"dynamo": False}],
    ids=["plain", "optimized", "older"],
)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(ws, tmp_path, mode, options):
    module, path = nn.EmbeddingBag(7, 3, mode=mode), tmp_path / "m.onnx"
    ids, offsets = np.array([1, 2, 4, 5, 4, 3, 2, 6]), np.array([0, 3, 4])
    torch.onnx.export(module, tuple(map(torch.tensor, (ids, offsets))), path, **options)
    assert_agrees(ws, path, module, ids, offsets)
    assert_agrees(ws, path, module, ids[::-1].copy(), np.array([0, 1, 6]))


def test_a_sequence_passes_through_branches_loops_and_maps(load):
    model = load("""m (float[n] x, bool twice, int64 trips) => (y) {
        pieces = SplitToSequence(x, size)
        parts = SequenceMap(pieces) <body = d (float[k] part) => (float[k] minus) {
            minus = Neg(part)
        }>
        chosen = If(twice) <
            then_branch = a () => (more) { more = SequenceInsert(parts, x) },
            else_branch = b () => (same) { same = Identity(parts) }
        >
        kept, total = Loop(trips, "", chosen, x) <body = c (i, go, s, sum) => (on, t, next) {
            on = Identity(go)
            t = Identity(s)
            next = Add(sum, x)
        }>
        all = SequenceInsert(kept, total)
        y = ConcatFromSequence<axis = 0>(all)
    }""", size=2)  # fmt: skip
    x = normal(5)
    assert_array_equal(model(x, False, 0)["y"], np.r_[-x, x])
    assert_allclose(model(x, True, 2)["y"], np.r_[-x, x, 3 * x], rtol=1e-6)


def test_a_models_own_inputs_and_outputs_are_tensors(load):
    with pytest.raises(ob.DtypeError, match="'y' is of sequence type, and only tensors"):
        load("m (float[2] x) => (seq(float[1]) y) { y = SplitToSequence(x) }")
    with pytest.raises(ob.DtypeError, match=r"outputs and blobs must be tensors, .* is a sequence"):
        load("m (float[2] x) => (y) { y = SplitToSequence(x) }")([1, 2])
