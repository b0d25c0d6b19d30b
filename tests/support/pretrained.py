"""Published models, exported by PyTorch once and then kept under build/."""

import functools
import shutil
from collections.abc import Callable
from typing import NamedTuple

import filelock
import numpy as np

from support.servers import ROOT

CACHE = ROOT / "build" / "models"


def only_if_named(folder, config, items):
    """Deselects the tests in a folder, unless pytest's command line names it."""
    named = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    if not any(path.resolve().is_relative_to(folder.resolve()) for path in named):
        config.hook.pytest_deselected(items=[i for i in items if i.path.is_relative_to(folder)])
        items[:] = [item for item in items if not item.path.is_relative_to(folder)]


def images(batch, side):
    pixels = np.random.default_rng(batch).standard_normal((batch, 3, side, side), np.float32)
    return {"pixel_values": pixels}


def tokens(batch, length, *, types=True):
    """The last row is padded."""
    ids = np.random.default_rng(length).integers(1000, 20_000, (batch, length))
    mask = np.ones_like(ids)
    mask[-1, -2:] = 0
    segments = {"token_type_ids": np.zeros_like(ids)} if types else {}
    return {"input_ids": ids, "attention_mask": mask, **segments}


class Pretrained(NamedTuple):
    repository: str
    kind: str | None  # its class in transformers, or None if it is published as ONNX
    outputs: tuple[str, ...]
    make_inputs: Callable
    sizes: tuple[tuple[int, int], ...]  # two to test at; the first is also the export's example
    dynamic_axes: tuple[int, ...]


TEXT = ((2, 9), (1, 24))
MODELS = {
    "minilm": Pretrained("Xenova/all-MiniLM-L6-v2", None, ("last_hidden_state",), tokens, TEXT, ()),
    "resnet": Pretrained(
        "microsoft/resnet-50", "AutoModelForImageClassification", ("logits",),
        images, ((2, 224), (1, 160)), (0, 2, 3),
    ),
    "bert": Pretrained(
        "google-bert/bert-base-uncased", "AutoModel", ("last_hidden_state", "pooler_output"),
        tokens, TEXT, (0, 1),
    ),
    "gpt2": Pretrained(
        "distilbert/distilgpt2", "AutoModelForCausalLM", ("logits",),
        functools.partial(tokens, types=False), TEXT, (0, 1),
    ),
    "vit": Pretrained(
        "google/vit-base-patch16-224", "AutoModelForImageClassification", ("logits",),
        images, ((2, 224), (1, 224)), (0,),
    ),
}  # fmt: skip


def in_pytorch(name):
    import transformers

    module = getattr(transformers, MODELS[name].kind).from_pretrained(MODELS[name].repository)
    module.config.use_cache = False
    return module.eval()


def onnx_file(name, *, optimize=True):
    """Without `optimize`, the exporter leaves each weight as PyTorch has it, under its name."""
    model = MODELS[name]
    if model.kind is None:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(model.repository, "onnx/model.onnx")
    folder = CACHE / (name if optimize else f"{name}-unoptimized")
    with filelock.FileLock(folder.with_suffix(".lock")):  # Two stages of CI may want it at once.
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _export(name, partial / f"{name}.onnx", optimize)
            partial.rename(folder)
    return folder / f"{name}.onnx"


def _export(name, path, optimize):
    import torch

    model = MODELS[name]
    example = {key: torch.tensor(x) for key, x in model.make_inputs(*model.sizes[0]).items()}
    axes = dict.fromkeys(model.dynamic_axes, torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        in_pytorch(name),
        (),
        path,
        kwargs=example,
        output_names=model.outputs,
        dynamic_shapes=dict.fromkeys(example, axes),
        optimize=optimize,
        verbose=False,
    )


def in_onnx_runtime(path):
    """A function like one of our models."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_same_outputs(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=1e-3, strict=True)
