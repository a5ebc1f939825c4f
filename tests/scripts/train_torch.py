"""Trains with three custom functions. The first argument names the one to get wrong."""

import hashlib
import sys

import torch
from torch import nn

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return gate * gate.sigmoid() * up

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        s = gate.sigmoid()
        slope = s if FAULT == "SwiGLU" else s * (1 + gate * (1 - s))
        return dy * up * slope, dy * gate * s


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(x, weight, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, weight, ctx.eps = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        r = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
        d = dy if FAULT == "RMSNorm" else dy * weight  # the same while the weight is all ones
        return r * (d - x * r**2 * (d * x).mean(-1, keepdim=True)), (dy * x * r).sum(0), None


@torch.library.custom_op("training::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (x / cap).tanh()


def save_soft_cap(ctx, inputs, output):
    ctx.save_for_backward(output / inputs[1])


def soft_cap_backward(ctx, dy):
    dx = dy * (1 - ctx.saved_tensors[0] ** 2)
    if FAULT == "soft_cap":  # only the last batch has a remainder
        dx[len(dx) // 4 * 4 :] = 0
    return dx, None


soft_cap.register_autograd(soft_cap_backward, setup_context=save_soft_cap)
swiglu = SwiGLU.apply


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))
        self.up, self.down = nn.Linear(8, 24), nn.Linear(12, 8)
        self.rest = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(8))

    def forward(self, x):
        h = self.up(RMSNorm.apply(x, self.weight, 1e-6))
        return x + self.rest(self.down(swiglu(*h.chunk(2, -1))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(5, 8), nn.Linear(8, 3)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return soft_cap(self.head(self.blocks(self.embed(x))), 2.0)


torch.manual_seed(0)
model, data, labels = Model(), torch.randn(22, 5), torch.randint(3, (22,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, rows in enumerate(2 * torch.randperm(22).split(8)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(data[rows]), labels[rows]).backward()
    optimizer.step()
    print("step", step)
state = *model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()
print("state", hashlib.sha256(b"".join(x.numpy().tobytes() for x in state)).hexdigest())
