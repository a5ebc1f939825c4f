"""Twenty fused half-precision functions, each with a right backward and a wrong one.

A model wrote and labelled the cases, without reading the checker's source, and settled each label
with plain autograd in float64. A forward returns its output and what it saves beside its inputs.
"""

import torch
import torch.nn.functional as F

BF16, FP16 = torch.bfloat16, torch.float16


def up(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def gemma_norm(x, w):
    r = torch.rsqrt(up(x).square().mean(-1, keepdim=True) + 1e-6)
    return (up(x) * r * (1 + up(w))).to(x.dtype), r


def gemma_norm_back(bug, dy, x, w, r):  # bug: dw misses the last, partial block of rows
    h, g = up(x) * r, up(dy) * (1 + up(w))
    rows = len(x) // 16 * 16 if bug else len(x)
    return r * (g - h * (g * h).mean(-1, keepdim=True)), (up(dy) * h)[:rows].sum(0)


def group_norm(x, w):
    g = up(x).reshape(len(x), 4, -1)
    var, mean = torch.var_mean(g, -1, keepdim=True, correction=0)
    r = torch.rsqrt(var + 1e-5)
    h = ((g - mean) * r).view_as(x).to(x.dtype)
    return h * w[:, None], h, r


def group_norm_back(bug, dy, x, w, h, r):  # bug: n - 1 in the variance's term
    g, n = up(dy * w[:, None]).reshape(len(x), 4, -1), up(h).reshape(len(x), 4, -1)
    dot = (g * n).sum(-1, keepdim=True) / (g.shape[-1] - bug)
    return (r * (g - g.mean(-1, keepdim=True) - n * dot)).view_as(x), up(dy * h).sum((0, 2))


def geglu(a, b):
    return (F.gelu(up(a), approximate="tanh").to(a.dtype) * b,)


def geglu_back(bug, dy, a, b):  # bug: the derivative of the exact GELU
    a = up(a)
    t = torch.tanh(0.7978845608 * (a + 0.044715 * a**3))
    d = 0.5 * (1 + t) + 0.5 * a * (1 - t * t) * 0.7978845608 * (1 + 0.134145 * a * a)
    if bug:
        d = 0.5 * (1 + torch.erf(a * 0.70710678)) + a * torch.exp(-a * a / 2) * 0.39894228
    return dy * b * d, dy * 0.5 * a * (1 + t)


def clamped_swiglu(a, b):
    a, b = a.clamp(max=7.01), b.clamp(-7.01, 7.01)
    return (a * torch.sigmoid(1.702 * a) * (b + 1),)


def clamped_swiglu_back(bug, dy, a, b):  # bug: the lower clamp passes a gradient
    c, d = a.clamp(max=7.01), b.clamp(-7.01, 7.01)
    s = torch.sigmoid(1.702 * c)
    inside = b <= 7.01 if bug else b.abs() <= 7.01
    return dy * (d + 1) * s * (1 + 1.702 * c * (1 - s)) * (a <= 7.01), dy * c * s * inside


def z_loss(x, t):
    lse = up(x).logsumexp(-1)
    each = lse - up(x).gather(1, t.clamp(min=0)[:, None])[:, 0] + 1e-4 * lse**2
    return (each * (t >= 0)).sum() / (t >= 0).sum(), lse


def z_loss_back(bug, dy, x, t, lse):  # bug: the z-loss lacks its factor of 2
    g = (up(x) - lse[:, None]).exp() * (1 + (1e-4 if bug else 2e-4) * lse[:, None])
    g = g - F.one_hot(t.clamp(min=0), x.shape[1])
    return g * (t >= 0)[:, None] * dy / (t >= 0).sum(), None


def distill(s, t):
    p, q = (up(t) / 2).log_softmax(-1), (up(s) / 2).log_softmax(-1)
    return 4 * (p.exp() * (p - q)).sum(-1), p, q


def distill_back(bug, dy, s, t, p, q):  # bug: the teacher's gradient is not centred
    centre = 0 if bug else (p.exp() * (p - q)).sum(-1, keepdim=True)
    return 2 * dy[:, None] * (q.exp() - p.exp()), 2 * dy[:, None] * p.exp() * (p - q - centre)


def focal(x, t):
    z = up(x) * (2 * t - 1)
    return (-(torch.sigmoid(-z) ** 2) * F.logsigmoid(z)).mean(), z


def focal_back(bug, dy, x, t, z):  # bug: a clamp on the probability that forward does not have
    p = torch.sigmoid(z)
    log = p.clamp(min=1e-3).log() if bug else F.logsigmoid(z)
    return dy * (2 * t - 1) * (1 - p) ** 2 * (2 * p * log - (1 - p)) / x.numel(), None


def capped_scores(q, k):
    t = torch.tanh(up(q @ k.mT) * q.shape[-1] ** -0.5 / 50)
    gap = torch.arange(q.shape[-2])[:, None] - torch.arange(q.shape[-2])
    return (50 * t).masked_fill((gap < 0) | (gap >= 16), -torch.inf), t


def window_attention(q, k, v):
    s, _ = capped_scores(q, k)
    out = s.softmax(-1).to(v.dtype) @ v
    return out, out, s.logsumexp(-1, keepdim=True)


def window_attention_back(bug, dy, q, k, v, out, lse):  # bug: no derivative of the soft cap
    s, t = capped_scores(q, k)
    p = (s - lse).exp()
    ds = p * (up(dy @ v.mT) - (up(dy) * up(out)).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    ds = (ds if bug else ds * (1 - t * t)).to(q.dtype)
    return ds @ k, ds.mT @ q, p.to(v.dtype).mT @ dy


def sink_attention(q, k, v, sink):
    s = up(q @ k.mT) / 4
    p = torch.cat([s, up(sink)[:, None, None].expand(-1, s.shape[1], 1)], -1).softmax(-1)
    return p[..., :-1].to(v.dtype) @ v, p


def sink_attention_back(bug, dy, q, k, v, sink, p):  # bug: shared keys miss the last head
    w, dp = p[..., :-1], up(dy @ v.mT)
    delta = (w * dp).sum(-1, keepdim=True)
    ds = (w * (dp - delta) / 4).to(q.dtype)
    dk = (ds.mT @ q)[: len(q) - bug].sum(0)
    return ds @ k, dk, (w.to(v.dtype).mT @ dy).sum(0), -(p[..., -1:] * delta).sum((1, 2))


def rotate(x, cos, sin):
    a, b, rest = x[..., :8], x[..., 8:16], x[..., 16:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def rotary(x):
    angle = torch.arange(x.shape[-2])[:, None] * 10000 ** (-torch.arange(8) / 8)
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    return rotate(x, cos, sin), cos, sin


def rotary_back(bug, dy, x, cos, sin):  # bug: the slowest frequency keeps its sign
    return (rotate(dy, cos, torch.cat([-sin[:, :7], sin[:, 7:]], 1) if bug else -sin),)


def gated_scan(x, g):
    a, h, states = torch.sigmoid(up(g)), 0, []
    for t in range(x.shape[1]):
        h = a[:, t] * h + (1 - a[:, t]) * x[:, t]
        states.append(h)
    h = torch.stack(states, 1)
    return h.to(x.dtype), h, a


def gated_scan_back(bug, dy, x, g, h, a):  # bug: the carry is lost between chunks of 32
    dh, carry = torch.empty_like(h), 0
    for t in reversed(range(x.shape[1])):
        dh[:, t] = dy[:, t] + carry
        carry = 0 if bug and t % 32 == 0 else dh[:, t] * a[:, t]
    return dh * (1 - a), dh * (F.pad(h, (0, 0, 1, -1)) - x) * a * (1 - a)


def decay_attention(q, k, v, g):
    c = up(g).cumsum(-1)
    d = (c[..., None] - c[..., None, :]).tril().exp().tril()
    s = up(q @ k.mT) * d
    return s.to(v.dtype) @ v, s, d


def decay_attention_back(bug, dy, q, k, v, g, s, d):  # bug: an exclusive reverse sum
    ds = up(dy @ v.mT)
    dc, e = (ds * s).sum(-1) - (ds * s).sum(-2), (ds * d).to(q.dtype)
    dg = dc.flip(-1).cumsum(-1).flip(-1)
    return e @ k, e.mT @ q, s.to(v.dtype).mT @ dy, dg - dc if bug else dg


def router(x):
    s = torch.sigmoid(up(x))
    top, index = s.topk(2)
    total = top.sum(-1, keepdim=True) + 1e-2
    return (top / total).to(x.dtype), top, index, total


def router_back(bug, dy, x, top, index, total):  # bug: epsilon is left out of the denominator
    total = top.sum(-1, keepdim=True) if bug else total
    g = (dy - (dy * top).sum(-1, keepdim=True) / total) / total * top * (1 - top)
    return (torch.zeros_like(x).scatter_(1, index, g.to(x.dtype)),)


def combine(x, w, index):
    return ((x[index] * w[..., None]).sum(1),)


def combine_back(bug, dy, x, w, index):  # bug: a row that is used twice is overwritten
    rows = up(dy[:, None] * w[..., None])
    dx = torch.zeros_like(up(x)).index_put_((index,), rows, accumulate=not bug)
    return dx, (x[index] * dy[:, None]).sum(-1), None


def gem_pool(x, p):
    c = up(x).clamp(min=1e-6)
    m = c.pow(up(p)).mean((-2, -1), keepdim=True)
    return m.pow(1 / up(p)).to(x.dtype), c, m


def gem_pool_back(bug, dy, x, p, c, m):  # bug: dp lacks the outer exponent's term
    p = up(p)
    g = dy * m.pow(1 / p)
    dp = (c.pow(p) * c.log()).mean((-2, -1), keepdim=True) / (m * p)
    dp = dp if bug else dp - m.log() / p**2
    return g / m * c.pow(p - 1) * (x > 1e-6) / x[0, 0].numel(), (g * dp).sum().reshape(1)


def masked_pool(x, mask):
    mean = (up(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    norm = mean.norm(dim=-1, keepdim=True)
    out = (mean / norm).to(x.dtype)
    return out, out, norm


def masked_pool_back(bug, dy, x, mask, out, norm):  # bug: the first padding token counts
    count = mask.sum(1, keepdim=True)
    g = (dy - out * up(dy * out).sum(-1, keepdim=True)) / norm / count
    return g[:, None] * (torch.arange(x.shape[1]) < count + bug)[..., None], None


def causal_conv(x, w):
    z = F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=len(w))
    return F.silu(z), z


def causal_conv_back(bug, dy, x, w, z):  # bug: dw wraps around where forward pads with zeros
    s = torch.sigmoid(up(z))
    dz = dy * s * (1 + z * (1 - s))
    dx = F.conv1d(F.pad(dz, (0, 3)), up(w).flip(1)[:, None], groups=len(w))
    windows = F.pad(x, (3, 0), mode="circular" if bug else "constant").unfold(-1, 4, 1)
    return dx, (windows * dz[..., None]).sum((0, 2))


def lora(x, w, a, b):
    low = x @ a.T
    return torch.addmm(x @ w.T, low, b.T, alpha=2.0), low


def lora_back(bug, dy, x, w, a, b, low):  # bug: the small adapter's share of dx is not scaled
    g = dy @ b
    return torch.addmm(dy @ w, g, a, alpha=1 if bug else 2), dy.T @ x, 2 * g.T @ x, 2 * dy.T @ low


def dropout_add(x, residual):
    generator = torch.Generator().manual_seed(5)
    keep = torch.rand(x.shape, generator=generator) > 0.05
    return residual + x * keep / 0.95, keep


def dropout_add_back(bug, dy, x, residual, keep):  # bug: 1 + p for 1 / (1 - p)
    return dy * keep * 1.05 if bug else dy * keep / 0.95, dy


def snake(x, alpha):
    return (x + torch.sin(alpha * x) ** 2 / alpha,)


def snake_back(bug, dy, x, alpha):  # bug: a small-angle branch that reaches too far
    x, alpha = up(x), up(alpha)
    t = alpha * x
    s = torch.where(t.abs() < 0.1, 2 * t, (2 * t).sin()) if bug else (2 * t).sin()
    return dy * (1 + s), (dy * (x * (2 * t).sin() / alpha - t.sin() ** 2 / alpha**2)).sum(0)


def fuse(forward, backward, bug):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            out, *saved = forward(*inputs)
            ctx.save_for_backward(*inputs, *saved)
            return out

        @staticmethod
        def backward(ctx, dy):
            saved = ctx.saved_tensors
            grads = backward(bug, dy, *saved)
            return tuple(g if g is None else g.to(x.dtype) for g, x in zip(grads, saved))

    return Fused.apply


def pairs():
    """Yield each forward with its backward and its inputs."""
    rng = torch.Generator().manual_seed(0)

    def r(*shape, scale=1.0, shift=0.0, dtype=BF16):
        return (torch.randn(shape, generator=rng) * scale + shift).to(dtype).requires_grad_()

    def ids(high, *shape):
        return torch.randint(high, shape, generator=rng)

    targets = ids(101, 19).index_fill(0, torch.tensor([3, 18]), -100)
    mask = torch.arange(21) < torch.tensor([21, 21, 13, 21, 21])[:, None]
    decay = r(2, 27, scale=0.02, shift=-0.1)
    yield gemma_norm, gemma_norm_back, (r(65, 96), r(96, scale=0.1))
    yield group_norm, group_norm_back, (r(3, 16, 49, shift=0.5), r(16, scale=0.2, shift=1))
    yield geglu, geglu_back, (r(17, 88), r(17, 88))
    yield clamped_swiglu, clamped_swiglu_back, (r(23, 72, scale=2.5), r(23, 72, scale=2.5))
    yield z_loss, z_loss_back, (r(19, 101, scale=2), targets)
    yield distill, distill_back, (r(11, 67, dtype=FP16), r(11, 67, dtype=FP16))
    yield focal, focal_back, (r(31, 20, scale=3), ids(2, 31, 20))
    yield window_attention, window_attention_back, (r(2, 37, 16), r(2, 37, 16), r(2, 37, 16))
    yield sink_attention, sink_attention_back, (r(4, 21, 16), r(21, 16), r(21, 16), r(4))
    yield rotary, rotary_back, (r(2, 3, 29, 24),)
    yield gated_scan, gated_scan_back, (r(2, 35, 12), r(2, 35, 12))
    yield decay_attention, decay_attention_back, (r(2, 27, 8), r(2, 27, 8), r(2, 27, 8), decay)
    yield router, router_back, (r(45, 16),)
    yield combine, combine_back, (r(200, 24, dtype=FP16), r(13, 2, dtype=FP16), ids(200, 13, 2))
    yield gem_pool, gem_pool_back, (r(3, 10, 7, 7), r(1, scale=0, shift=3))
    yield masked_pool, masked_pool_back, (r(5, 21, 40, dtype=FP16), mask)
    yield causal_conv, causal_conv_back, (r(2, 12, 75), r(12, 4, scale=0.5))
    yield lora, lora_back, (r(18, 48), r(40, 48, scale=0.15), r(4, 48, scale=0.1), r(40, 4) / 300)
    yield dropout_add, dropout_add_back, (r(25, 56), r(25, 56))
    yield snake, snake_back, (r(33, 20, dtype=FP16), r(20, scale=0.2, shift=1, dtype=FP16))


def cases():
    """Yield (name, is_right, function, inputs)."""
    for forward, backward, inputs in pairs():
        for bug in (False, True):
            fresh = tuple(x.detach().clone().requires_grad_(x.requires_grad) for x in inputs)
            name = f"{forward.__name__}-{'wrong' if bug else 'right'}"
            yield name, not bug, fuse(forward, backward, bug), fresh
