"""Trains with three custom functions. The first argument names the one to get wrong."""

import hashlib
import sys

import paddle
from paddle import nn
from paddle.autograd import PyLayer

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""


class SwiGLU(PyLayer):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return gate * gate.sigmoid() * up

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensor()
        s = gate.sigmoid()
        slope = s if FAULT == "SwiGLU" else s * (1 + gate * (1 - s))
        return dy * up * slope, dy * gate * s


class Scale(PyLayer):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensor()
        return dy * weight, (dy * x).mean(0) if FAULT == "Scale" else (dy * x).sum(0)


class SoftCap(PyLayer):
    @staticmethod
    def forward(ctx, x, cap):
        ctx.save_for_backward(y := (x / cap).tanh())
        return cap * y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensor()
        return dy * (1 - y * y) * (1.01 if FAULT == "SoftCap" and len(y) % 4 else 1)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([8], default_initializer=nn.initializer.Constant(1))
        self.up, self.down, self.drop = nn.Linear(8, 24), nn.Linear(12, 8), nn.Dropout(0.1)

    def forward(self, x):
        h = self.up(Scale.apply(x, self.weight))
        return x + self.drop(self.down(SwiGLU.apply(*h.chunk(2, -1))))


paddle.seed(0)
model = nn.Sequential(nn.Linear(5, 8), Block(), Block(), nn.Linear(8, 3))
data, labels = paddle.randn([22, 5]), paddle.randint(3, shape=[22])
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
for step, start in enumerate(2 * [0, 8, 16]):
    optimizer.clear_grad()
    scores = SoftCap.apply(model(data[start : start + 8]), cap=2.0)
    nn.functional.cross_entropy(scores, labels[start : start + 8]).backward()
    optimizer.step()
    print("step", step)
state = *model.parameters(), *(p.grad for p in model.parameters()), paddle.rand([4])
print("state", hashlib.sha256(b"".join(x.numpy().tobytes() for x in state)).hexdigest())
