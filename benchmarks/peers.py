"""A network file as a PyTorch or JAX step, written as a user of each would write it."""

import json
from pathlib import Path

import numpy as np

FINE_RATE = 2e-5
"""AdamW's learning rate, as for fine-tuning."""


def read_ops(path):
    """Each op as (type, input names, output name, attributes), and the frozen variables."""
    content = json.loads(Path(path).read_text())
    ops = []
    for op in content["ops"]:
        inputs, outputs = (
            list(s.values() if isinstance(s, dict) else s) for s in (op["inputs"], op["outputs"])
        )
        ops.append((op["type"], inputs, outputs[0], op.get("attrs", {})))
    return ops, set(content.get("no_grad", []))


def context_sources(offsets, start, length):
    """Rows of [X; PaddingWeight] for each block. A data loader would prepare these."""
    lengths = np.diff(offsets)
    first, end = (np.repeat(bound, lengths)[:, None] for bound in (offsets[:-1], offsets[1:]))
    rows = np.arange(offsets[-1])[:, None] + np.arange(start, start + length)
    padding = offsets[-1] + max(0, -start) + np.where(rows < first, rows - first, rows - end)
    return np.where((first <= rows) & (rows < end), rows, padding)


def loss_function(ops, layer):
    """Chain the layers, dropping each value after its last use as a forward method would."""
    last_use = {name: index for index, op in enumerate(ops) for name in op[1]}
    steps = [
        (layer(kind, attrs), inputs, output, [v for v in set(inputs) if last_use[v] == index])
        for index, (kind, inputs, output, attrs) in enumerate(ops)
    ]

    def loss(values):
        scope = dict(values)
        for function, inputs, output, dead in steps:
            scope[output] = function(*[scope[name] for name in inputs])
            for name in dead:
                del scope[name]
        return scope["loss"]

    return loss


def torch_step(path, feed, device, form):
    """`form` is "default" or "channels_last"; the benchmark reports whichever is faster."""
    import torch
    from torch.nn import functional as f

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    device = torch.device(device.replace("gpu", "cuda"))
    ops, frozen = read_ops(path)
    offsets = next((value for name, value in feed.items() if name.endswith("@OFFSETS")), None)

    def layer(kind, attrs):
        if kind == "context_projection":
            sources = context_sources(offsets, attrs["context_start"], attrs["context_length"])
            sources = torch.as_tensor(sources, device=device)
            return lambda x, w: f.embedding(sources, torch.cat([x, w])).flatten(1)
        if kind == "sequence_pool":
            lengths = torch.as_tensor(np.diff(offsets), device=device)
            return lambda x: torch.segment_reduce(
                x, attrs["pool_type"], lengths=lengths, unsafe=True
            )
        return {
            "fc": lambda x, w, b: torch.addmm(b, x.flatten(1), w),
            "prelu": f.prelu,
            "conv2d": lambda *args: f.conv2d(*args, padding=attrs.get("paddings", 0)),
            "pool2d": lambda x: f.max_pool2d(x, attrs["ksize"]),
            "cross_map_normal": lambda x: f.local_response_norm(
                x, attrs["size"], attrs["scale"] * attrs["size"], attrs["pow"]
            ),
            "lookup_table": lambda table, ids: f.embedding(ids, table),
            "softmax_with_cross_entropy": lambda x, label: f.cross_entropy(
                x, label, reduction="none"
            ),
            "add_two": torch.add,
            "elementwise_mul": torch.mul,
            "mean": torch.mean,
        }[kind]

    values = {}
    for name in list(feed):
        tensor = torch.as_tensor(feed.pop(name), device=device)
        if form == "channels_last" and tensor.ndim == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        values[name] = tensor.requires_grad_(tensor.is_floating_point() and name not in frozen)
    leaves = {name: tensor for name, tensor in values.items() if tensor.requires_grad}
    loss = loss_function(ops, layer)

    def step():
        gradients = torch.autograd.grad(loss(values), list(leaves.values()))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return dict(zip(leaves, gradients))

    return step, lambda tensor: tensor.cpu().numpy()


