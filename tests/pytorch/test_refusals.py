"""What the device cannot do is refused by name, and bad arguments get PyTorch's own errors."""

import re

import pytest
import torch

import outboard as ob

_library = torch.library.Library("circle", "DEF")
_library.define("first(Tensor x) -> Tensor")
_library.define("second(Tensor x) -> Tensor")
_library.impl("first", lambda x: torch.ops.circle.second(x), "CompositeExplicitAutograd")
_library.impl("second", lambda x: torch.ops.circle.first(x), "CompositeExplicitAutograd")

REFUSED = {
    "cannot run igamma": lambda x: x.igamma(x),
    "special_bessel_j0 at .* cannot run bessel_j0": torch.special.bessel_j0,
    "first at .* cannot run (first|second)": torch.ops.circle.first,
    "_to_copy at .* has no torch.complex64": lambda x: x.to(torch.complex64),
    "cannot run mul with a complex number": lambda x: x * 1j,
    "cannot run eq with a complex number": lambda x: x == 1j,
    "from_tensor_list at .* torch.nested": lambda x: torch.nested.nested_tensor([x, x[:1]]),
    "from_buffer at .* torch.nested": torch.nested.as_nested_tensor,
    "from_jagged at .* torch.nested": lambda x: torch.nested.nested_tensor(
        [x, x[:1]], layout=torch.jagged
    ),
    "cannot run _to_sparse": lambda x: x.to_sparse(),
    "cannot run _sparse_coo": lambda x: torch.sparse_coo_tensor(size=[2], device=x.device),
    "with a quantized tensor": lambda x: torch.quantize_per_tensor(x.cpu(), 1, 0, torch.qint8).to(
        x.device
    ),
}
MISTAKES = {
    "inner axes": lambda x: x @ x[:2],
    "broadcasting": lambda x: x + x[0, :2],
    "axis": lambda x: x.sum(2),
    "in place": lambda x: x.long().add_(0.5),
    "empty maximum": lambda x: x[:0].amax(0),
    "negative power": lambda x: x.long() ** -1,
    "not definite": torch.linalg.cholesky,
    "dtype of out": lambda x: torch.gather(x, 0, x.long(), out=x.double()),
    "singular": torch.linalg.inv,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("message", "call"), REFUSED.items())
def test_a_refusal_names_the_operator_and_the_line(message, call):
    x = torch.ones(3, 3, device="outboard")
    with pytest.raises(ob.UnsupportedError, match=message) as refusal:
        call(x)
    assert re.search(r"at test_refusals\.py:\d+", str(refusal.value))
    assert x.sum().item() == 9


def test_a_custom_operator_runs_at_each_call():
    factors = iter([2, 3])

    @torch.library.custom_op("custom::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * next(factors)

    assert scaled(scaled(torch.ones((), device="outboard"))).item() == 6


def test_a_refusal_in_backward_names_its_node():
    table = torch.ones(3, 3, device="outboard", requires_grad=True)
    rows = torch.nn.functional.embedding(table.long(), table, sparse=True)
    with pytest.raises(ob.UnsupportedError, match="in EmbeddingBackward0 at"):
        rows.sum().backward()


@pytest.mark.parametrize("call", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_the_error_that_the_cpu_gives(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.ones(3, 3))
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        call(torch.ones(3, 3, device="outboard"))


def test_matrices_of_two_dtypes_are_not_multiplied():
    x = torch.ones(3, 3, device="outboard")
    with pytest.raises(RuntimeError, match="same dtype"):
        x @ x.double()
