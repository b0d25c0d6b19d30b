"""Building nets, which needs no server."""

import copy
import threading

import numpy as np
import pytest
from google.protobuf import text_format

import outboard as ob
from outboard.caffe2 import caffe2_pb2, core, scope, utils


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, "i: 1"),
        (np.int8(-3), "i: -3"),
        (0.5, "f: 0.5"),
        (np.float32(2), "f: 2.0"),
        ("NHWC", 's: "NHWC"'),
        (core.BlobReference("w"), 's: "w"'),
        ((1, True), "ints: [1, 1]"),
        ([1, 0.5], "floats: [1, 0.5]"),
        (np.eye(2), "floats: [1, 0, 0, 1]"),
        (np.array([True, False]), "ints: [1, 0]"),
        (["a", b"b"], 'strings: ["a", "b"]'),
        (caffe2_pb2.NetDef(name="inner"), 'n { name: "inner" }'),
        ([], ""),
    ],
)
def test_arguments_take_the_field_of_their_type(value, expected):
    assert utils.MakeArgument("a", value) == text_format.Parse(
        f'name: "a" {expected}', caffe2_pb2.Argument()
    )


@pytest.mark.parametrize("value", [[1, "a"], [[1, 2]], object(), 1j, 2**70])
def test_an_argument_that_caffe2_cannot_hold_is_refused(value):
    with pytest.raises(ob.InvalidArgumentError, match="'axes' cannot be"):
        core.CreateOperator("Transpose", "x", "y", axes=value)


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "f2", "f4", "f8"])
@pytest.mark.parametrize("values", [[[0, 1.5], [100, 7]], [], 3])
def test_tensor_messages_keep_dtype_shape_and_values(values, dtype):
    array = np.array(values).astype(dtype)
    back = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(array))
    np.testing.assert_array_equal(back, array, strict=True)


def test_the_binary_format_has_caffe2s_field_numbers():
    argument = b"\x0a\x01k\x18\x07"
    op = b"\x0a\x01x\x12\x01y\x22\x04Relu\x2a\x05" + argument + b"\x32\x02\x08\x01"
    serialized = b"\x0a\x01n\x12" + bytes([len(op)]) + op + b"\x3a\x01x\x42\x01y"
    text = """
        name: "n" external_input: "x" external_output: "y"
        op { input: "x" output: "y" type: "Relu" arg { name: "k" i: 7 }
             device_option { device_type: 1 } }
    """
    net = utils.TryReadProtoWithClass(caffe2_pb2.NetDef, serialized)
    assert net == utils.TryReadProtoWithClass(caffe2_pb2.NetDef, text.encode())
    assert net.SerializeToString() == serialized
    assert net.op[0].device_option.device_type == caffe2_pb2.CUDA


@pytest.mark.parametrize("content", ["op { colour: 1 }", b"op { colour: 1 }", b"\xff\xff\xff"])
def test_what_is_not_a_net_is_refused(content):
    with pytest.raises(ob.InvalidArgumentError, match="NetDef"):
        utils.TryReadProtoWithClass(caffe2_pb2.NetDef, content)


def test_name_scopes_apply_to_strings_and_not_to_references():
    net = core.Net("scoped")
    with core.NameScope("a"), core.NameScope("b"):
        y = net.Add(["x", core.BlobReference("w")], "y")
        with core.NameScope("c", reset=True):
            y.Relu([], "z")
    assert [(op.input, op.output) for op in net.Proto().op] == [
        (["a/b/x", "w"], ["a/b/y"]),
        (["a/b/y"], ["c/z"]),
    ]
    assert net.Proto().external_input == ["a/b/x", "w"]
    assert (y.GetNameScope(), y.GetUnscopedName()) == ("a/b/", "y")


def test_scopes_belong_to_one_thread():
    seen = []
    with core.NameScope("a"), core.DeviceScope(core.DeviceOption(caffe2_pb2.CUDA, 1)):
        assert core.CreateOperator("Relu", "x", "y").device_option.device_id == 1
        thread = threading.Thread(
            target=lambda: seen.extend([scope.CurrentNameScope(), scope.CurrentDeviceScope()])
        )
        thread.start()
        thread.join()
    assert seen == ["", None]
    assert not core.CreateOperator("Relu", "x", "y").HasField("device_option")


def test_a_reference_stands_for_its_name():
    blob = core.BlobReference("w")
    assert {blob: 1}["w"] == {"w": 1}[blob] == 1
    assert ("old_" + blob + "_grad", copy.deepcopy(blob)) == ("old_w_grad", "w")
    assert blob != 3
    with pytest.raises(AttributeError, match="belongs to no net"):
        blob.Relu()


def test_automatic_names_are_unique():
    first, second = core.Net("twin"), core.Net("twin")
    assert first.Name() != second.Name()
    names = [first.Relu("x"), first.Relu("x"), *first.Split("x", 2), first.NextName()]
    names += [first.NextName(), first.NextBlob("x"), first.NextBlob("x"), "x"]
    assert len(set(names)) == len(names)


def test_a_net_sees_changes_to_its_proto():
    net = core.Net("edited")
    assert not net.BlobIsDefined("y")
    net.Proto().op.append(core.CreateOperator("Relu", "x", "y"))
    assert net.BlobIsDefined("y")
    with pytest.raises(ob.GraphError, match="has no blob 'z'"):
        net.AddExternalOutput("z")


def test_a_clone_is_renamed_and_independent():
    net = core.Net("original")
    net.AddExternalOutput(net.Relu("x", "h").Tanh([], "y"))
    clone = net.Clone("clone", {"x": "input", "y": "output"})
    clone.Sin("output", "more")
    assert (clone.external_inputs, clone.external_outputs) == (["input"], ["output"])
    assert [op.output for op in net.Proto().op] == [["h"], ["y"]]
    assert [op.type for op in net.Clone("part", op_id_mask=[1]).Proto().op] == ["Tanh"]
