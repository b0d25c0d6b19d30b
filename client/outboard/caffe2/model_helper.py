"""A model: a net, the net that initialises its parameters, and the list of those parameters."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from outboard.caffe2 import caffe2_pb2, core, scope
from outboard.caffe2.initializers import (
    ExternalInitializer,
    Initializer,
    ParameterInfo,
    ParameterTags,
)
from outboard_protocol.errors import GraphError, InvalidArgumentError, ShapeError, quoted

__all__ = ["ExternalInitializer", "Initializer", "ModelHelper", "ParameterInfo", "ParameterTags"]

Blob = str | core.BlobReference


class ModelHelper:
    """Builds a model. `model.Relu(...)` is `model.net.Relu(...)`; `brew` also makes parameters.

    With `init_params=False` the parameters are expected in the workspace. With `param_model`,
    they are that model's. `arg_scope` holds defaults for every helper, such as `order`.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,  # ignored: the server knows the operators
        skip_sparse_optim: bool = False,  # ignored: no gradient is sparse
        param_model: "ModelHelper | None" = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.init_params = init_params
        self.arg_scope: dict[str, Any] = {"order": "NCHW", **(arg_scope or {})}
        self.net = core.Net(self.name)
        self.gradient_ops_added = False
        self.grad_map: dict[Any, Any] = {}
        self.param_to_grad: dict[core.BlobReference, core.BlobReference] = {}
        self.weights: list[core.BlobReference] = []
        self.biases: list[core.BlobReference] = []
        if param_model is None:
            self.param_init_net: core.Net = core.Net(f"{self.name}_init")
            self.params: list[core.BlobReference] = []
            self._computed_params: list[core.BlobReference] = []
            self._infos: dict[str, ParameterInfo] = {}
        else:
            self.param_init_net = param_model.param_init_net
            self.params, self._computed_params = param_model.params, param_model._computed_params
            self.weights, self.biases = param_model.weights, param_model.biases
            self._infos = param_model._infos

    def __getattr__(self, operator_type: str) -> Any:
        if not operator_type[:1].isupper():
            raise AttributeError(f"a ModelHelper has no attribute {operator_type!r}")
        return getattr(self.net, operator_type)

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> caffe2_pb2.NetDef:
        return self.net.Proto()

    def InitProto(self) -> caffe2_pb2.NetDef:
        return self.param_init_net.Proto()

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        self.param_init_net.RunAllOnGPU(*args, **kwargs)
        self.net.RunAllOnGPU(*args, **kwargs)

    def create_param(
        self,
        param_name: Blob,
        shape: Sequence[int] | None,
        initializer: Initializer | ExternalInitializer,
        tags: str | Iterable[str] | None = None,
    ) -> core.BlobReference:
        """Make a parameter. Asking for the same name again shares it."""
        blob = _scoped(param_name)
        if (known := self._infos.get(str(blob))) is not None:
            if list(known.shape or ()) != list(shape or ()):
                raise ShapeError(
                    f"the parameter {quoted(str(blob))} has shape {known.shape}, not {shape}"
                )
            return known.blob
        info = self._infos[str(blob)] = initializer.create_param(blob, self.param_init_net, shape)
        self.AddParameter(info.blob, tags)
        return info.blob

    def AddParameter(self, param: Blob, tags: str | Iterable[str] | None = None) -> None:
        """List an existing blob as a parameter, with any of the `ParameterTags`."""
        blob = _scoped(param)
        tags = {tags} if isinstance(tags, str) else set(tags or ())
        is_computed = ParameterTags.COMPUTED_PARAM in tags
        (self._computed_params if is_computed else self.params).append(blob)
        if ParameterTags.WEIGHT in tags:
            self.weights.append(blob)
        if ParameterTags.BIAS in tags:
            self.biases.append(blob)

    def get_param_info(self, param: Blob) -> ParameterInfo | None:
        return self._infos.get(str(param))

    def GetParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        """Return the trained parameters under a name scope: by default, the current one."""
        return _within(namescope, self.params)

    def GetComputedParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        """Return the untrained parameters under a name scope, such as running means."""
        return _within(namescope, self._computed_params)

    def GetAllParams(self, namescope: str | None = None) -> list[core.BlobReference]:
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def Validate(self) -> None:
        """Raise if a parameter is listed twice, since it would be updated twice."""
        counts = collections.Counter(map(str, self.params))
        if repeated := [quoted(name) for name, count in counts.items() if count > 1]:
            raise GraphError(f"the model lists these parameters twice: {', '.join(repeated)}")

    def AddGradientOperators(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        """Call `Net.AddGradientOperators`, and fill in `param_to_grad`."""
        if self.gradient_ops_added:
            raise GraphError("the model already has its gradient operators")
        self.Validate()
        self.grad_map = self.net.AddGradientOperators(*args, **kwargs)
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        return self.grad_map

    def get_param_to_grad(self, params: Iterable[Any]) -> dict[Any, core.BlobReference]:
        """Return the gradients of those of `params` that the loss depends on."""
        if not self.gradient_ops_added:
            raise GraphError("the model has no gradients yet: call AddGradientOperators first")
        return {param: self.grad_map[str(param)] for param in params if str(param) in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[Blob] | None = None) -> list[ParameterInfo]:
        """Return what an optimizer updates: each parameter that has a gradient, with that."""
        gradients = self.get_param_to_grad(self.params if params is None else map(_scoped, params))
        if params is None:
            gradients = self.param_to_grad  # Scripts edit this, to freeze or to clip.
        infos = []
        for param, gradient in gradients.items():
            info = self.get_param_info(param) or ParameterInfo(core.BlobReference(str(param)))
            infos.append(ParameterInfo(info.blob, info.shape, gradient))
        return infos


def _scoped(name: Blob) -> core.BlobReference:
    if isinstance(name, core.BlobReference):
        return name
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a parameter's name must be a str, not {type(name).__name__}")
    return core.ScopedBlobReference(name)


def _within(namescope: str | None, blobs: list[core.BlobReference]) -> list[core.BlobReference]:
    prefix = scope.CurrentNameScope() if namescope is None else namescope
    prefix = prefix and prefix.removesuffix("/") + "/"
    return [blob for blob in blobs if str(blob).startswith(prefix)]
