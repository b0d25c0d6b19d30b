"""ResNet-50: that of transformers in PyTorch and in ONNX, and one of `ob.nn` layers to train."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import outboard as ob
from benchmarks.models.model import Batch, ExportedModel, feed_weights
from benchmarks.sizes import Sizes


class ResNet(ExportedModel):
    name, classes, learning_rate = "ResNet-50", 1000, 0.002

    def __init__(self, sizes: Sizes, onnx_file: Callable[[], str]) -> None:
        super().__init__(onnx_file)
        self.batch_size, self._side = sizes.resnet_batch, sizes.image_side
        self._config = transformers.ResNetConfig(
            embedding_size=sizes.resnet_width,
            hidden_sizes=[4 * sizes.resnet_width << i for i in range(len(sizes.resnet_depths))],
            depths=list(sizes.resnet_depths),
            num_labels=self.classes,
        )

    def in_pytorch(self) -> torch.nn.Module:
        module = _TorchResNet(self._config)
        for name, layer in module.named_modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                _as_if_trained(layer, ends_branch=name.endswith("layer.2.normalization"))
        return module

    def in_outboard(self, ws: ob.Workspace) -> ob.nn.Module:
        feed_weights(ws, self.module.net)
        return _ResNet(ws, self._config)

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        return (random.standard_normal((count, 3, self._side, self._side), np.float32),)

    @property
    def exported_module(self) -> torch.nn.Module:
        return self.module

    def export(self, path: str) -> None:
        """With the exporter's defaults, which fold batch norm into the convolutions."""
        example = tuple(map(torch.from_numpy, self.inference_batches()[0]))
        torch.onnx.export(self.module.eval(), example, path, verbose=False)


class ResNetOnBytes(ResNet):
    """Its images travel as uint8, a quarter of the bytes, and are scaled on the device."""

    name = "ResNet-50 (uint8)"

    def inputs(self, random: np.random.Generator, count: int) -> Batch:
        return (random.integers(256, size=(count, 3, self._side, self._side), dtype=np.uint8),)


def _scaled(pixels: Any) -> Any:
    """Evenly drawn bytes then have a mean of 0 and a variance of 1, as the float images do."""
    return (pixels - 127.5) / 73.9


def _as_if_trained(norm: torch.nn.BatchNorm2d, ends_branch: bool) -> None:
    """No zeros or ones for an exporter to drop, and branches so weak that the sums stay small."""
    scale = 0.2 if ends_branch else 1.0
    torch.nn.init.uniform_(norm.weight, 0.75 * scale, 1.25 * scale)
    torch.nn.init.normal_(norm.bias, std=0.1)
    torch.nn.init.normal_(norm.running_mean, std=0.1)
    torch.nn.init.uniform_(norm.running_var, 0.75, 1.25)


class _TorchResNet(torch.nn.Module):
    def __init__(self, config: transformers.ResNetConfig) -> None:
        super().__init__()
        self.net = transformers.ResNetForImageClassification(config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype == torch.uint8:
            images = _scaled(images.float())
        return self.net(images).logits


class _ResNet(ob.nn.Module):
    def __init__(self, ws: ob.Workspace, config: transformers.ResNetConfig) -> None:
        channels = config.embedding_size
        self.stem = _NormalizedConv(ws, "resnet.embedder.embedder", 3, channels, 7, stride=2)
        self.blocks = []
        for stage, (depth, width) in enumerate(
            zip(config.depths, config.hidden_sizes, strict=True)
        ):
            for index in range(depth):
                name = f"resnet.encoder.stages.{stage}.layers.{index}"
                stride = 2 if stage and not index else 1
                self.blocks.append(_Bottleneck(ws, name, channels, width, stride))
                channels = width
        self.classifier = ob.nn.Linear(ws, "classifier.1", channels, config.num_labels)

    def __call__(self, images: ob.Tensor) -> ob.Tensor:
        if images.dtype == np.uint8:
            images = _scaled(images.astype(np.float32))
        x = ob.max_pool(ob.relu(self.stem(images)), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return self.classifier(x.mean((2, 3)))


class _Bottleneck(ob.nn.Module):
    def __init__(self, ws: ob.Workspace, name: str, inputs: int, outputs: int, stride: int) -> None:
        narrow = outputs // 4
        self.reduce = _NormalizedConv(ws, f"{name}.layer.0", inputs, narrow, 1)
        self.spatial = _NormalizedConv(ws, f"{name}.layer.1", narrow, narrow, 3, stride)
        self.expand = _NormalizedConv(ws, f"{name}.layer.2", narrow, outputs, 1)
        self.shortcut = None
        if inputs != outputs:
            self.shortcut = _NormalizedConv(ws, f"{name}.shortcut", inputs, outputs, 1, stride)

    def __call__(self, x: ob.Tensor) -> ob.Tensor:
        branch = self.expand(ob.relu(self.spatial(ob.relu(self.reduce(x)))))
        return ob.relu(branch + (self.shortcut(x) if self.shortcut else x))


class _NormalizedConv(ob.nn.Module):
    def __init__(
        self, ws: ob.Workspace, name: str, inputs: int, outputs: int, size: int, stride: int = 1
    ) -> None:
        self.conv = ob.nn.Conv(
            ws, f"{name}.convolution", inputs, outputs, size, stride, size // 2, bias=False
        )
        self.norm = ob.nn.BatchNorm(ws, f"{name}.normalization", outputs)

    def __call__(self, x: ob.Tensor) -> ob.Tensor:
        return self.norm(self.conv(x), training=True)
