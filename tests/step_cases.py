"""Training loops that are right, and their twins with one fault each.

A case takes `wrong`, and runs two steps. Beside it stand the words that a failure must have.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PAIRS, RIGHT = {}, {}


def pair(*words):
    def register(case):
        PAIRS[case.__name__] = case, words
        return case

    return register


def right(case):
    RIGHT[case.__name__] = case
    return case


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 3))


def train(model, loss=None, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        x = torch.randn(5, 6).to(next(model.parameters()).dtype)
        (loss(x) if loss else model(x).square().mean()).backward()
        optimizer.step()


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sine(slope=1.0, outside=False):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            if outside:
                return torch.from_numpy(x.detach().sin().numpy().copy())
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            return slope * dy * ctx.saved_tensors[0].cos()

    return Sine.apply


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        return dy / (1 + ctx.saved_tensors[0].abs()) ** 2


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.abs().mean()
        return (x / scale).round().clamp(-1, 1) * scale

    backward = staticmethod(lambda ctx, dy: dy)


@pair("Sine", "Sequential.1", "model.0.weight is 1.0001")
def a_slight_mistake_in_bfloat16(wrong):
    train(mlp(Layer(sine(1 + 1e-4 * wrong))).bfloat16())


@pair("Sine")
def a_mistake_before_a_surrogate(wrong):
    train(mlp(Layer(sine(1 + wrong / 10)), Layer(Spike.apply)))


@pair("Sine")
def a_mistake_after_a_quantiser(wrong):
    train(mlp(Layer(Quantise.apply), Layer(sine(1 + wrong / 10))))


@pair("Sine")
def a_mistake_after_an_opaque_function(wrong):
    train(mlp(Layer(sine(outside=True)), nn.Tanh(), Layer(sine(1 + wrong / 10))))


@pair("Sine")
def a_mistake_inside_a_reentrant_checkpoint(wrong):
    inner = nn.Sequential(nn.Linear(8, 8), Layer(sine(1 + wrong / 10)), Layer(Spike.apply))
    layer = Layer(lambda x: x + checkpoint(inner, x, use_reentrant=True))
    layer.inner = inner
    train(mlp(layer))


@pair("CheckpointFunction", "recomputes")
def a_reentrant_checkpoint_draws_again(wrong):
    def block(x):
        with torch.no_grad():
            size = x.norm()
        return F.dropout(x * x.detach().tanh(), 0.3) / size

    train(
        mlp(Layer(lambda x: checkpoint(block, x, use_reentrant=True, preserve_rng_state=not wrong)))
    )


@pair("other values")
def a_checkpoint_draws_again(wrong):
    block = Layer(lambda x: F.dropout(x.tanh(), 0.3))
    train(
        mlp(
            Layer(lambda x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=not wrong))
        )
    )


@pair("0.weight gets no gradient", "CheckpointFunction")
def a_checkpoint_of_the_first_layer(wrong):
    model = mlp()
    train(model, lambda x: model[1:](checkpoint(model[0], x, use_reentrant=wrong)).square().mean())


@pair("halve", "hook")
def a_hook_on_an_activation(wrong):
    def halve(gradient):
        return gradient / 2 if wrong else gradient.clone()

    def hooked(x):
        (y := x.tanh()).register_hook(halve)
        return y

    train(mlp(Layer(hooked)))


@pair("clamp", "hook", "1 of 4")
def a_hook_on_a_parameter(wrong):
    def clamp(gradient):
        return gradient.clamp(-0.01, 0.01) if wrong else None

    model = mlp()
    model[0].weight.register_hook(clamp)
    train(model)


@pair("overwrites", "TanhBackward0")
def a_saved_tensor_is_written_through_data(wrong):
    def layer(x):
        y = x.tanh()
        z = 2 * y
        (y if wrong else y.clone()).data.mul_(0.5)
        return z

    train(mlp(Layer(layer)))


@pair("still holds")
def gradients_are_not_reset(wrong):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.randn(5, 6)).sum().backward()
        optimizer.step()
        if not wrong:
            optimizer.zero_grad(set_to_none=False)


@pair("loses its gradient")
def gradients_are_reset_too_soon(wrong):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 6)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    if wrong:
        optimizer.zero_grad()
    optimizer.step()


@pair("before the optimizer's last step")
def autocast_keeps_old_weights(wrong):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with torch.autocast("cpu", cache_enabled=wrong):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(5, 6)).float().square().mean().backward()
            optimizer.step()


@pair("not finite")
def a_dropped_branch_is_not_a_number(wrong):
    train(mlp(Layer(lambda x: torch.where(x > 0, (x if wrong else x.abs()).sqrt(), 0))), steps=1)


@pair("Sine")
def accumulation_with_a_loss_scale(wrong):
    model, scaler = mlp(Layer(sine(1 + wrong / 100))), torch.amp.GradScaler("cpu", 2.0**10)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(3):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(5, 6)).float().square().mean() / 3
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


@pair("Sine")
def autograd_grad(wrong):
    model = mlp(Layer(sine(1 + wrong / 10)))
    torch.autograd.grad(model(torch.randn(5, 6)).square().mean(), list(model.parameters()))


@pair("Square")
def a_gradient_penalty(wrong):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.twice = 2 * x
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return dy * (ctx.twice if wrong else 2 * ctx.saved_tensors[0])

    def loss(x):
        (dx,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (dx.norm(dim=1) - 1).square().mean()

    train(model := mlp(Layer(Square.apply)), loss)


@pair("Cube")
def per_sample_gradients(wrong):
    class Cube(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x**3)
        setup_context = staticmethod(lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, dy: dy * (3 + wrong) * ctx.saved_tensors[0] ** 2)

    def loss(weights, x):
        y = torch.func.functional_call(model, weights, x)
        return (y * y.detach().cos()).sum()

    model = mlp(Layer(Cube.apply))
    weights = {name: x.detach() for name, x in model.named_parameters()}
    torch.func.grad(loss)(weights, torch.randn(6))
    torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, torch.randn(4, 6))


@pair("model.0.weight")
def a_graph_is_split_in_two(wrong):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hidden = [model[:2](torch.randn(5, 6)) for _ in range(2)]
    leaves = [h.detach().requires_grad_() for h in hidden]
    for leaf in leaves:
        model[2](leaf).square().mean().backward()
    for h, leaf in zip(hidden, leaves[::-1] if wrong else leaves):
        h.backward(leaf.grad)
    optimizer.step()


@pair("Sine")
def a_closure(wrong):
    model, x = mlp(Layer(sine(1 + wrong / 10))), torch.randn(5, 6)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)


@pair("Sine")
def master_weights(wrong):
    model = mlp(Layer(sine(1 + wrong / 10))).bfloat16()
    masters = [x.detach().float().requires_grad_() for x in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(5, 6).bfloat16()).square().mean().backward()
        for master, x in zip(masters, model.parameters()):
            master.grad = x.grad.float()
        optimizer.step()
        for master, x in zip(masters, model.parameters()):
            x.data.copy_(master.data)


@pair("Sine", "step 2")
def two_optimizers_take_turns(wrong):
    generator, critic = nn.Sequential(nn.Linear(4, 6), Layer(sine(1 + wrong / 10))), mlp()
    first, second = (torch.optim.Adam(x.parameters()) for x in (critic, generator))
    for _ in range(2):
        fake = generator(torch.randn(5, 4))
        first.zero_grad()
        (critic(fake.detach()).mean() - critic(torch.randn(5, 6)).mean()).backward()
        first.step()
        second.zero_grad()
        critic(fake).mean().neg().backward()
        second.step()


@right
def a_transformer_with_tied_weights():
    embed, layer = nn.Embedding(11, 16), nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    model = nn.ModuleList([embed, layer]).bfloat16()
    ids = torch.randint(11, (3, 7))
    train(model, lambda _: F.cross_entropy((layer(embed(ids)) @ embed.weight.T).mT.float(), ids))


@right
def a_convolutional_net_under_autocast():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(36, 3))

    def loss(_):
        with torch.autocast("cpu"):
            with torch.no_grad() if torch.__version__ >= (2, 13) else torch.enable_grad():
                model(torch.randn(4, 2, 8, 8))
            return F.cross_entropy(model(torch.randn(4, 2, 8, 8)), torch.arange(4) % 3)

    train(model, loss)


@right
def recurrent_layers_carry_their_state():
    model, state = nn.ModuleList([nn.LSTM(6, 4), nn.GRU(4, 4)]), [None]

    def loss(x):
        y, (h, c) = model[0](x[:, None], state[0])
        state[0] = h.detach(), c.detach()
        return model[1](y)[0].square().mean()

    train(model, loss)


@right
def complex_numbers():
    turn = torch.polar(torch.ones(4), torch.arange(4.0))
    rotary = Layer(lambda x: torch.view_as_real(torch.view_as_complex(x.view(5, 4, 2)) * turn))
    train(mlp(rotary, nn.Flatten(), Layer(lambda x: torch.fft.fft(x).conj().abs())))


@right
def sparse_tensors():
    model = nn.ModuleList([nn.Embedding(9, 6, sparse=True), mlp()])
    edges = (torch.rand(5, 5) > 0.5).float().to_sparse()
    train(model, lambda _: torch.sparse.mm(edges, model[1](model[0](torch.arange(5)))).sin().sum())


@right
def experts_are_chosen():
    model = nn.ModuleList([nn.Linear(6, 3), *(nn.Linear(6, 6) for _ in range(3))]).bfloat16()

    def loss(_):
        x = torch.randn(400, 6).bfloat16()
        weights, chosen = model[0](x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for k, expert in enumerate(model[1:]):
            rows, slots = torch.where(chosen == k)
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return y.square().mean()

    train(model, loss)


@right
def straight_through_by_stop_gradients():
    def by_data(x):
        y = x + 0
        y.data = y.data.sign()
        return y

    def in_place(x):
        y = x + 0
        with torch.no_grad():
            y.clamp_(-0.5, 0.5)
        return y

    by_detach = Layer(lambda x: x + (x.round() - x).detach())
    train(mlp(Layer(by_data), nn.Linear(8, 8), Layer(in_place), nn.Linear(8, 8), by_detach))


@right
def a_teacher_shares_the_weights():
    def loss(x):
        y = model(x)
        with torch.no_grad():
            target = model(x + 1)
        return F.mse_loss(y, target) / y.abs().mean().item()

    train(model := mlp(), loss)


@right
def weights_are_updated_by_hand():
    w, b = torch.randn(6, 3, requires_grad=True), torch.zeros(3, requires_grad=True)
    for _ in range(3):
        (torch.randn(5, 6) @ w + b).tanh().sum().backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
        b.data = b.data - 0.1 * b.grad
        w.grad.zero_()


@right
def normalised_weights():
    parametrizations = nn.utils.parametrizations
    model = mlp(
        parametrizations.spectral_norm(nn.Linear(8, 8)), nn.utils.spectral_norm(nn.Linear(8, 8))
    )
    parametrizations.weight_norm(model[0])
    train(model)


@right
def an_optimizer_steps_inside_the_backward():
    model = mlp()
    optimizers = {x: torch.optim.SGD([x], 0.1) for x in model.parameters()}

    def step(x):
        optimizers[x].step()
        optimizers[x].zero_grad()

    for x in model.parameters():
        x.register_post_accumulate_grad_hook(step)
    for _ in range(3):
        model(torch.randn(5, 6)).square().mean().backward()


@right
def a_memory_bank_is_written():
    bank = [torch.zeros(4, 3)]

    def loss(x):
        bank[0] = bank[0].detach()
        bank[0][len(x) % 4] = model(x).mean(0) + bank[0].clone().sum(0)
        return (bank[0] * 1).square().sum()

    train(model := mlp(), loss, steps=3)


@pair("solve")
def a_fixed_point_is_differentiated_implicitly(wrong):
    def loss(x):
        with torch.no_grad():
            z = torch.zeros_like(x)
            for _ in range(12):
                z = (model(z) / 2 + x).tanh()
        z, again = (model(z) / 2 + x).tanh(), z.clone().requires_grad_()
        y = (model(again) / 2 + x).tanh()

        def solve(dz):
            found = dz
            for _ in range(1 if wrong else 12):
                found = dz + torch.autograd.grad(y, again, found, retain_graph=True)[0]
            return found

        z.register_hook(solve)
        return z.square().sum()

    train(model := nn.Linear(6, 6), loss)


@pair("1.weight gets no gradient", "Python number")
def losses_are_gathered_by_torch_tensor(wrong):
    def loss(x):
        parts = [head(x).square().mean() for head in model]
        return parts[0] + (torch.tensor if wrong else torch.stack)(parts).mean()

    train(model := nn.ModuleList([nn.Linear(6, 2), nn.Linear(6, 2)]), loss)


@pair("Either")
def one_class_is_a_surrogate_and_a_sine(wrong):
    class Either(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_spike):
            ctx.slope = 1 if is_spike else (1 + wrong) * x.cos()
            return x.sign() if is_spike else x.sin()

        backward = staticmethod(lambda ctx, dy: (dy * ctx.slope, None))

    train(mlp(Layer(lambda x: Either.apply(x, False) + Either.apply(x, True))))


@pair("is given the gradient of")
def gradients_are_assigned_by_hand(wrong):
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    found = torch.autograd.grad(model(torch.randn(5, 6)).square().mean(), weights)
    for weight, gradient in zip(weights, found[::-1] if wrong else found):
        weight.grad = gradient
    optimizer.step()


@pair("not finite by the optimizer's step")
def a_gradient_is_spoilt_after_the_backward(wrong):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(5, 6)).square().mean().backward()
    model[0].bias.grad[0] /= 0 if wrong else 1
    optimizer.step()


@right
def a_loss_whose_lengths_are_lists():
    def loss(x):
        return F.ctc_loss(model(x)[:, None].log_softmax(-1), torch.tensor([[1, 2]]), [5], [2])

    train(model := mlp(), loss)


@right
def a_jacobian():
    model = mlp()
    torch.func.jacrev(model)(torch.randn(6))
    torch.autograd.functional.jacobian(model, torch.randn(6))
