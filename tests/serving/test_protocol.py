"""KServe's protocol: what requests may hold, and what they are told."""

import collections

import grpc
import numpy as np
import pytest

import outboard as ob
from outboard_protocol import limits
from outboard_protocol.kserve import inference_pb2 as pb
from support.kserve import DTYPES, Application, arrays, request
from support.onnx_models import dense, dense_output, normal, parse, save

X = normal(3, 64)
FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64")},
}


@pytest.fixture(scope="module")
def models(ada, shop, tmp_path_factory):
    ws = ada.workspace("models")
    ws.share("shop", "call")
    ws.load_onnx(save(dense(), tmp_path_factory.mktemp("models") / "dense.onnx"))
    for name, dtype in DTYPES.items():
        ws.function(lambda x: ob.flip(x, 0)).save(name, np.zeros(2, dtype))
    return ws


def described(tensors):
    return [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]


def typed(model, datatype, shape, **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return pb.ModelInferRequest(model_name=f"ada/models/{model}", inputs=[tensor])


def raw(shape=(3, 64), datatype="FP32", data=None, name="x", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": shape, **fields.pop("tensor", {})}
    fields = {"inputs": [tensor], "raw_input_contents": data or [X.tobytes()], **fields}
    return pb.ModelInferRequest(model_name="ada/models/dense", **fields)


def test_a_model_answers_on_each_device(server, ws, tmp_path):
    ws.load_onnx(save(dense(), tmp_path / "dense.onnx"))
    with Application(server.address, server.token) as application:
        answer = application.send(request(f"{ws.name}/dense", {"x": X}, id="order 7"))
        assert answer.model_version == application.version(f"{ws.name}/dense")
    assert (answer.model_name, answer.id) == (f"{ws.name}/dense", "order 7")
    np.testing.assert_allclose(arrays(answer)["y"], dense_output(X), atol=1e-5)


def test_only_the_servers_health_needs_no_token(team, shop, models):
    with Application(team.address, None) as anyone:
        assert anyone.call("ServerLive").live
        assert anyone.call("ServerReady").ready
        for method in ("ServerMetadata", "ModelReady", "ModelMetadata", "ModelInfer"):
            with pytest.raises(grpc.RpcError) as raised:
                anyone.call(method)
            assert raised.value.code().name == "UNAUTHENTICATED"
            assert "authorization: Bearer TOKEN" in raised.value.details()
    assert shop.call("ServerMetadata").name == "outboard"
    assert shop.call("ModelReady", name="ada/models/dense").ready
    for name in ("ada/models/none", "ada/none/dense", "models/dense", "dense", ""):
        assert not shop.call("ModelReady", name=name).ready
    assert not shop.call("ModelReady", name="ada/models/dense", version="1").ready


def test_a_models_metadata_is_its_files(shop, models):
    metadata = shop.call("ModelMetadata", name="ada/models/dense")
    assert (metadata.name, metadata.platform) == ("ada/models/dense", "onnx_onnxv1")
    assert described(metadata.inputs) == [("x", "FP32", [-1, 64])]
    assert described(metadata.outputs) == [("y", "FP32", [-1, 32])]


@pytest.mark.parametrize("datatype", DTYPES)
def test_each_datatype_travels_raw_and_typed(shop, models, datatype):
    dtype = DTYPES[datatype]
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [0, -1.5]
    for x in (np.array([*ends, 1], dtype), np.zeros(0, dtype)):
        messages = [request(f"ada/models/{datatype}", {"x": x})]
        if datatype in FIELDS:
            messages += [typed(datatype, datatype, x.shape, **{FIELDS[datatype]: x.tolist()})]
        for message in messages:
            np.testing.assert_array_equal(
                arrays(shop.send(message))["output"], x[::-1], strict=True
            )


def test_any_byte_but_zero_is_true(shop, served):
    served.function(lambda x: x.astype(np.int32).sum()).save("count", np.zeros(2, bool))
    x = np.array([0, 1, 2, 255], np.uint8).view(bool)
    assert shop.infer(f"ada/{served.name}/count", x=x)["output"] == 3


SHARED = {"parameters": {"shared_memory_region": {"string_param": "r"}}}
INPUT = {"name": "x", "datatype": "FP32", "shape": [3, 64]}
BAD = {
    "there is no input 'z'; the inputs are 'x'": raw(name="z"),
    "lacks the input 'x'": raw(inputs=[], raw_input_contents=[]),
    "'x': it is given twice": raw(inputs=[INPUT] * 2, data=[X.tobytes()] * 2),
    "no output 'z'; the outputs are 'y'": raw(outputs=[{"name": "z"}]),
    "must have the shape [-1, 64], not [6, 32]": raw([6, 32]),
    "must have the shape [-1, 64], not [192]": raw([192]),
    "must be FP32, not INT32": raw(datatype="INT32"),
    "the datatype 'BYTES' is not": raw(datatype="BYTES"),
    "the datatype '' is not": raw(datatype=""),
    "FP32[3, 64] takes 768 bytes, and got 767": raw(data=[bytes(767)]),
    "takes 281,474,976,710,656 bytes, and got 768": raw([2**40, 64]),
    "more than 2**56 elements": raw([2**62, 2**62]),
    "negative extent": raw([-3, -64]),
    "rank 17": raw([1] * 17),
    "1 inputs, but 2 raw_input_contents": raw(data=[X.tobytes()] * 2),
    "cannot have contents": raw(tensor={"contents": {"fp32_contents": [1]}}),
    "takes 192 values, and got 0": raw(raw_input_contents=[]),
    "takes 64 values, and got 1": typed("dense", "FP32", [1, 64], fp32_contents=[1]),
    "belong in fp32_contents": typed("FP32", "FP32", [1], fp64_contents=[1]),
    "FP16 belong in raw_input_contents": typed("FP16", "FP16", [1], fp32_contents=[1]),
    "BF16 belong in raw_input_contents": typed("BF16", "BF16", [1]),
    "out of range for INT8": typed("INT8", "INT8", [1], int_contents=[128]),
    "out of range for UINT16": typed("UINT16", "UINT16", [1], uint_contents=[2**16]),
    "parameter 'shared_memory_region'": raw(tensor=SHARED),
    "parameter 'sequence_id'": raw(parameters={"sequence_id": {"int64_param": 1}}),
    "parameter 'classification'": raw(
        outputs=[{"name": "y", "parameters": {"classification": {"int64_param": 1}}}]
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_request_is_told_its_cause(shop, models, cause):
    status, text = shop.refusal(BAD[cause])
    assert status == "INVALID_ARGUMENT"
    assert cause in text


def test_a_hint_is_ignored_and_bytes_that_are_no_request_are_refused(shop, models):
    assert arrays(shop.send(raw(parameters={"priority": {"uint64_param": 1}})))
    send = shop.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    with pytest.raises(grpc.RpcError, match="malformed"):
        send(raw().SerializeToString()[:-1], 30, shop.metadata)


def test_a_functions_tensors_are_named_after_its_parameters_and_keys(shop, served):
    @served.function
    def score(batch, scale, mode):
        total = batch["a"] + batch["b"][0]
        return {"sum": total.sum() * scale, "parts": (total, total > 0), "mode": mode}

    a, b = normal(2, 3), normal(2, 3, seed=1)
    score.save("scores/v1", {"a": a, "b": [b]}, 2.0, "fast")
    name = f"ada/{served.name}/scores/v1"
    metadata = shop.call("ModelMetadata", name=name)
    assert described(metadata.inputs) == [
        ("batch.a", "FP32", [-1, -1]), ("batch.b.0", "FP32", [-1, -1]), ("scale", "FP64", []),
    ]  # fmt: skip
    assert sorted(described(metadata.outputs)) == [
        ("mode", "BYTES", []), ("parts.0", "FP32", [-1, -1]), ("parts.1", "BOOL", [-1, -1]),
        ("sum", "FP32", []),
    ]  # fmt: skip
    inputs = {"scale": np.array(3.0), "batch.b.0": b[:1], "batch.a": a[:1]}
    outputs = arrays(shop.send(request(name, inputs, ["sum", "parts.0"])))
    assert list(outputs) == ["sum", "parts.0"]
    np.testing.assert_allclose(outputs["sum"], 3 * (a + b)[0].sum(), rtol=1e-5, strict=True)
    np.testing.assert_array_equal(outputs["parts.0"], (a + b)[:1])


def test_a_function_that_read_a_shape_takes_only_that_shape(shop, served):
    served.function(lambda x: x.sum(0) / len(range(x.shape[0]))).save("mean", X)
    name = f"ada/{served.name}/mean"
    assert described(shop.call("ModelMetadata", name=name).inputs) == [("x", "FP32", [3, 64])]
    np.testing.assert_allclose(shop.infer(name, x=X)["output"], X.mean(0), atol=1e-6)
    status, text = shop.refusal(request(name, {"x": X[:2]}))
    assert status == "INVALID_ARGUMENT"
    assert "its number of rows was fixed when it was saved" in text


def test_a_function_may_give_a_length_that_depends_on_data(shop, served):
    served.function(lambda x: x[x > 0]).save("positive", X)
    name = f"ada/{served.name}/positive"
    assert [each.name for each in shop.call("ModelMetadata", name=name).outputs] == ["output"]
    np.testing.assert_array_equal(shop.infer(name, x=X)["output"], X[X > 0])


def test_a_function_may_call_a_model_take_gradients_draw_or_have_no_tensors(shop, served, tmp_path):
    model = served.load_onnx(save(dense(), tmp_path / "dense.onnx"))
    served.feed("b", X)
    served.function(lambda x: ob.grad(model(x)["y"].sum(), x)).save("slope", X[:1])
    served.function(lambda: (served["b"], ob.random.uniform((8,)))).save("draw")
    served.function(lambda: None).save("nothing")
    path = f"ada/{served.name}"
    expected = (1 - dense_output(X) ** 2) @ normal(64, 32).T / 8
    np.testing.assert_allclose(shop.infer(f"{path}/slope", x=X)["output"], expected, atol=1e-5)
    first, second = shop.infer(f"{path}/draw"), shop.infer(f"{path}/draw")
    np.testing.assert_array_equal(first["output.0"], X)
    assert not np.array_equal(first["output.1"], second["output.1"])
    assert shop.infer(f"{path}/nothing") == {}


def test_tensors_with_one_path_are_numbered(owner, served):
    served.function(lambda x: {"1": x[1], 1: -x["1"]}).save("f", {1: X, "1": X})
    outputs = owner.infer(f"{served.name}/f", **{"x.1": X, "x.1#2": 2 * X})
    np.testing.assert_equal(outputs, {"1": X, "1#2": -2 * X})


def test_named_tuples_keep_their_names_and_starred_arguments_are_numbered(owner, served):
    Pair = collections.namedtuple("Pair", "low high")
    served.function(lambda pair, *more: Pair(pair.low, pair.high + more[0])).save(
        "f", Pair(X, X), X
    )
    outputs = owner.infer(f"{served.name}/f", **{"pair.low": -X, "pair.high": X, "args[1]": X})
    np.testing.assert_equal(outputs, {"low": -X, "high": 2 * X})
    loaded = served.load_function("f")((-X, X), X)
    np.testing.assert_equal(loaded._asdict(), outputs)


def test_the_constants_in_a_result_are_outputs(shop, served):
    constants = {"count": 3, "limit": 0.1, "is_final": True, "sizes": [[1, 2]]}
    texts = {"unit": "°C", "ragged": [[1], [2, 3]], "none": None}
    served.function(lambda x: {**constants, "y": -x, **texts}).save("f", X)
    name = f"ada/{served.name}/f"
    answer = shop.send(request(name, {"x": X}))
    assert described(answer.outputs) == [
        ("count", "INT64", []), ("limit", "FP64", []), ("is_final", "BOOL", []),
        ("sizes", "INT64", [1, 2]), ("y", "FP32", [3, 64]), ("unit", "BYTES", []),
        ("ragged", "BYTES", []),
    ]  # fmt: skip
    assert answer.raw_output_contents[5:] == [b"\3\0\0\0\xc2\xb0C", b"\r\0\0\0[[1], [2, 3]]"]
    numbers = arrays(shop.send(request(name, {"x": X}, [*constants, "y"])))
    np.testing.assert_equal(numbers, {**constants, "y": -X})


def test_a_model_hides_a_function_of_its_name(owner, served, tmp_path):
    served.function(lambda x: -x).save("dense", X)
    served.load_onnx(save(dense(), tmp_path / "dense.onnx"))
    assert list(owner.infer(f"{served.name}/dense", x=X)) == ["y"]
    served.delete_model("dense")
    assert list(owner.infer(f"{served.name}/dense", x=X)) == ["output"]


def test_only_readers_may_replace_defaults(owner, shop, served, tmp_path):
    text = """m (float[n, 64] x, int64[1] axes, float[64, 32] w) => (float[a] y) {
        product = MatMul(x, w)
        y = ReduceSum <keepdims = 0> (product, axes)
    }"""
    w, other = normal(64, 32), normal(64, 32, seed=1)
    served.load_onnx(save(parse(text, axes=[1], w=w), tmp_path / "m.onnx"))
    name, axes = f"ada/{served.name}/m", np.array([0])
    for application, inputs, expected in [
        (shop, {}, (X @ w).sum(1)),
        (owner, {"axes": axes}, (X @ w).sum(0)),
        (owner, {"w": other, "axes": axes}, (X @ other).sum(0)),
    ]:
        answer = application.send(request(name, {**inputs, "x": X}))
        np.testing.assert_allclose(arrays(answer)["y"], expected, atol=1e-4)
        assert answer.model_version == shop.version(name)
    for default, value in {"w": other, "axes": axes}.items():
        text = shop.refusal(request(name, {"x": X, default: value}))[1]
        assert text == f"there is no input '{default}'; the inputs are 'x'"


def test_a_batch_of_images_fits_a_request_and_its_answer(shop, served):
    images = np.arange(32 * 3 * 224 * 224, dtype=np.float32).reshape(32, 3, 224, 224)
    served.function(lambda x: x.transpose(0, 2, 3, 1)).save("last", images[:1])
    answer = shop.infer(f"ada/{served.name}/last", x=images)["output"]
    assert np.array_equal(answer, images.transpose(0, 2, 3, 1))


def test_other_calls_keep_a_smaller_limit(shop):
    with pytest.raises(grpc.RpcError, match="a message may have only 4,194,304 bytes"):
        shop.call("ModelReady", name="m" * limits.MAX_MESSAGE_BYTES)
