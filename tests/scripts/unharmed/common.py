"""What the PyTorch scripts here share: a model with hand-written derivatives, and its training."""

import hashlib
import tempfile
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist


class Gate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return x.tanh() * w.to(x.dtype)

    @staticmethod
    def setup_context(ctx, inputs, _):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w * (1 - x.tanh() ** 2), (dy * x.tanh()).sum(0)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.w = torch.nn.Linear(16, 16), torch.nn.Parameter(torch.randn(16))

    def forward(self, x):
        return x + torch.nn.functional.dropout(Gate.apply(self.linear(x), self.w).float(), 0.1)


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(), Block())


def train(net, forward=None, context=nullcontext):
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    for _ in range(4):
        with context():
            loss = (forward or net)(torch.randn(8, 16, requires_grad=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    show(*net.parameters(), loss, torch.get_rng_state())


def show(*tensors):
    local = (getattr(x, "_local_tensor", x).detach().clone().reshape(-1) for x in tensors)
    print(
        hashlib.sha256(b"".join(x.view(torch.uint8).numpy().tobytes() for x in local)).hexdigest()
    )


@contextmanager
def process_group():
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(f"{folder}/store", 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        yield
        dist.destroy_process_group()
