"""Time a training script alone and under `paddle-gradcheck script`.

    python benchmarks/script_overhead.py

The script is this file with `--train`: a Llama-style model with three custom functions.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(unit := x * scale, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx, dy):
        unit, scale, weight = ctx.saved_tensors
        d = dy * weight
        return scale * (d - unit * (d * unit).mean(-1, keepdim=True)), (dy * unit).sum((0, 1))


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return functional.silu(gate) * up

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        s = gate.sigmoid()
        return dy * up * s * (1 + gate * (1 - s)), dy * gate * s


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, labels):
        ctx.save_for_backward(logs := scores.log_softmax(-1), labels)
        return -logs.gather(-1, labels[..., None]).mean()

    @staticmethod
    def backward(ctx, dy):
        logs, labels = ctx.saved_tensors
        excess = logs.exp().scatter_add_(-1, labels[..., None], -torch.ones_like(logs[..., :1]))
        return excess * (dy / labels.numel()), None


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        heads = self.qkv(RMSNorm.apply(x, self.before)).unflatten(-1, (-1, 64)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(SwiGLU.apply(*self.up(RMSNorm.apply(x, self.between)).chunk(2, -1)))


def train(args):
    torch.manual_seed(0)
    blocks = (Block(args.width) for _ in range(args.layers))
    model = nn.Sequential(
        nn.Embedding(args.tokens, args.width), *blocks, nn.Linear(args.width, args.tokens)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for _ in range(args.steps):
        text = torch.randint(args.tokens, (args.batch, args.length + 1))
        optimizer.zero_grad()
        CrossEntropy.apply(model(text[:, :-1]), text[:, 1:]).backward()
        optimizer.step()


def seconds(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"steps": 200, "layers": 6, "width": 384, "batch": 4, "length": 128, "tokens": 2048}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--train", action="store_true", help="be the script")
    if (args := parser.parse_args()).train:
        return train(args)
    words = "--train", *sys.argv[1:]
    alone = seconds(sys.executable, __file__, *words)
    program = Path(sys.executable).with_name("paddle-gradcheck")
    watched = seconds(program, "script", __file__, "--", *words)
    print(f"alone {alone:.1f} s, under the command {watched:.1f} s: {watched / alone:.3f} times")
    return None


if __name__ == "__main__":
    main()
