"""An application that knows only Triton's client. It runs in an environment of its own.

With `check`, it tries health, metadata and errors. With MODEL and FOLDER, it sends each
FOLDER/N.npz as a request, from 32 threads at once, and writes its answer over it.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

CALLERS = 32
HEADERS = {"authorization": f"Bearer {os.environ['OUTBOARD_TOKEN']}"}

client = triton.InferenceServerClient(os.environ["OUTBOARD_ADDRESS"])


def tensor(name, array):
    described = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return described.set_data_from_numpy(array)


def refusal(inputs, model="ada/served/dense", headers=HEADERS, **options):
    try:
        client.infer(model, inputs, headers=headers, **options)
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")
    raise AssertionError("the request was answered")


def check():
    # Outboard's own stubs of the same messages can live in this process too.
    sys.path.append(str(Path(__file__).parents[2] / "protocol"))
    import outboard_protocol.kserve.inference_pb2  # noqa: F401

    model, x = "ada/served/dense", np.ones((2, 64), np.float32)
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata(HEADERS).name == "outboard"
    assert client.is_model_ready(model, headers=HEADERS)
    assert not client.is_model_ready("ada/served/none", headers=HEADERS)
    metadata = client.get_model_metadata(model, headers=HEADERS, as_json=True)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": ["-1", "64"]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": ["-1", "32"]}]

    good, (version,) = [tensor("x", x)], metadata["versions"]
    answer = client.infer(
        model, good, version, request_id="7", headers=HEADERS, compression_algorithm="gzip"
    ).get_response()
    assert (answer.model_name, answer.model_version, answer.id) == (model, version, "7")
    for dtype in (np.float16, ml_dtypes.bfloat16, np.int8):
        for array in (np.array([1, -2], dtype), np.zeros(0, dtype)):
            name = f"ada/served/{array.dtype}"
            negated = client.infer(name, [tensor("x", array)], headers=HEADERS).as_numpy("output")
            np.testing.assert_array_equal(negated, -array, strict=True)

    assert refusal(good, headers={}) == "UNAUTHENTICATED"
    assert refusal(good, "ada/served/none") == refusal(good, "ada/none/dense") == "NOT_FOUND"
    assert refusal(good, model_version="1") == "NOT_FOUND"
    too_short = tensor("x", x).set_shape([3, 64])
    shared = triton.InferInput("x", x.shape, "FP32").set_shared_memory("region", x.nbytes)
    words = tensor("x", np.array([b"word"], object))
    for bad in (tensor("z", x), tensor("x", x.T), tensor("x", x > 0), too_short, shared, words):
        assert refusal([bad]) == "INVALID_ARGUMENT"
    for output in (triton.InferRequestedOutput("z"), triton.InferRequestedOutput("y", 3)):
        assert refusal(good, outputs=[output]) == "INVALID_ARGUMENT"
    assert refusal(good, sequence_id=1) == "INVALID_ARGUMENT"


def answer_all(model, folder):
    def answer(path):
        inputs = [tensor(name, array) for name, array in np.load(path).items()]
        result = client.infer(model, inputs, headers=HEADERS)
        np.savez(path, **{o.name: result.as_numpy(o.name) for o in result.get_response().outputs})

    with ThreadPoolExecutor(CALLERS) as pool:
        list(pool.map(answer, list(Path(folder).glob("*.npz"))))


if __name__ == "__main__":
    check() if sys.argv[1:] == ["check"] else answer_all(*sys.argv[1:])
