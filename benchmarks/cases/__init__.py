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

    def rows(self, bench: Bench) -> Iterator[Row]:
        return pkgutil.resolve_name(f"{__name__}.{self.function}")(bench)


_INFERENCE = ("float32", "tf32")
_TRAINING = (*_INFERENCE, "bfloat16")

# Those that need an ONNX file come last, to give the exporters time.
CASES = {
    "call": Case("transport:trivial_call"),
    "inline": Case("sharing:inline_steps"),
    "transfer": Case("transport:feed_and_fetch"),
    "distant-map": Case("transport:distant_map"),
    "large-transfer": Case("large_transfer:memory"),
    "ten-times": Case("ten_times:growth"),
    "two-cores": Case("small_training:on_two_cores"),
    "small-training": Case("small_training:on_the_device", (), _INFERENCE),
    "bandwidth": Case("bandwidth:operations"),
    "resnet-training": Case("large_training:resnet", (), _TRAINING),
    "resnet-uint8-training": Case("large_training:resnet_on_bytes", (), _TRAINING),
    "resnet-inference": Case("inference:resnet", ("resnet",), _INFERENCE),
    "bert-inference": Case("inference:bert", ("bert",), _INFERENCE),
    "bert-training": Case("large_training:bert", ("bert",), _TRAINING),
    "first-call": Case("first_call:bert", ("bert",)),
}