def jax_step(path, feed, device, form):
    """With "channels_last", images are NHWC, which XLA prefers on a CPU."""
    import jax
    import jax.numpy as jnp
    from jax import lax

    ops, frozen = read_ops(path)
    offsets = next((value for name, value in feed.items() if name.endswith("@OFFSETS")), None)
    last = form == "channels_last"

    def per_axis(channels, rows, columns, other):
        return (other, rows, columns, channels) if last else (other, channels, rows, columns)

    def by_channel(vector, x):
        return vector.reshape(per_axis(-1, 1, 1, 1)) if x.ndim == 4 else vector

    def layer(kind, attrs):
        def conv(x, filters, bias=None):
            layouts = ("NHWC", "OHWI", "NHWC") if last else ("NCHW", "OIHW", "NCHW")
            padding = [(p, p) for p in attrs.get("paddings", (0, 0))]
            y = lax.conv_general_dilated(x, filters, (1, 1), padding, dimension_numbers=layouts)
            return y if bias is None else y + by_channel(bias, y)

        def pool(x):
            window = per_axis(1, *attrs["ksize"], 1)
            return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")

        def response_norm(x):
            size, none = attrs["size"], (0, 0)
            padding = per_axis(((size - 1) // 2, size // 2), none, none, none)
            sums = lax.reduce_window(
                x * x, 0.0, lax.add, per_axis(size, 1, 1, 1), (1,) * 4, padding
            )
            return x * (1 + attrs["scale"] * sums) ** -attrs["pow"]

        def fc(x, w, b):
            x = x.transpose(0, 3, 1, 2) if last and x.ndim == 4 else x
            return x.reshape(len(x), -1) @ w + b

        def context(x, w):
            sources = context_sources(offsets, attrs["context_start"], attrs["context_length"])
            return jnp.concatenate([x, w])[sources].reshape(len(x), -1)

        def sequence_max(x):
            owner = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
            return jax.ops.segment_max(x, owner, len(offsets) - 1, indices_are_sorted=True)

        def cross_entropy(x, label):
            return -jnp.take_along_axis(jax.nn.log_softmax(x), label[:, None], 1)

        return {
            "fc": fc,
            "prelu": lambda x, alpha: jnp.where(x > 0, x, by_channel(alpha, x) * x),
            "conv2d": conv,
            "pool2d": pool,
            "cross_map_normal": response_norm,
            "lookup_table": lambda table, ids: table[ids],
            "context_projection": context,
            "sequence_pool": sequence_max,
            "softmax_with_cross_entropy": cross_entropy,
            "add_two": jnp.add,
            "elementwise_mul": jnp.multiply,
            "mean": jnp.mean,
        }[kind]

    def arranged(array, axes):
        return array.transpose(axes) if last and array.ndim == 4 else array

    leaves, constants = {}, {}
    for name in [name for name in feed if not name.endswith("@OFFSETS")]:
        array = jnp.asarray(arranged(feed.pop(name), (0, 2, 3, 1)))
        (leaves if array.dtype.kind == "f" and name not in frozen else constants)[name] = array
    loss = loss_function(ops, layer)
    gradient = jax.jit(jax.value_and_grad(lambda leaves, constants: loss(leaves | constants)))
    return (
        lambda: jax.block_until_ready(gradient(leaves, constants))[1],
        lambda array: arranged(np.asarray(array), (0, 3, 1, 2)),
    )


def module_step(path, feed, device, form, compiled=False):
    """Of the module that is saved beside an exported model."""
    import torch

    module = torch.load(Path(path).with_suffix(".pt"), weights_only=False)
    x, label = (torch.from_numpy(feed[name]) for name in ("x", "label"))
    if form == "channels_last":
        module.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    loss, parameters = (
        torch.compile(module) if compiled else module,
        dict(module.named_parameters()),
    )

    def step():
        return dict(zip(parameters, torch.autograd.grad(loss(x, label), [*parameters.values()])))

    return step, torch.Tensor.numpy


def full_size_module(path, feed, form):
    """The module that `path` was exported from, and a function that gives its loss."""
    import torch
    from full_size_models import build

    module, inputs = build(Path(path).parent.name)[0], list(map(torch.from_numpy, feed.values()))
    if form == "channels_last":
        module.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    return module, lambda: module(*inputs)


def full_size_step(path, feed, device, form):
    """A tied weight goes by the name that it has in the file."""
    import onnx
    import torch

    module, loss = full_size_module(path, feed, form)
    stored = {t.name for t in onnx.load(path, load_external_data=False).graph.initializer}
    named = module.named_parameters(remove_duplicate=False)
    learnt = {name: x for name, x in named if name in stored and x.requires_grad}
    assert len(learnt) == sum(x.requires_grad for x in module.parameters())

    def step():
        return dict(zip(learnt, torch.autograd.grad(loss(), list(learnt.values()))))

    return step, torch.Tensor.numpy


def full_size_adamw(path, feed, device, form):
    """Gives the first three losses in place of gradients."""
    import torch

    module, loss = full_size_module(path, feed, form)
    optimizer, losses = torch.optim.AdamW(module.parameters(), FINE_RATE), []

    def step():
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
        return {"losses": losses[:3]}

    return step, np.array
