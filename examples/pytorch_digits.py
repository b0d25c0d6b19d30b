"""Train an ordinary PyTorch image classifier on the box, with scikit-learn's handwritten digits.

Only the three marked lines differ from a program for the CPU. It uses the server to which you are
logged in, or else starts a private one.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import outboard.torch  # 1. This registers the device.

DEVICE = "outboard"  # 2. This names it.
EPOCHS, BATCH = 8, 64


def loaders() -> tuple[DataLoader, DataLoader]:
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, torch.tensor(digits.target), test_size=0.25, random_state=0, stratify=digits.target
    )
    return (
        DataLoader(TensorDataset(train_images, train_labels), BATCH, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(test_images, test_labels), 150),
    )


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    with torch.no_grad():
        hits = sum((model(x.to(DEVICE)).argmax(1) == y.to(DEVICE)).sum() for x, y in loader)
    return int(hits) / len(loader.dataset)


def main() -> None:
    torch.manual_seed(0)
    training, held_out = loaders()
    head = nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)
    model = nn.Sequential(block(1, 16), block(16, 32), *head).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(training))

    @outboard.torch.function  # 3. This is optional, and makes each step one message.
    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for images, labels in training:
            loss = step(images.to(DEVICE), labels.to(DEVICE))
            scheduler.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    print(f"held-out accuracy: {accuracy(model, held_out):.1%} of {len(held_out.dataset)} digits")


if __name__ == "__main__":
    main()
