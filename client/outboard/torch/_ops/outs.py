"""`out=` for those of PyTorch's composite operators whose own kernels go wrong on our tensors.

That of `matmul` asks whether two tensors share memory, which C++ cannot tell of ours. That of
`matrix_rank` leaves `out` unwritten for any subclass.
"""

import functools
from typing import Any

from torch._ops import OpOverloadPacket

from outboard.torch._ops.lowering import Tensor, aten
from outboard.torch._ops.whole import composes


def _copy_result(packet: OpOverloadPacket, /, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = packet(*args, **kwargs)
    return out.resize_(result.shape).copy_(result)


for _packet in (aten.matmul, aten.linalg_matrix_rank):
    for _name in _packet.overloads():
        if "out" in _name:
            composes(getattr(_packet, _name), always=True)(functools.partial(_copy_result, _packet))
