"""Writes digits.onnx: an untrained classifier of 28×28 images."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(512, 10)),
)
torch.onnx.export(
    model.eval(),
    (torch.zeros(2, 1, 28, 28),),
    "digits.onnx",
    input_names=["x"],
    output_names=["scores"],
    dynamic_shapes=[{0: "batch"}],
    optimize=False,
)
