"""What forward-mode differentiation asks of a device."""

from outboard.torch._ops.lowering import aten, performs
from outboard.torch._tensors.tensor import RemoteTensor


@performs(aten._has_same_storage_numel.default)
def have_equal_storages(a: RemoteTensor, b: RemoteTensor) -> bool:
    return a._storage.layout.size == b._storage.layout.size


@performs(aten.is_same_size.default)
def have_equal_shapes(a: RemoteTensor, b: RemoteTensor) -> bool:
    return bool(a.shape == b.shape)
