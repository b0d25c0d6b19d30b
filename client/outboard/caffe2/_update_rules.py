"""Optimizers: each adds to a net the operators that update one parameter from its gradient."""

import collections
from typing import Any, ClassVar, NamedTuple

from outboard.caffe2 import caffe2_pb2, core, scope
from outboard.caffe2.core import BlobReference, Net
from outboard.caffe2.initializers import ParameterInfo
from outboard_protocol.errors import InvalidArgumentError

_ITERATION = "optimizer_iteration"


class AuxOptimizerParams(NamedTuple):
    """The blobs that a checkpoint needs beside the parameters."""

    local: list[BlobReference]  # one set for each parameter
    shared: list[BlobReference]


class Optimizer:
    """The base of optimizers. `policy` and other keywords go to the LearningRate operator."""

    _instances: ClassVar[collections.Counter[str]] = collections.Counter()

    def __init__(
        self,
        rate: float = 0.0,
        policy: str = "fixed",
        *,
        engine: str = "",  # ignored, as it is only a hint
        sparse_dedup_aggregator: str | None = None,  # ignored, as no gradient is sparse
        **schedule: Any,
    ) -> None:
        if rate < 0:
            raise InvalidArgumentError(f"an optimizer's learning rate cannot be negative: {rate}")
        self.base_learning_rate = rate
        self._schedule = {"policy": policy, **schedule}
        self._lr_multiplier: BlobReference | None = None
        self._aux_params = AuxOptimizerParams([], [])
        kind = type(self).__name__
        self._name = f"{kind}_{self._instances[kind]}"
        self._instances[kind] += 1

    def __call__(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> None:
        """Add the update of `param`: a blob with its `grad`, or a ParameterInfo that has one."""
        if not isinstance(param, ParameterInfo):
            param = ParameterInfo(BlobReference(str(param)), grad=grad)
        if param.grad is None:
            raise InvalidArgumentError(f"the parameter {param.blob} has no gradient")
        self._run(net, param_init_net, param)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        raise NotImplementedError

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        return self._aux_params

    def scale_learning_rate(self, scale: float) -> None:
        """Multiply the base learning rate, for the operators that are added from now on."""
        self.base_learning_rate *= scale

    def add_lr_multiplier(self, lr_multiplier: BlobReference | None) -> None:
        self._lr_multiplier = lr_multiplier

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        return f"{self._name}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str = "") -> str:
        return f"{self._name}_{base_str}{node_name}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        device = scope.CurrentDeviceScope() or caffe2_pb2.DeviceOption()
        if device.device_type == caffe2_pb2.PROTO_CUDA:
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        learning_rate_blob: str | None = None,
        iter_val: int = 0,
        **schedule: Any,
    ) -> tuple[BlobReference, BlobReference]:
        """Return blobs with the negated rate and the iteration count, which starts at 1."""
        iteration = BlobReference(_ITERATION, net)
        if not param_init_net.BlobIsDefined(iteration):
            param_init_net.ConstantFill(
                [], iteration, shape=[1], value=iter_val, dtype=core.DataType.INT64
            )
            net.Iter(iteration, iteration)
        rate = BlobReference(learning_rate_blob or self.make_unique_blob_name("lr"), net)
        if not net.BlobIsDefined(rate):
            arguments = {"policy": "fixed", **schedule}
            net.LearningRate(iteration, rate, base_lr=-float(base_learning_rate), **arguments)
        if self._lr_multiplier is None:
            return rate, iteration
        scaled = BlobReference(self.make_unique_blob_name("scaled_lr"))
        return net.Mul([rate, self._lr_multiplier], scaled), iteration

    def _rate(self, net: Net, init_net: Net, sign: int) -> BlobReference:
        """Return the rate's blob with this sign: some operators add their step, others subtract."""
        return self.build_lr(net, init_net, -sign * self.base_learning_rate, **self._schedule)[0]

    def _zeros_like(self, init_net: Net, param: BlobReference, suffix: str) -> BlobReference:
        zeros = init_net.ConstantFill([param], param + suffix, value=0.0)
        self._aux_params.local.append(zeros)
        return zeros

    def _constant(self, init_net: Net, name: str, value: float) -> BlobReference:
        blob = BlobReference(self.make_unique_blob_name(name), init_net)
        if not init_net.BlobIsDefined(blob):
            init_net.ConstantFill([], blob, shape=[1], value=float(value))
        return self._share(blob)

    def _share(self, blob: BlobReference) -> BlobReference:
        if blob not in self._aux_params.shared:
            self._aux_params.shared.append(blob)
        return blob


