"""Train a Caffe2 model on scikit-learn's handwritten digits, then fuse it for inference.

Only the import differs from a script for Caffe2 itself. It uses the server at OUTBOARD_ADDRESS, or
else starts a private one.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from outboard.caffe2 import brew, core, model_helper, optimizer, transformations, workspace

STEPS, BATCH = 200, 64


def add_scores(model: model_helper.ModelHelper, is_test: bool) -> core.BlobReference:
    x = "images"
    for layer, channels in enumerate([(1, 16), (16, 32)]):
        x = brew.conv(model, x, f"conv{layer}", *channels, kernel=3, pad=1)
        x = brew.spatial_bn(model, x, f"norm{layer}", channels[1], is_test=is_test)
        x = brew.relu(model, x, x)
    x = brew.max_pool(model, x, "pool", kernel=2, stride=2)
    return brew.fc(model, x, "scores", 32 * 4 * 4, 10)


def train(images: np.ndarray, labels: np.ndarray) -> None:
    model = model_helper.ModelHelper("train")
    scores = add_scores(model, is_test=False)
    _, loss = model.SoftmaxWithLoss([scores, "labels"], ["probabilities", "loss"])
    model.AddGradientOperators([loss])
    optimizer.add_weight_decay(model, 1e-4)
    optimizer.build_sgd(model, 0.02, momentum=0.9, policy="step", stepsize=80, gamma=0.3)

    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    rng = np.random.default_rng(0)
    for step in range(1, STEPS + 1):
        rows = rng.choice(len(images), BATCH, replace=False)
        workspace.FeedBlob("images", images[rows])
        workspace.FeedBlob("labels", labels[rows])
        workspace.RunNet(model.net)
        if step % 50 == 0:
            print(f"step {step}: loss {workspace.FetchBlob(loss):.4f}")


def predict(images: np.ndarray) -> np.ndarray:
    model = model_helper.ModelHelper("predict", init_params=False)
    scores = add_scores(model, is_test=True)
    transformations.Transformer().FuseConvBN(model.net)
    print("fused net:", *(op.type for op in model.Proto().op))
    workspace.FeedBlob("images", images)
    workspace.RunNetOnce(model.net)
    return workspace.FetchBlob(scores).argmax(axis=1)


def main() -> None:
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels.astype(np.int32), test_size=0.25, random_state=0, stratify=labels
    )
    train(train_images, train_labels)
    accuracy = np.mean(predict(test_images) == test_labels)
    print(f"held-out accuracy: {accuracy:.1%} of {len(test_labels)} digits")


if __name__ == "__main__":
    main()
