"""Train a small convolutional net on scikit-learn's handwritten digits.

It uses the server at OUTBOARD_ADDRESS, or else starts a private one.
"""

import os
import secrets
from collections.abc import Iterator

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import outboard as ob

STEPS, BATCH = 900, 64
SHAPES = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32 * 4 * 4)}


def train(ws: ob.Workspace, images: np.ndarray, labels: np.ndarray) -> ob.Function:
    """Gives a function from images to digits."""
    rng = np.random.default_rng(0)
    initial = {}
    for layer, shape in SHAPES.items():
        initial[f"{layer}.weight"] = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        initial[f"{layer}.bias"] = np.zeros(shape[0])
    for name, value in initial.items():
        ws.feed(name, value.astype(np.float32))
        ws.feed(f"{name}.velocity", np.zeros(value.shape, np.float32))

    def scores(x: ob.Tensor) -> ob.Tensor:
        x = ob.relu(ob.conv(x, ws["conv1.weight"], ws["conv1.bias"], padding=1))
        x = ob.relu(ob.conv(x, ws["conv2.weight"], ws["conv2.bias"], padding=1))
        x = ob.max_pool(x, 2).reshape(len(x), -1)
        return x @ ws["dense.weight"].T + ws["dense.bias"]

    @ws.function
    def step(x: ob.Tensor, y: ob.Tensor, rate: float) -> ob.Tensor:
        loss = ob.cross_entropy(scores(x), y)
        for name, gradient in ob.grad(loss, {name: ws[name] for name in initial}).items():
            ws[f"{name}.velocity"] = 0.9 * ws[f"{name}.velocity"] + gradient
            ws[name] = ws[name] - rate * ws[f"{name}.velocity"]
        return loss

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        for done in range(STEPS):
            rows = rng.choice(len(images), BATCH, replace=False)
            yield images[rows], labels[rows], 0.05 * (1 - done / STEPS)

    losses = list(track(step.map(batches()), "Training", total=STEPS))
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.4f} at last")
    return ws.function(lambda x: scores(x).argmax(axis=1))


def main() -> None:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    with ob.connect() if os.environ.get("OUTBOARD_ADDRESS") else ob.embedded() as client:
        ws = client.workspace(f"digits-{secrets.token_hex(4)}")  # clear of anyone else's work
        try:
            predict = train(ws, train_images, train_labels)
            accuracy = np.mean(predict(test_images) == test_labels)
        finally:
            client.delete_workspace(ws.name)
        print(f"held-out accuracy: {accuracy:.1%} of {len(test_labels)} digits")
        print(f"device: {client.device} ({client.device_description})")


if __name__ == "__main__":
    main()