class SgdOptimizer(Optimizer):
    """Gradient descent. Its momentum is Nesterov's unless `nesterov` is false."""

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, **kwargs)
        self.momentum, self.nesterov = float(momentum), int(nesterov)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, grad = param_info.blob, param_info.grad
        if not self.momentum:
            one = self._constant(param_init_net, "ONE", 1)
            net.WeightedSum([param, one, grad, self._rate(net, param_init_net, -1)], param)
            return
        velocity = self._zeros_like(param_init_net, param, "_momentum")
        net.MomentumSGDUpdate(
            [grad, velocity, self._rate(net, param_init_net, +1), param],
            [grad, velocity, param],
            momentum=self.momentum,
            nesterov=self.nesterov,
        )


class AdagradOptimizer(Optimizer):
    """Adagrad, which divides each gradient by the root of its running sum of squares."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1.0,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, **kwargs)
        self._arguments = _floats(epsilon=epsilon, decay=decay, weight_decay=weight_decay)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param = param_info.blob
        state = [param, self._zeros_like(param_init_net, param, "_squared_sum")]
        rate = self._rate(net, param_init_net, -1)
        net.Adagrad([*state, param_info.grad, rate], state, **self._arguments)


class AdadeltaOptimizer(Optimizer):
    """Adadelta, which scales gradients by running means of squared updates and gradients."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 0.95,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, **kwargs)
        self._arguments = _floats(epsilon=epsilon, decay=decay)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, suffixes = param_info.blob, ("_squared_moment", "_squared_moment_update")
        state = [param, *(self._zeros_like(param_init_net, param, s) for s in suffixes)]
        rate = self._rate(net, param_init_net, -1)
        net.Adadelta([*state, param_info.grad, rate], state, **self._arguments)


class AdamOptimizer(Optimizer):
    """Adam. As in Caffe2, the bias correction of iteration n is that of iteration n + 1."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, **kwargs)
        self._arguments = _floats(beta1=beta1, beta2=beta2, epsilon=epsilon)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, suffixes = param_info.blob, ("_first_moment", "_second_moment")
        state = [param, *(self._zeros_like(param_init_net, param, s) for s in suffixes)]
        rate = self._rate(net, param_init_net, -1)
        iteration = self._share(BlobReference(_ITERATION))
        net.Adam([*state, param_info.grad, rate, iteration], state, **self._arguments)


class RmsPropOptimizer(Optimizer):
    """RMSProp. As in Caffe2, `momentum` multiplies the last update with its learning rate."""

    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, **kwargs)
        self._arguments = _floats(decay=decay, momentum=momentum, epsilon=epsilon)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, step = param_info.blob, param_info.blob + "_grad_o"
        squares = self._zeros_like(param_init_net, param, "_mean_squares")
        velocity = self._zeros_like(param_init_net, param, "_momentum")
        one = self._constant(param_init_net, "ONE", 1)
        rate = self._rate(net, param_init_net, +1)
        net.RmsProp(
            [param_info.grad, squares, velocity, one], [step, squares, velocity], **self._arguments
        )
        net.MomentumSGDUpdate([step, velocity, rate, param], [step, velocity, param])


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay * param` to the gradient, for the optimizer that comes after it."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self.weight_decay = weight_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        one = self._constant(param_init_net, "ONE", 1)
        decay = self._constant(param_init_net, "wd", self.weight_decay)
        net.WeightedSum([param_info.grad, one, param_info.blob, decay], param_info.grad)


def _floats(**arguments: float) -> dict[str, float]:
    """Convert arguments to floats, since an int would travel in another field of the Argument."""
    return {name: float(value) for name, value in arguments.items()}
