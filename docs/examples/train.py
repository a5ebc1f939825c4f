"""Trains well enough, though one of its two hand-written derivatives is wrong."""

import torch
from torch import nn


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return dy * x.sigmoid() * (1 + x * (-x).sigmoid())


class Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(-1, keepdim=True)

    @staticmethod
    def backward(ctx, dy):
        return dy  # the mean's share is missing


class Layer(nn.Linear):
    def forward(self, x):
        return Swish.apply(Center.apply(super().forward(x)))


torch.manual_seed(0)
model = nn.Sequential(Layer(16, 256), Layer(256, 256), nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for x in torch.randn(1000, 16).split(64):
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
