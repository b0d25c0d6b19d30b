"""How a model's parameters get their first values, and what a model knows about each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from outboard.caffe2 import core

# A fill operator and its arguments, such as ("GaussianFill", {"std": 0.01}).
Fill = tuple[str, Mapping[str, Any]]


class ParameterTags:
    WEIGHT = "WEIGHT"
    BIAS = "BIAS"
    COMPUTED_PARAM = "COMPUTED_PARAM"  # kept with the model but not trained: a running mean


@dataclasses.dataclass
class ParameterInfo:
    blob: core.BlobReference
    shape: Sequence[int] | None = None
    grad: core.BlobReference | None = None


class Initializer:
    """Makes a parameter with a fill operator in the init net."""

    def __init__(self, operator_name: str, **arguments: Any) -> None:
        self.operator_name = operator_name
        self.operator_kwargs = arguments

    def create_param(
        self, param_name: core.BlobReference, init_net: core.Net, shape: Sequence[int] | None
    ) -> ParameterInfo:
        fill = getattr(init_net, self.operator_name)
        return ParameterInfo(fill([], param_name, shape=shape, **self.operator_kwargs), shape)


class ExternalInitializer:
    """Declares a parameter that something else puts in the workspace."""

    def create_param(
        self, param_name: core.BlobReference, init_net: core.Net, shape: Sequence[int] | None
    ) -> ParameterInfo:
        return ParameterInfo(core.BlobReference(str(param_name), init_net), shape)
