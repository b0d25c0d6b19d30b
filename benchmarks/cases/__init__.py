"""The cases, in the order that they run. Each is a generator of rows, given a `Bench`."""

import pkgutil
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.figures import Row


class Case(NamedTuple):
    function: str  # by name, so that cases which need no PyTorch do not wait for its import
    exports: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()  # of a long case, which can be run one at a time
    is_for_gpu: bool = False  # At full size on a CPU, such a case runs only if it is named.

    def rows(self, bench: Bench) -> Iterator[Row]:
        return pkgutil.resolve_name(f"{__name__}.{self.function}")(bench)


_INFERENCE = ("float32", "tf32")
_TRAINING = (*_INFERENCE, "bfloat16")

# Those that need an ONNX file come last, to give the exporters time.
CASES = {
    "call": Case("transport:trivial_call"),
    "inline": Case("sharing:inline_steps"),
    "serving": Case("serving:batching"),
    "transfer": Case("transport:feed_and_fetch"),
    "distant-map": Case("transport:distant_map"),
    "large-transfer": Case("large_transfer:memory"),
    "ten-times": Case("ten_times:growth"),
    "two-cores": Case("small_training:on_two_cores"),
    "small-training": Case("small_training:on_the_device", (), _INFERENCE),
    "bandwidth": Case("bandwidth:operations"),
    "lstm": Case("lengths:lstm"),
    "new-length": Case("lengths:traced_function"),
    "attention-memory": Case("lengths:attention_memory"),
    "cache-write": Case("lengths:cache_write"),
    "torch-two-cores": Case("torch_device:bert_on_two_cores"),
    "torch-recording": Case("torch_device:recording"),
    "torch-function": Case("torch_device:against_the_sdk", (), _TRAINING, is_for_gpu=True),
    "gpt2-training": Case("large_training:gpt2", is_for_gpu=True),
    "resnet-training": Case("large_training:resnet", (), _TRAINING),
    "resnet-uint8-training": Case("large_training:resnet_on_bytes", (), _TRAINING),
    "resnet-inference": Case("inference:resnet", ("resnet",), _INFERENCE),
    "bert-inference": Case("inference:bert", ("bert",), _INFERENCE),
    "bert-training": Case("large_training:bert", ("bert",), _TRAINING),
    "first-call": Case("first_call:bert", ("bert",)),
    "decoding": Case("decoding:smollm2", ("smollm2",)),
    "4-bit-decoding": Case("decoding:smollm2_in_4_bits", ("smollm2",)),
    "135m-decoding": Case("decoding:small_llama", is_for_gpu=True),
    "1b-decoding": Case("decoding:large_llama", is_for_gpu=True),
}
