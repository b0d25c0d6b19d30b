"""What every case is given: the options, a server, the models, and ways to measure."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import outboard as ob
from benchmarks import figures, timing
from benchmarks.figures import Figure
from benchmarks.models.exports import Exports
from benchmarks.precisions import FLOAT32, Precision
from benchmarks.server import Server
from benchmarks.sizes import Sizes

_PIPELINED_STEPS_PER_BLOCK = 4


@dataclass(frozen=True)
class Options:
    device: str
    sizes: Sizes
    precisions: tuple[Precision, ...]
    peers: tuple[str, ...]
    seconds: float  # for each measurement, if its calls are short
    timeout: float  # for each measurement, with all that it sets up
    cache: Path


class Bench(contextlib.ExitStack):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, self.device, self.sizes = options, options.device, options.sizes
        self.kernel_cache = options.cache / "kernels"
        self.exports = self.enter_context(Exports(options.cache, options.sizes))
        self._server: Server | None = None

    @property
    def server(self) -> Server:
        """The one that most cases share. If one of them brings it down, the next gets another."""
        if self._server is None or not self._server.is_running:
            self._server = self.enter_context(self.fresh_server())
        return self._server

    def fresh_server(self, device: str | None = None) -> Server:
        return Server(device or self.device, self.kernel_cache)

    def precisions(self, *among: Precision) -> list[Precision]:
        """Those of them that were asked for. A CPU has only float32."""
        usable = among if self.device == "cuda" else (FLOAT32,)
        return [precision for precision in usable if precision in self.options.precisions]

    def has_peer(self, name: str) -> bool:
        return name in self.options.peers and (name != "cuda-graph" or self.device == "cuda")

    def gpu_target(self, target: figures.Target) -> figures.Target | None:
        return target if self.device == "cuda" else None

    def attempt(self) -> contextlib.AbstractContextManager[Figure]:
        return figures.attempt(self.options.timeout)

    def call_seconds(self, step: Callable[..., Any], batches: Iterable[Sequence[Any]]) -> float:
        """For one step, called when the last has returned."""
        endless = itertools.cycle(batches)
        return timing.median_seconds(lambda: step(*next(endless)), self.options.seconds)

    def map_seconds(self, step: ob.Function, batches: Iterable[Sequence[Any]]) -> float:
        """From one result of a running `map` to the next."""
        with step.map(itertools.cycle(batches)) as results:
            return timing.median_seconds(
                lambda: next(results), self.options.seconds, _PIPELINED_STEPS_PER_BLOCK
            )
