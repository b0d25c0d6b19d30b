"""One model's training step in one precision, as each side takes it from the same weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import machine
from benchmarks.agreement import Agreement
from benchmarks.bench import Bench
from benchmarks.figures import Figure, Row, Target
from benchmarks.models.model import Model
from benchmarks.peers import pytorch
from benchmarks.precisions import Precision
from benchmarks.server import Server


class Training:
    def __init__(self, bench: Bench, model: Model, precision: Precision, device: str) -> None:
        self._bench, self._model, self._precision, self._device = bench, model, precision, device
        self._batches = model.training_batches()
        self.agreement = Agreement(self._batches, precision)

    def eager(self) -> Figure:
        """The reference, so it comes first. On a GPU, its notes have its memory once it is warm."""
        with self._bench.attempt() as figure:
            pytorch.release_memory(self._device)
            others = torch.cuda.memory_allocated() if self._device == "cuda" else 0
            step = pytorch.training_step(self._model, self._device, self._precision)
            self.agreement.set_reference(step, figure)
            if self._device == "cuda":
                torch.cuda.reset_peak_memory_stats()  # to leave out cuDNN's trials
            figure.value = self._bench.call_seconds(step, self._batches)
            if self._device == "cuda":
                figure.notes["peak_bytes"] = torch.cuda.max_memory_allocated() - others
        return figure

    def against_faster_modes(self, mapped: Figure) -> Iterator[Row]:
        for mode, peer in pytorch.FASTER_MODES.items():
            if self._bench.has_peer(mode):
                theirs = self.peer(functools.partial(pytorch.training_step, mode=mode))
                yield self.row("map", mapped, peer, theirs)

    def peer(self, make_step: Callable[[Model, str, Precision], Any]) -> Figure:
        with self._bench.attempt() as figure:
            step = make_step(self._model, self._device, self._precision)
            self.agreement.check(step, figure)
            figure.value = self._bench.call_seconds(step, self._batches)
        return figure

    def ours(self, server: Server, *, singly: bool = True) -> tuple[Figure, Figure]:
        """Through `map`, and one call at a time. The notes have the server's growth in memory."""
        single = None
        with self._bench.attempt() as figure, server.workspace() as ws:
            idle = peak_bytes(server)
            step = self._model.training_step(ws, self._precision)
            self.agreement.check(step, figure)
            figure.value = self._bench.map_seconds(step, self._batches)
            figure.notes["peak_bytes"] = peak_bytes(server) - idle
            if singly:
                single = self._bench.call_seconds(step, self._batches)
        return figure, dataclasses.replace(figure, value=single)

    def row(
        self, how: str, ours: Figure, peer: str, theirs: Figure, target: Target | None = None
    ) -> Row:
        name = f"{self._model.name} training, {how}"
        return Row(name, ours, peer, theirs, target, precision=self._precision.name)


def peak_bytes(server: Server) -> int:
    if server.client.device == "cpu":
        return machine.peak_memory(server.process.pid)
    free, total = torch.cuda.mem_get_info()  # of the whole device
    return total - free
