"""Training on several ranks: parallel.py KIND[:wrong] ... runs each kind for a step, in turn.

Each kind makes a process group of its own, so each is a job of its own.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def summed(x, group=None):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def gathered(x):
    parts = [x.new_empty(x.shape) for _ in range(WORLD)]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def mine(x, axis=0):
    return x.chunk(WORLD, axis)[RANK]


def pair(forward, backward):
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, dy):
            return backward(dy)

    return Collective.apply


def exchanged(x):
    received = torch.empty_like(x, memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, x.contiguous())
    return received


def shifted(x, by):
    received = torch.empty_like(x, memory_format=torch.contiguous_format)
    sending = dist.isend(x.contiguous(), (RANK + by) % WORLD)
    dist.recv(received, (RANK - by) % WORLD)
    sending.wait()
    return received


def shard(rows, columns, axis):
    return nn.Parameter(mine(torch.randn(rows, columns) / 3, axis).clone())


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))


def train(parameters, backward):
    optimizer = torch.optim.SGD(parameters, 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward(torch.randn(4 * WORLD, 8))
        optimizer.step()


def data(wrong):
    model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)

    def backward(x):
        with model.no_sync():
            model(mine(x)).square().mean().backward()
        model.require_backward_grad_sync = not wrong
        model(mine(x).cos()).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    train(model.parameters(), backward)


def compressed(wrong):
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

    model = nn.parallel.DistributedDataParallel(mlp())
    hook = debugging_hooks.noop_hook if wrong else default_hooks.fp16_compress_hook
    model.register_comm_hook(None, hook)
    train(model.parameters(), lambda x: model(mine(x)).square().mean().backward())


def updated_by_hand(wrong):
    model = mlp()
    for _ in range(STEPS):
        model(mine(torch.randn(4 * WORLD, 8))).square().mean().backward()
        for parameter in model.parameters():
            if not wrong:
                dist.all_reduce(parameter.grad)
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None


def by_hand(wrong):
    model = mlp()

    def backward(x):
        model(mine(x)).square().mean().backward()
        for name, parameter in model.named_parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if wrong and name == "2.bias" else WORLD
        nn.utils.clip_grad_value_(model.parameters(), 0.05)

    train(model.parameters(), backward)


def tensor(wrong):
    """With four ranks, pairs of them split the weights, and the pairs split the data."""
    pairs = [dist.new_group([k, k + 1]) for k in range(0, WORLD, 2)]
    halves = [dist.new_group(list(range(k, WORLD, 2))) for k in range(2)]
    group, half = pairs[RANK // 2], RANK % 2
    copy = pair(lambda x: x.view_as(x), lambda dy: dy if wrong else summed(dy, group))
    reduce = pair(lambda x: summed(x, group), lambda dy: dy)
    first, up, down = nn.Linear(8, 8), torch.randn(8, 12) / 3, torch.randn(12, 8) / 3
    up, down = (nn.Parameter(x.clone()) for x in (up.chunk(2, 1)[half], down.chunk(2)[half]))
    bias = nn.Parameter(torch.zeros(6))
    parameters = [*first.parameters(), up, bias, down]

    def backward(x):
        h = first(x.chunk(WORLD // 2)[RANK // 2])
        (h + reduce(F.gelu(copy(h) @ up + bias) @ down)).square().mean().backward()
        for parameter in parameters:
            dist.all_reduce(parameter.grad, group=halves[half])

    train(parameters, backward)


def sequence(wrong):
    gather = pair(gathered, lambda dy: mine(summed(dy)))
    scatter = pair(lambda x: mine(summed(x)).clone(), gathered)
    norm, up, down = nn.LayerNorm(8), shard(8, 12, 1), shard(12, 8, 0)

    def backward(x):
        scatter(F.gelu(gather(norm(mine(x))) @ up) @ down).square().sum().backward()
        for parameter in () if wrong else norm.parameters():
            dist.all_reduce(parameter.grad)

    train([*norm.parameters(), up, down], backward)


def context(wrong):
    """Keys and values go round a ring."""
    pass_on = pair(lambda x: shifted(x, 1), lambda dy: dy if wrong else shifted(dy, -1))
    project = nn.parallel.DistributedDataParallel(nn.Linear(8, 12))

    def backward(x):
        q, *block = project(mine(x)).chunk(3, 1)
        blocks = [torch.stack(block)]
        while len(blocks) < WORLD:
            blocks.append(pass_on(blocks[-1]))
        k, v = torch.cat(blocks, 1)
        ((q @ k.T).softmax(-1) @ v).square().mean().backward()

    train(project.parameters(), backward)


def expert(wrong):
    exchange, router = pair(exchanged, exchanged), nn.Linear(8, 1)
    own = shard(8 * WORLD, 8, 0)

    def backward(x):
        x = x + RANK
        (exchange(exchange(x).tanh() @ own) * router(x).sigmoid()).square().mean().backward()
        for parameter in router.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= WORLD
        own.grad /= 1 if wrong else WORLD

    train([*router.parameters(), own], backward)


def pipeline(wrong):
    stage = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(WORLD)][RANK]

    def backward(x):
        inputs, outputs = list(x.chunk(2)), []
        for k in range(2):
            if RANK:
                dist.recv(inputs[k].requires_grad_().detach(), RANK - 1)
            outputs.append(stage(inputs[k]).tanh())
            if RANK < WORLD - 1:
                dist.send(outputs[k].detach(), RANK + 1)
        for k in (1, 0) if wrong and not RANK else (0, 1):
            if RANK < WORLD - 1:
                dist.recv(dy := torch.empty_like(outputs[k]), RANK + 1)
                outputs[k].backward(dy)
            else:
                outputs[k].square().mean().backward()
            if RANK:
                dist.send(inputs[k].grad, RANK - 1)

    train(stage.parameters(), backward)


def scheduled(wrong):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    module = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(WORLD)][RANK]
    if wrong and not RANK:
        module[0].weight.register_hook(lambda gradient: gradient.T)
    stage = PipelineStage(module, RANK, WORLD, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, WORLD, F.mse_loss)
    train(module.parameters(), lambda x: schedule.step(*[x][: not RANK], target=x.sin()))


def sharded(wrong):
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(), dist.device_mesh.init_device_mesh("cpu", (WORLD,))
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)

    def backward(x):
        for last in False, True:
            model.set_requires_gradient_sync(last)
            model(mine(x) + last).square().mean().backward()
        if wrong:
            model[0].weight.grad.mul_(2)

    train(model.parameters(), backward)


def flat(wrong):
    from torch.distributed.fsdp import FullyShardedDataParallel

    slip = pair(lambda x: x + 0, lambda dy: dy.flip(0) if wrong else dy)
    inner = mlp()
    inner[1].register_forward_hook(lambda *args: slip(args[-1]))
    model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"))
    train(model.parameters(), lambda x: model(mine(x)).square().mean().backward())


def dtensor(wrong):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module as parallelised

    mesh = dist.device_mesh.init_device_mesh("cpu", (WORLD,))
    model = parallelised(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    gain = nn.Parameter(distribute_tensor(torch.rand(8), mesh, [Replicate()]))

    def backward(x):
        local = mine(x) * gain.to_local(grad_placements=None if wrong else [Partial()])
        model(DTensor.from_local(local, mesh, [Shard(0)]).full_tensor()).square().mean().backward()

    train([*model.parameters(), gain], backward)


if __name__ == "__main__":
    RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    STEPS = int(os.environ.get("STEPS", "1"))
    for number, word in enumerate(sys.argv[1:]):
        kind, _, fault = word.partition(":")
        store = dist.FileStore(f"store-{number}", WORLD)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=WORLD)
        torch.manual_seed(0)
        globals()[kind](bool(fault))
        dist.barrier()
        dist.destroy_process_group()
