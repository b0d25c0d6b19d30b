"""The back end "outboard" of `torch.compile`. Each of Dynamo's graphs is one instruction."""

import importlib

from outboard.torch._imports import after_import


def install() -> None:
    backend = f"{__name__}.backend"  # It imports Dynamo.
    after_import("torch._dynamo", lambda _: importlib.import_module(backend).register())
