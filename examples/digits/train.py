"""Trains the demo's digit classifier and writes digits.onnx and digits.npz (held-out images).

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, CC BY 4.0), as shipped with scikit-learn. Needs the `bench` extra.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent


def block(inputs, outputs, size, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]


def main():
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    train, test = slice(300, None), slice(300)

    model = nn.Sequential(
        *block(1, 16, 3),
        *block(16, 32, 3),
        nn.MaxPool2d(2),
        *block(32, 32, 3, groups=32),
        *block(32, 64, 1),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 10),
    )
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(15):
        for x, y in zip(images[train].split(64), labels[train].split(64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()

    model = nn.Sequential(model, nn.Softmax(1)).eval()
    accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"held-out accuracy {accuracy:.3f}; the saved images show {labels[:16].tolist()}")
    torch.onnx.export(
        model,
        (images[:2],),
        HERE / "digits.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
    )
    np.savez_compressed(HERE / "digits.npz", image=images[:16].numpy())


if __name__ == "__main__":
    main()
