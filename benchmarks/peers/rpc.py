"""torch.distributed.rpc: the model trains eagerly in a worker process, across loopback TCP."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.distributed import rpc

from benchmarks.children import Child
from benchmarks.models.model import Model
from benchmarks.peers import pytorch
from benchmarks.precisions import Precision

_CALLER, _WORKER = "caller", "worker"

_step: pytorch.Step  # in the worker


class Worker(contextlib.ExitStack):
    """It starts in the background, and is waited for when it is first needed."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._rendezvous = Path(self.enter_context(tempfile.TemporaryDirectory())) / "rendezvous"
        self._timeout = timeout
        self._child = self.enter_context(Child(_serve, self._rendezvous, timeout))
        self._was_asked = False

    def training_step(self, model: Model, device: str, precision: Precision) -> pytorch.Step:
        if not self._was_asked:
            self._was_asked = True
            self._child.receive()
            self._child.resume()
            _join(_CALLER, self._rendezvous, self._timeout)
            self.callback(self._leave)
        rpc.rpc_sync(_WORKER, _prepare, (type(model), device, precision))

        def step(*batch: np.ndarray) -> np.ndarray:
            # As tensors, whose bytes travel beside the pickled call and are not copied into it.
            return rpc.rpc_sync(_WORKER, _train, tuple(map(torch.from_numpy, batch)))

        return step

    def _leave(self) -> None:
        self._child.resume()
        rpc.shutdown(timeout=self._timeout)


def _serve(rendezvous: Path, timeout: float) -> Iterator[None]:
    yield
    _join(_WORKER, rendezvous, timeout)
    yield  # other threads serve the calls
    rpc.shutdown(timeout=timeout)
    yield


def _join(name: str, rendezvous: Path, timeout: float) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=rendezvous.as_uri(),
        rpc_timeout=timeout,
        num_worker_threads=2,  # each tunes cuDNN for itself
        _transports=["uv"],  # TCP, as between two machines, and no shared memory
        _channels=["basic"],
    )
    rank = (_CALLER, _WORKER).index(name)
    with warnings.catch_warnings(action="ignore"):  # it uses what PyTorch itself deprecates
        rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _prepare(kind: type[Model], device: str, precision: Precision) -> None:
    global _step
    _step = pytorch.training_step(kind(), device, precision)


def _train(*batch: torch.Tensor) -> np.ndarray:
    return _step(*[x.numpy() for x in batch])
