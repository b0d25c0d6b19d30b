"""The large models by name, and their ONNX files, which child processes make in the background."""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.children import Child
from benchmarks.sizes import Sizes

if TYPE_CHECKING:
    from benchmarks.models.model import ExportedModel


class Exports(contextlib.ExitStack):
    def __init__(self, folder: Path, sizes: Sizes) -> None:
        """Files that are in the folder already are used as they are."""
        super().__init__()
        self._folder, self._sizes = folder, sizes
        self._exporters: dict[str, Child] = {}
        self._failures: dict[str, ChildProcessError] = {}
        self._models: dict[str, ExportedModel] = {}

    def model(self, name: str) -> ExportedModel:
        from benchmarks.models import bert, llama, resnet  # they take seconds to import

        sizes = self._sizes
        small = partial(llama.Llama, "SmolLM2-135M", sizes.smollm2)
        large = partial(llama.Llama, "Llama-1B", sizes.llama)
        kinds: dict[str, Callable[[Callable[[], str]], ExportedModel]] = {
            "resnet": partial(resnet.ResNet, sizes),
            "bert": partial(bert.Bert, sizes),
            "smollm2": partial(small, "float32"),
            "smollm2-bfloat16": partial(small, "bfloat16"),
            "llama": partial(large, "float32"),
            "llama-bfloat16": partial(large, "bfloat16"),
        }
        if name not in self._models:
            self._models[name] = kinds[name](lambda: self.file(name))
        return self._models[name]

    def start(self, name: str) -> None:
        if name not in self._exporters and not self._path(name).exists():
            exporter = Child(_export, name, self._sizes, self._path(name))
            self._exporters[name] = self.enter_context(exporter)

    def wait(self) -> None:
        for name in list(self._exporters):
            self._wait_for(name)

    def file(self, name: str) -> str:
        if name not in self._failures:
            self.start(name)
            self._wait_for(name)
        if name in self._failures:
            raise self._failures[name]
        return str(self._path(name))

    def _wait_for(self, name: str) -> None:
        if name in self._exporters:
            with self._exporters.pop(name) as exporter:
                try:
                    exporter.receive()
                except ChildProcessError as error:
                    self._failures[name] = error

    def _path(self, name: str) -> Path:
        """Other versions may draw other weights from the same seed."""
        versions = [importlib.metadata.version(package) for package in ("torch", "transformers")]
        return self._folder / "-".join([name, self._sizes.name, *versions]) / f"{name}.onnx"


def _export(name: str, sizes: Sizes, path: Path) -> Iterator[None]:
    import torch

    torch.set_num_threads(1)  # the other cores are being measured
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    unfinished = path.parent.with_name(f"{path.parent.name}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    Exports(unfinished, sizes).model(name).export(str(unfinished / path.name))
    unfinished.rename(path.parent)
    yield
