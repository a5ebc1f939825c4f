"""One model, trained in several ways: variants.py WAY. Ranks split the data."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, way):
        a, b = (b, a) if way == "wrong-forward" else (a, b)
        ctx.save_for_backward(a, b)
        ctx.way = way
        return a.tanh() * b

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = dy * b * (1 - a.tanh() ** 2), dy * a.tanh()
        db = 0.999 * db if ctx.way == "wrong-backward" else db
        return (db, da, None) if ctx.way == "wrong-forward" else (da, db, None)


class Block(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.gate, self.up, self.way = nn.Linear(8, 8), nn.Linear(8, 8), way

    def forward(self, x):
        a, b = self.gate(x), self.up(x)
        return (
            Gate.apply(a, b, self.way)
            if "fused" in self.way or "wrong" in self.way
            else a.tanh() * b
        )


class Model(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(20, 8), Block(way), nn.Linear(8, 20)

    def forward(self, ids):
        return self.head(self.block(self.embed(ids)))


def train(way):
    torch.manual_seed(way == "other-weights")
    model = Model(way).to(torch.float32 if way in ("float32", "scaled") else torch.bfloat16)
    if way == "one-more":
        model.extra = nn.Parameter(torch.ones(1))
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    model = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaled")
    torch.manual_seed(way == "other-data")
    for _ in range(3):
        optimizer.zero_grad()
        batches = torch.randint(20, (8, 6)).chunk(ranks)[rank].chunk(2 if "accum" in way else 1)
        for ids in batches:
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).mT.float(), ids[:, 1:])
            scaler.scale(loss if way == "accumulated-sum" else loss / len(batches)).backward()
        for parameter in model.parameters() if way == "negated" else ():
            parameter.grad.neg_()
        scaler.step(optimizer)
        scaler.update()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(sys.argv[1])
