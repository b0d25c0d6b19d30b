"""How large everything is: as the targets are stated, or just large enough to run the code."""

from typing import NamedTuple


class Sizes(NamedTuple):
    name: str
    resnet_depths: tuple[int, ...]
    resnet_width: int  # of the stem
    resnet_batch: int
    image_side: int
    bert_layers: int
    bert_width: int
    bert_batch: int
    vocabulary: int
    tokens: int
    bandwidth_bytes: int
    transfer_bytes: int
    largest_transfer_bytes: int
    # Each of these is also run at ten times the size.
    operators: int
    blobs: int
    tensor_bytes: int


FULL = Sizes(
    name="full",
    resnet_depths=(3, 4, 6, 3),
    resnet_width=64,
    resnet_batch=32,
    image_side=224,
    bert_layers=12,
    bert_width=768,
    bert_batch=16,
    vocabulary=30_522,
    tokens=128,
    bandwidth_bytes=1 << 30,
    transfer_bytes=512 << 20,
    largest_transfer_bytes=2**31 + 1,  # more than a protobuf message can hold
    operators=2000,
    blobs=100,
    tensor_bytes=48 << 20,
)
QUICK = Sizes(
    name="quick",
    resnet_depths=(1, 2),
    resnet_width=8,
    resnet_batch=4,
    image_side=32,
    bert_layers=1,
    bert_width=128,
    bert_batch=4,
    vocabulary=100,
    tokens=16,
    bandwidth_bytes=8 << 20,
    transfer_bytes=8 << 20,
    largest_transfer_bytes=32 << 20,
    operators=50,
    blobs=5,
    tensor_bytes=1 << 20,
)
