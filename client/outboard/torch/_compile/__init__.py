"""The back end "outboard" of `torch.compile`. Each of Dynamo's graphs is one instruction."""

import importlib

from outboard.torch._imports import after_import


def install() -> None:
    after_import(
        "torch._dynamo", lambda _: importlib.import_module(f"{__name__}.backend").register()
    )
