"""How large everything is: as the targets are stated, or just large enough to run the code."""

from typing import NamedTuple


class Transformer(NamedTuple):
    layers: int
    width: int
    hidden_width: int
    heads: int
    key_heads: int
    vocabulary: int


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
    smollm2: Transformer
    llama: Transformer
    long_prompt: int
    new_tokens: int
    decoding_rounds: int
    gpt2: Transformer
    gpt2_batch: int
    gpt2_tokens: int
    served_width: int
    lstm_steps: int
    attention_tokens: int  # This is also run at four times the length.
    cache_bytes: int  # This is also run at a hundred times the size.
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
    smollm2=Transformer(30, 576, 1536, 9, 3, 49_152),
    llama=Transformer(16, 2048, 8192, 32, 8, 128_256),  # Llama 3.2 1B
    long_prompt=500,
    new_tokens=64,
    decoding_rounds=3,
    gpt2=Transformer(12, 768, 3072, 12, 12, 50_257),
    gpt2_batch=8,
    gpt2_tokens=1024,
    served_width=4096,
    lstm_steps=200,
    attention_tokens=2048,
    cache_bytes=10**6,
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
    smollm2=Transformer(1, 64, 128, 4, 2, 100),
    llama=Transformer(1, 64, 64, 2, 1, 100),
    long_prompt=125,
    new_tokens=8,
    decoding_rounds=1,
    gpt2=Transformer(1, 32, 64, 2, 2, 100),
    gpt2_batch=2,
    gpt2_tokens=16,
    served_width=64,
    lstm_steps=10,
    attention_tokens=256,
    cache_bytes=10**4,
    bandwidth_bytes=8 << 20,
    transfer_bytes=8 << 20,
    largest_transfer_bytes=32 << 20,
    operators=50,
    blobs=5,
    tensor_bytes=1 << 20,
)
