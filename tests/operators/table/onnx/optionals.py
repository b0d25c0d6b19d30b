import outboard as ob
from support.table import Refusal, Sample, T, node, operator

operator(
    "onnx.OptionalHasElement",
    Sample(node("OptionalHasElement"), lambda _: True, T(0), gradient=False),
    Sample(node("OptionalHasElement"), lambda _: False, None),
)
operator(
    "onnx.OptionalGetElement",
    Sample(node("OptionalGetElement"), lambda x: x, T(2)),
    Refusal(ob.GraphError, "is missing", node("OptionalGetElement"), None),
)
