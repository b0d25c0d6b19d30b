"""Small ONNX files, written in onnx's text format."""

import numpy as np
import onnx
import onnx.parser


def parse(text, opset=21, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def save(model, path, *, external=False):
    """With `external`, every tensor's data goes to PATH.data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)  # onnx would append to it
    options = {"location": data.name, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=external, **options)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(seed=0):
    """y = tanh(x @ w + b), whose w is large enough to be taken out of the proto."""
    return parse(
        """dense (float[batch, 64] x) => (float[batch, 32] y) {
            product = MatMul(x, w)
            sum = Add(product, b)
            y = Tanh(sum)
        }""",
        w=normal(64, 32, seed=seed) / 8,
        b=normal(32, seed=seed + 1),
    )


def dense_output(x, seed=0):
    return np.tanh(x @ normal(64, 32, seed=seed) / 8 + normal(32, seed=seed + 1))
