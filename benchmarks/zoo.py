"""Small models of the architectures that people export. Each builder gives a module and inputs."""

import models
import torch
import torch.nn.functional as F
from torch import nn

ZOO = {}


def architecture(build):
    ZOO[build.__name__] = build
    return build


class Model(nn.Module):
    """`run(self, *inputs)` over the named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def convolution(inputs, outputs, stride=1):
    layers = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.SiLU()
    return nn.Sequential(*layers)


def encoder(width, **options):
    return nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True, **options)


ZOO["gpt"] = lambda: models.gpt(32, 9, 2, 50)
ZOO["llama"] = lambda: models.llama(32, 9, 2, 50)
ZOO["resnet"] = lambda: models.resnet(2, 33)
ZOO["mobilenet"] = lambda: models.mobilenet(2, 33)
ZOO["lstm"] = lambda: models.lstm(12, 5, 3, 20)


@architecture
def causal_language_model():
    """With tied embeddings, shifted labels and some that are ignored."""

    def run(m, ids, labels):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        scores = F.linear(m.layer(m.embed(ids), mask, is_causal=True), m.embed.weight)
        return F.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    ids = torch.randint(30, (2, 7))
    parts = {"embed": nn.Embedding(30, 16), "layer": encoder(16, norm_first=True)}
    return Model(run, **parts), (ids, ids.masked_fill(ids % 4 == 0, -100))


@architecture
def padded_encoder():
    def run(m, ids, labels):
        hidden = m.layer(m.embed(ids), src_key_padding_mask=ids == 0)
        return F.nll_loss(m.head(hidden[:, 0]).log_softmax(-1), labels, torch.tensor([1, 2, 0.5]))

    ids = torch.tensor([[3, 4, 5, 0, 0], [6, 7, 8, 9, 1]])
    parts = {"embed": nn.Embedding(10, 16), "layer": encoder(16), "head": nn.Linear(16, 3)}
    return Model(run, **parts), (ids, torch.tensor([2, 0]))


@architecture
def translator():
    def run(m, source, target):
        mask = m.body.generate_square_subsequent_mask(4)
        return m.body(source, target, tgt_mask=mask, tgt_is_causal=True)

    body = nn.Transformer(16, 2, 1, 1, 32, 0.0)
    return Model(run, body=body), (torch.randn(5, 2, 16), torch.randn(4, 2, 16))


@architecture
def vision_transformer():
    def run(m, images):
        patches = m.patch(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([m.token.expand(images.shape[0], -1, -1), patches], 1)
        return m.layer(tokens + m.places)[:, 0] * m.temperature.exp()

    shapes = {"token": (1, 1, 16), "places": (10, 16), "temperature": ()}
    learnt = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    module = Model(run, patch=nn.Conv2d(3, 16, 4, 4), layer=encoder(16), **learnt)
    return module, (torch.randn(2, 3, 12, 12),)


@architecture
def bidirectional_gru():
    body = nn.GRU(5, 6, 2, batch_first=True, bidirectional=True)
    return Model(lambda m, x: m.body(x), body=body), (torch.randn(3, 4, 5),)


@architecture
def bidirectional_lstm():
    def run(m, x):
        y, (h, c) = m.body(x)
        return y, h + c

    return Model(run, body=nn.LSTM(5, 6, bidirectional=True)), (torch.randn(4, 3, 5),)


@architecture
def elman():
    body = nn.RNN(5, 6, nonlinearity="relu")
    return Model(lambda m, x: m.body(x)[0], body=body), (torch.randn(4, 3, 5),)


@architecture
def detection_head():
    """A feature pyramid, boxes that are decoded in place, and the best few of them."""

    def run(m, images):
        fine = m.fine(images)
        merged = fine + F.interpolate(m.coarse(fine), scale_factor=2.0)
        raw = m.head(merged).flatten(2).transpose(1, 2)
        boxes = raw[..., :4].clone()
        boxes[..., :2] = raw[..., :2].sigmoid() * 2 - 0.5
        boxes[..., 2:] = raw[..., 2:4].clamp(max=4).exp()
        scores, best = raw[..., 4:].sigmoid().amax(-1).topk(5, 1)
        return scores, boxes.gather(1, best[..., None].expand(-1, -1, 4))

    parts = {"fine": convolution(3, 8, 2), "coarse": convolution(8, 8, 2)}
    return Model(run, **parts, head=nn.Conv2d(8, 7, 1)), (torch.randn(2, 3, 16, 16),)


@architecture
def unet():
    def run(m, images, labels):
        skip = m.down(images)
        up = m.up(m.norm(F.max_pool2d(skip, 2)))
        scores = F.interpolate(m.out(torch.cat([skip, up], 1)), size=(11, 13), mode="bilinear")
        return F.cross_entropy(scores, labels)

    parts = {"down": convolution(3, 4), "norm": nn.GroupNorm(2, 4), "out": nn.Conv2d(8, 3, 1)}
    module = Model(run, **parts, up=nn.ConvTranspose2d(4, 4, 2, 2))
    return module, (torch.randn(2, 3, 8, 8), torch.randint(3, (2, 11, 13)))


@architecture
def video_net():
    layers = [nn.Conv3d(2, 4, 3, (1, 2, 1), 1), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2)]
    layers += [nn.Conv3d(4, 4, (2, 1, 3), padding=1, groups=2), nn.AvgPool3d(2, 1)]
    layers += [nn.ConvTranspose3d(4, 3, 2, 2), nn.AdaptiveAvgPool3d(1), nn.Flatten()]
    return nn.Sequential(*layers), (torch.randn(2, 2, 6, 9, 8),)


@architecture
def graph_convolution():
    def run(m, x, edges):
        source, target = edges[0], edges[1]
        degrees = torch.ones(x.shape[0]).scatter_add(0, target, torch.ones(target.shape))
        messages = m.linear(x)[source] * (degrees[source] * degrees[target]).rsqrt()[:, None]
        rows = target[:, None].expand_as(messages)
        return torch.zeros(x.shape[0], 4).scatter_add(0, rows, messages).relu()

    return Model(run, linear=nn.Linear(5, 4)), (torch.randn(7, 5), torch.randint(7, (2, 20)))


@architecture
def graph_attention():
    def run(m, x, edges):
        source, target, h = edges[0], edges[1], m.linear(x)
        scores = F.leaky_relu(m.score(torch.cat([h[source], h[target]], 1)), 0.2)[:, 0]
        tops = torch.full((x.shape[0],), -1e4).scatter_reduce(0, target, scores, "amax")
        terms = (scores - tops[target]).exp()
        weights = terms / torch.zeros(x.shape[0]).scatter_add(0, target, terms)[target]
        messages = h[source] * weights[:, None]
        return F.elu(h.scatter_add(0, target[:, None].expand_as(messages), messages))

    module = Model(run, linear=nn.Linear(5, 4), score=nn.Linear(8, 1, bias=False))
    return module, (torch.randn(7, 5), torch.randint(7, (2, 20)))


@architecture
def mixture_of_experts():
    def run(m, x):
        scores = m.router(x)
        best, chosen = scores.topk(2, -1)
        gates = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))
        outputs = torch.stack([expert(x) for expert in m.experts], -1)
        load = F.one_hot(chosen, 4).float().mean((0, 1))
        balance = (load * scores.softmax(-1).mean(0)).sum() + scores.logsumexp(-1).square().mean()
        return (outputs * gates[:, None]).sum(-1), balance

    experts = nn.ModuleList(models.Gated(6, 8) for _ in range(4))
    return Model(run, router=nn.Linear(6, 4), experts=experts), (torch.randn(9, 6),)


@architecture
def spatial_transformer():
    def run(m, images):
        theta = m.locate(images.flatten(1)).view(-1, 2, 3) + torch.eye(2, 3)
        grid = F.affine_grid(theta, images.shape, align_corners=False)
        plain = F.grid_sample(images, grid, align_corners=False)
        return plain, F.grid_sample(images, grid, "bicubic", "reflection", True)

    return Model(run, locate=nn.Linear(2 * 6 * 7, 6)), (torch.randn(3, 2, 6, 7),)


@architecture
def variational_autoencoder():
    def run(m, x):
        mean, log_variance = m.encode(x).chunk(2, -1)
        scores = m.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return F.binary_cross_entropy_with_logits(scores, x, reduction="sum") + divergence

    return Model(run, encode=nn.Linear(9, 6), decode=nn.Linear(3, 9)), (torch.rand(4, 9),)


@architecture
def temporal_convolution():
    def run(m, x):
        gated = F.glu(m.wide(F.pad(x, (4, 0))), 1)
        return F.normalize(m.act(m.norm(gated)).mean(-1) + gated.std(-1))

    parts = {"wide": nn.Conv1d(3, 8, 3, dilation=2), "norm": nn.InstanceNorm1d(4, affine=True)}
    return Model(run, **parts, act=nn.PReLU()), (torch.randn(2, 3, 11),)
