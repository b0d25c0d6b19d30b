"""The top level of `outboard` is its interface, and nothing else."""

import ast
import copy
import inspect
import pickle
import pkgutil
import traceback
import types

import pytest

import outboard as ob

# Programs rely on these. A new name need not be added until it is released.
NAMES = """
AuthenticationError AutogradError BlobNotFoundError CancelledError CheckError
CheckpointNotFoundError Client DataDependentError DeadlineError DeviceError Drawing DtypeError Error
Function FunctionNotFoundError GraphError GraphNotFoundError IndexOutOfRangeError InternalError
InvalidArgumentError Job JobNotFoundError LimitError Model ModelNotFoundError NotFoundError
OperatorInfo OutOfMemoryError PermissionDeniedError Profile ProtocolError QuotaError ResultLostError
RolledBackError ShapeError StaleGraphError Steps StorageError Tensor TensorNotFoundError TensorSpec
TracingError UnavailableError UnsupportedError Workspace WorkspaceNotFoundError abs absolute add all
any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort asarray astype
attention autocast avg_pool batch_norm bfloat16 binary_cross_entropy bitwise_and bitwise_or
bitwise_xor broadcast_to cbrt ceil check check_gradients clip concatenate cond connect conv
conv_transpose cos cosh cross_entropy cumprod cumsum diag diagonal divide dot einsum elu embedded
equal erf exp exp2 expand_dims expm1 eye find_nans flip floor floor_divide fmod full full_like gelu
grad greater greater_equal group_norm hypot index invert isclose isfinite isinf isnan layer_norm
leaky_relu left_shift less less_equal linspace log log10 log1p log2 log_softmax logaddexp
logical_and logical_not logical_or logical_xor logsumexp matmul max max_pool maximum mean median min
minimum mod moveaxis multiply nan_to_num negative no_grad nonzero norm not_equal one_hot ones
ones_like outer pad power prod quantile reciprocal relu remainder renorm repeat reshape right_shift
rint rms_norm roll round scatter sigmoid sign silu sin sinh softmax softplus sort split sqrt square
squeeze stack std stop_gradient subtract sum swapaxes take take_along_axis tan tanh tensordot tile
took_effect top_k trace transpose tril triu trunc unique var where while_loop zeros zeros_like
""".split()  # noqa: SIM905


def test_all_lists_every_visible_name_and_has_lost_none():
    visible = [name for name in dir(ob) if not name.startswith("_")]
    values = [name for name in visible if type(getattr(ob, name)) is not types.ModuleType]
    assert sorted(ob.__all__) == sorted([*values, "data", "durability", "nn", "optim", "random"])
    assert set(NAMES) <= set(values)


def test_only_public_modules_are_on_top():
    modules = {module.name for module in pkgutil.iter_modules(ob.__path__)}
    public = {
        "caffe2",
        "cli",
        "data",
        "durability",
        "nn",
        "onnx_backend",
        "optim",
        "random",
        "torch",
    }
    assert modules == public | {"__main__", "_src"}


def test_a_traceback_names_an_error_as_a_program_catches_it(ws):
    with pytest.raises(ob.ShapeError) as raised:
        ws.tensor([1.0, 2.0]) + ws.tensor([1.0, 2.0, 3.0])
    assert traceback.format_exception_only(raised.value)[0].startswith("outboard.ShapeError: ")


def test_a_tensor_has_each_method_that_type_checkers_are_told_of():
    declarations = ast.parse(inspect.getsource(ob.Tensor)).body[0].body[-1]
    declared = {node.name for node in declarations.body if isinstance(node, ast.FunctionDef)}
    for node in declarations.body:
        declared.update(target.id for target in getattr(node, "targets", ()))
    assert declared - set(vars(ob.Tensor)) == {"_method", "_unary", "_binary", "__hash__"}


def test_each_function_has_one_of_its_public_names():
    functions = [value for value in vars(ob).values() if inspect.isfunction(value)]
    assert [f for f in functions if getattr(ob, f.__qualname__, None) is not f] == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_what_refers_to_a_server_says_how_to_copy_it(ws, duplicate):
    layer = ob.nn.Linear(ws, "layer", 2, 2)
    for thing in (ws, layer, ob.optim.SGD(ws, layer.parameters, lr=0.1)):
        with pytest.raises(TypeError, match=r"use ws\.fork"):
            duplicate(thing)


def test_a_tensor_that_is_out_of_reach_can_still_be_shown(server):
    with ob.connect(server.address, server.token) as client:
        x = client.workspace("shown").tensor([1.0, 2.0])
        client.delete_workspace("shown")
        assert repr(x).startswith("<Tensor float32[2]: ")
    assert repr(x).startswith("<Tensor float32[2]: ")
