"""Small models of well-known kinds, as ONNX Runtime's optimiser and quantiser leave them."""

import functools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import outboard as ob
from support import servers
from support.onnx_models import normal

torch, transformers = map(servers.need_module, ("torch", "transformers"))
runtime = servers.need_module("onnxruntime")
quantization = servers.need_module("onnxruntime.quantization")
optimizer = servers.need_module("onnxruntime.transformers.optimizer")

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = np.random.default_rng(0).integers(0, 50, (2, 6))
TEXT = {"input_ids": IDS, "attention_mask": np.int64([[1] * 6, [1] * 4 + [0] * 2])}
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
    "initializer_range": 0.2,
    "attn_implementation": "eager",
    "use_cache": False,
}
# Each kind has its inputs, its class in transformers and the settings of that.
KINDS = {
    "bert": (TEXT | {"token_type_ids": IDS % 2}, "BertModel", SIZES | {"intermediate_size": 48}),
    "gpt2": (TEXT, "GPT2Model", SIZES),
    "llama": (TEXT, "LlamaModel", SIZES | {"intermediate_size": 48, "num_key_value_heads": 1}),
    "resnet": (
        {"pixel_values": normal(2, 3, 32, 32)},
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
    ),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *inputs):
        return self.inner(**dict(zip(self.names, inputs, strict=True)))[0]


def export(path, inputs, name, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    module = kind(kind.config_class(**settings))
    for parameter in module.parameters():  # Otherwise biases would be 0, and scales 1.
        parameter.data += 0.1 * torch.randn_like(parameter)
    torch.onnx.export(
        FirstOutput(module, list(inputs)).eval(),
        tuple(map(torch.tensor, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=["y"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in inputs.keys() - {"pixel_values"}},
        opset_version=17,
        dynamo=False,
    )


def session(path, level="DISABLE_ALL", saving_to=""):
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, f"ORT_{level}")
    options.optimized_model_filepath = str(saving_to)
    return runtime.InferenceSession(path, options)


class Calibration:
    def __init__(self, inputs):
        self.get_next = functools.partial(next, iter([inputs]), None)


def apply_tool(tool, kind, source, target):
    # ONNX Runtime saturates sums with signed weights on some CPUs.
    unsigned = quantization.QuantType.QUInt8
    if tool == "extended":
        session(source, "ENABLE_EXTENDED", target)
    elif tool in ("fused", "halved"):
        model = optimizer.optimize_model(str(source), kind.replace("llama", "gpt2"), 2, 32, None, 1)
        if tool == "halved":
            model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(target))
    elif tool == "dynamic":
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, target, weight_type=unsigned, extra_options=options)
    else:
        quantization.quantize_static(
            *(source, target, Calibration(KINDS[kind][0]), quantization.QuantFormat[tool]),
            activation_type=unsigned,
            weight_type=unsigned,
        )


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    """Takes a kind of model and the tools to apply in turn, with spaces between them."""
    folder = tmp_path_factory.mktemp("tools")

    @functools.cache
    def file_of(recipe):
        (kind, *tools), path = recipe.split(), folder / f"{recipe}.onnx"
        if tools:
            apply_tool(tools[-1], kind, file_of(recipe.rpartition(" ")[0]), path)
        else:
            export(path, *KINDS[kind])
        return path

    return file_of


def inputs_for(path):
    """The optimiser may have changed their dtype."""
    given = KINDS[path.stem.split()[0]][0]
    return {
        port.name: given[port.name].astype("i4") if "int32" in port.type else given[port.name]
        for port in session(path).get_inputs()
    }


def error_of(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


# Each recipe must bring in these operators.
FLOAT = {
    "bert extended": "FusedMatMul BiasGelu",
    "bert fused": "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu",
    "gpt2 fused": "SkipLayerNormalization FastGelu",
    "llama extended": "SimplifiedLayerNormalization QuickGelu",
    "llama fused": "SkipSimplifiedLayerNormalization",
    "resnet extended": "FusedConv",
}
ROUNDED = {
    "bert fused halved": "EmbedLayerNormalization Attention",
    "llama fused halved": "SkipSimplifiedLayerNormalization",
    "bert dynamic extended": "MatMulIntegerToFloat DynamicQuantizeMatMul Gelu",
    "bert fused dynamic": "QEmbedLayerNormalization QAttention",
    "gpt2 QOperator": "QGemm QLinearAdd QLinearMul QLinearSoftmax",
    "llama QOperator": "QLinearConcat QLinearSigmoid",
    "resnet QOperator": "QLinearAdd QLinearGlobalAveragePool QGemm",
    "resnet QDQ extended": "QLinearAdd QGemm",
}


@pytest.mark.parametrize("recipe", FLOAT | ROUNDED)
def test_the_result_is_that_of_onnx_runtime(ws, file_of, recipe):
    path = file_of(recipe)
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert set((FLOAT | ROUNDED)[recipe].split()) <= operators
    inputs = inputs_for(path)
    ours, (theirs,) = ws.load_onnx(path, name="m")(**inputs)["y"], session(path).run(None, inputs)
    # One number that lies between two steps and is rounded the other way moves all after it.
    assert error_of(ours, theirs) < (1e-5 if recipe in FLOAT else 1e-2)


def trained(ws, path):
    """Return the model after a step of gradient descent, and its result."""
    model, inputs = ws.load_onnx(path, name="m", replace=True), inputs_for(path)

    def step():
        y = model(**inputs)["y"]
        gradients = ob.grad((y * normal(*y.shape)).mean(), [ws[w] for w in model.parameters])
        for name, gradient in zip(model.parameters, gradients, strict=True):
            ws[name] = ws[name] - gradient

    ws.function(step)()
    return model, model(**inputs)["y"]


@pytest.mark.parametrize("recipe", FLOAT)
def test_an_optimised_model_trains_as_the_original_does(cpu_ws, file_of, tmp_path, recipe):
    path, original = file_of(recipe), file_of(recipe.split()[0])
    _, expected = trained(cpu_ws, original)
    model, y = trained(cpu_ws, path)
    assert error_of(y, expected) < 1e-4
    assert error_of(y, session(path).run(None, inputs_for(path))[0]) > 1e-2
    model.export(tmp_path / "trained.onnx")
    (exported,) = session(tmp_path / "trained.onnx").run(None, inputs_for(path))
    assert_allclose(exported, y, atol=1e-4)
