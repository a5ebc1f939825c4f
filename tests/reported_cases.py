"""Pairs of a right and a wrong backward, modelled on public reports of wrong gradients.

The cases are model-written and model-labelled, and verified against PyTorch autograd in float64.
Each takes the mistake from the report that it cites, and none of the code. Where a report gives
the symptom without the faulty formula, the wrong backward is a reconstruction.
"""

import functools
import math

import gradient_cases
import numpy as np

BUILDERS = []
load = functools.partial(gradient_cases.load, builders=BUILDERS)

F16, F32 = np.float16, np.float32
EPS = 1e-5


def reported(build):
    BUILDERS.append(build)
    return build


def _normal(rng, shape, dtype=np.float64, scale=1.0, mean=0.0):
    return (mean + scale * rng.standard_normal(shape)).astype(dtype)


def _pair(backward):
    """Split a backward with a `bug` switch into the right one and the wrong one."""

    def right(*args):
        return backward(*args, bug=False)

    def wrong(*args):
        return backward(*args, bug=True)

    return right, wrong


def _widened(kernel):
    """Load float16 into float32 and round on the store, as half-precision kernels do."""

    def run(*args, **options):
        dtype = args[0].dtype
        out = kernel(*(a.astype(F32) if a.dtype == F16 else a for a in args), **options)
        return tuple(g.astype(dtype) for g in out) if isinstance(out, tuple) else out.astype(dtype)

    return run


def _sum(x):
    return x.sum(-1, keepdims=True)


def _mean(x):
    return x.mean(-1, keepdims=True)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / _sum(e)


def _cross_entropy(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]


def _cross_entropy_grad(logits, labels):
    grad = _softmax(logits)
    grad[np.arange(len(labels)), labels] -= 1
    return grad


def _rms(x):
    """The RMS-normalised rows, and their reciprocal scale."""
    r = 1 / np.sqrt(_mean(x * x) + EPS)
    return x * r, r


def _standardise(x):
    return _rms(x - _mean(x))


def _standardise_grad(x, g):
    h, r = _standardise(x)
    return r * (g - _mean(g) - h * _mean(g * h))


def _attention_weights(q, k):
    return _softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]))


def _rotation(q):
    w, x, y, z = q.T
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return np.stack([np.stack(row, -1) for row in rows], -2)


# Losses


@reported
def logit_penalty_unscaled(rng):
    """Penalty ignores dy. https://github.com/fla-org/flash-linear-attention/pull/963"""
    logits, labels = _normal(rng, (32, 200), F32, 3), rng.integers(0, 200, 32)

    def forward(logits, labels):
        return np.asarray((_cross_entropy(logits, labels) + 0.5e-4 * logits.max(-1) ** 2).mean())

    def backward(logits, labels, dy, bug):
        n = len(labels)
        penalty = np.zeros_like(logits)
        penalty[np.arange(n), logits.argmax(-1)] = 1e-4 / n * logits.max(-1)
        grad = _cross_entropy_grad(logits, labels) / n * dy
        return grad + (penalty if bug else penalty * dy), None

    return (logits, labels), forward, *_pair(backward)


@reported
def saved_softmax_overwritten(rng):
    """The loss overwrites a saved softmax. https://github.com/linkedin/Liger-Kernel/pull/1251"""
    x, labels = _normal(rng, (8, 16), F32), rng.integers(0, 16, 8)

    def forward(x, labels):
        return np.asarray(_cross_entropy(_softmax(x), labels).mean())

    def backward(x, labels, dy, bug):
        p = _softmax(x)
        g = _cross_entropy_grad(p, labels) / len(labels) * dy
        saved = g if bug else p
        return saved * (g - _sum(g * saved)), None

    return (x, labels), forward, *_pair(backward)


@reported
def linear_cross_entropy_first_dy(rng):
    """Every token is scaled by dy[0]. https://github.com/linkedin/Liger-Kernel/pull/1298"""
    x, w = _normal(rng, (48, 64), F32), _normal(rng, (500, 64), F32, 0.125)
    labels = rng.integers(0, 500, 48)

    def forward(x, w, labels):
        return _cross_entropy(x @ w.T, labels)

    def backward(x, w, labels, dy, bug):
        g = _cross_entropy_grad(x @ w.T, labels) * (dy[0] if bug else dy[:, None])
        return g @ w, g.T @ x, None

    return (x, w, labels), forward, *_pair(backward)


@reported
def bce_at_zero_logit(rng):
    """The abs and clamp form loses 0.5 at 0. https://github.com/pytorch/pytorch/issues/2298"""
    x, target = _normal(rng, 12), rng.integers(0, 2, 12)
    x[rng.choice(12, 2, replace=False)] = 0

    def forward(x, target):
        return np.maximum(x, 0) - x * target.astype(x.dtype) + np.log1p(np.exp(-np.abs(x)))

    def right(x, target, dy):
        return dy * (_sigmoid(x) - target.astype(x.dtype)), None

    def wrong(x, target, dy):
        step = (x > 0).astype(x.dtype)
        return dy * (step - target.astype(x.dtype) - np.sign(x) * _sigmoid(-np.abs(x))), None

    return (x, target), forward, right, wrong


@reported
def ctc_assumes_log_softmax(rng):
    """Differentiates an absent log-softmax too. https://github.com/pytorch/pytorch/issues/52241"""
    log_probs = np.log(_softmax(_normal(rng, (6, 4))))
    labels = rng.integers(1, 4, 2)

    def lattice(log_probs, labels):
        states = np.zeros(2 * len(labels) + 1, int)
        states[1::2] = labels
        n = len(states)
        moves = np.eye(n, dtype=log_probs.dtype) + np.eye(n, k=1, dtype=log_probs.dtype)
        for s in range(1, n - 2, 2):
            moves[s, s + 2] = states[s] != states[s + 2]
        p = np.exp(log_probs)[:, states]
        alpha, beta = np.zeros_like(p), np.zeros_like(p)
        alpha[0, :2], beta[-1, -2:] = p[0, :2], 1
        for t in range(1, len(p)):
            alpha[t] = (alpha[t - 1] @ moves) * p[t]
            beta[-t - 1] = moves @ (beta[-t] * p[-t])
        return states, alpha * beta

    def forward(log_probs, labels):
        return np.asarray(-np.log(lattice(log_probs, labels)[1][-1].sum()))

    def backward(log_probs, labels, dy, bug):
        states, mass = lattice(log_probs, labels)
        grad = -(mass / _sum(mass)) @ np.eye(log_probs.shape[1], dtype=mass.dtype)[states]
        return dy * (grad + np.exp(log_probs) if bug else grad), None

    return (log_probs, labels), forward, *_pair(backward)


# Normalisation


@reported
def rms_norm_row_term_by_column(rng):
    """A row's term is broadcast by column. https://github.com/BobMcDear/attorch/issues/17"""
    x = _normal(rng, (2048, 2), F32)

    def forward(x):
        return _rms(x)[0]

    def backward(x, dy, bug):
        h, r = _rms(x)
        term = _mean(dy * h)
        if bug:  # square blocks of two rows
            term = np.repeat(term.reshape(-1, 2), 2, axis=0)
        return (r * (dy - h * term),)

    return (x,), forward, *_pair(backward)


@reported
def layer_norm_last_block_dropped(rng):
    """dw and db lose the last partial block. https://github.com/BobMcDear/attorch/issues/18"""
    x = _normal(rng, (2049, 48), F32)
    w, b = _normal(rng, 48, F32, 0.2, 1), _normal(rng, 48, F32, 0.2)

    def forward(x, w, b):
        return _standardise(x)[0] * w + b

    def backward(x, w, b, dy, bug):
        rows = len(x) // 2 * 2 if bug else len(x)
        dw = (dy * _standardise(x)[0])[:rows].sum(0)
        return _standardise_grad(x, dy * w), dw, dy[:rows].sum(0)

    return (x, w, b), forward, *_pair(backward)


@reported
def layer_norm_sums_whole_block(rng):
    """Row sums run over a block of rows. https://github.com/flagos-ai/FlagGems/pull/59"""
    x, w = _normal(rng, (16, 1024), F32), _normal(rng, 1024, F32, 0.2, 1)

    def forward(x, w):
        return _standardise(x)[0] * w

    def backward(x, w, dy, bug):
        h, r = _standardise(x)
        g = dy * w
        terms = _mean(g), _mean(g * h)
        if bug:
            terms = [np.repeat(_sum(t.reshape(-1, 2)), 2, axis=0) for t in terms]
        return r * (g - terms[0] - h * terms[1]), (dy * h).sum(0)

    return (x, w), forward, *_pair(backward)


@reported
def parallel_norm_row_scale_missing(rng):
    """The second branch lacks its row scale. https://github.com/state-spaces/mamba/pull/1023"""
    x, x1 = _normal(rng, (24, 192), F32), _normal(rng, (24, 192), F32)
    scale = rng.uniform(0.5, 1.5, (2, 24, 1)).astype(F32)

    def forward(x, x1, scale):
        return _standardise(x * scale[0] + x1 * scale[1])[0]

    def backward(x, x1, scale, dy, bug):
        g = _standardise_grad(x * scale[0] + x1 * scale[1], dy)
        return g * scale[0], g if bug else g * scale[1], np.stack([_sum(g * x), _sum(g * x1)])

    return (x, x1, scale), forward, *_pair(backward)


@reported
def prenorm_residual_added_early(rng):
    """The residual's dy goes through the norm. https://github.com/Dao-AILab/quack/pull/53"""
    x, residual = _normal(rng, (32, 256), F32), _normal(rng, (32, 256), F32)

    def forward(x, residual):
        return np.stack([_rms(x + residual)[0], x + residual])

    def backward(x, residual, dy, bug):
        h, r = _rms(x + residual)
        g = dy[0] + dy[1] if bug else dy[0]
        dx = r * (g - h * _mean(g * h))
        if not bug:
            dx += dy[1]
        return dx, dx.copy()

    return (x, residual), forward, *_pair(backward)


@reported
def rms_norm_weight_missing_from_sum(rng):
    """The row sum lacks the weight. https://github.com/karpathy/llm.c/pull/763"""
    x, w = _normal(rng, (128, 768)), _normal(rng, 768, scale=0.1, mean=1)

    def forward(x, w):
        return _rms(x)[0] * w

    def backward(x, w, dy, bug):
        h, r = _rms(x)
        return r * (dy * w - h * _mean((dy if bug else dy * w) * h)), (dy * h).sum(0)

    return (x, w), forward, *_pair(backward)


@reported
def batch_norm_eval_as_training(rng):
    """Eval mode gets the training formula. https://github.com/pytorch/xla/issues/913"""
    x, w = rng.random((4, 5, 3)), _normal(rng, (5, 1), scale=0.2, mean=1)
    r = 1 / math.sqrt(1 + EPS)  # fresh running statistics: mean 0, variance 1

    def forward(x, w):
        return x * r * w

    def backward(x, w, dy, bug):
        h, g = x * r, dy * w
        if bug:
            g = g - g.mean((0, 2), keepdims=True) - h * (g * h).mean((0, 2), keepdims=True)
        return g * r, (dy * h).sum((0, 2))[:, None]

    return (x, w), forward, *_pair(backward)


@reported
def l2_normalize_eps_neglected(rng):
    """norm + eps stands in for norm. https://github.com/chainer/chainer/pull/4190"""
    x = _normal(rng, (6, 10), scale=0.01)

    def forward(x):
        return x / (np.sqrt(_sum(x * x)) + EPS)

    def backward(x, dy, bug):
        norm = np.sqrt(_sum(x * x))
        padded = norm + EPS
        return (dy / padded - x * _sum(x * dy) / (padded**2 * (padded if bug else norm)),)

    return (x,), forward, *_pair(backward)


# Attention, experts and scans


@reported
def attention_backward_always_causal(rng):
    """Full attention gets a causal backward. https://github.com/triton-lang/triton/pull/8565"""
    q, k, v = (_normal(rng, (2, 128, 64), F16, 0.5) for _ in range(3))

    @_widened
    def forward(q, k, v):
        return _attention_weights(q, k) @ v

    @_widened
    def backward(q, k, v, dy, bug):
        p = _attention_weights(q, k)
        delta = _sum(dy * (p @ v))
        if bug:
            p = np.tril(p)
        ds = p * (dy @ v.swapaxes(-1, -2) - delta) / math.sqrt(q.shape[-1])
        return ds @ k, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ dy

    return (q, k, v), forward, *_pair(backward)


@reported
def attention_dq_value_channels_masked(rng):
    """dq crops v. https://github.com/XunhaoLai/native-sparse-attention-triton/issues/27"""
    q, k = _normal(rng, (2, 40, 32), F16), _normal(rng, (2, 40, 32), F16)
    v = _normal(rng, (2, 40, 64), F16)

    @_widened
    def forward(q, k, v):
        return _attention_weights(q, k) @ v

    @_widened
    def backward(q, k, v, dy, bug):
        p = _attention_weights(q, k)
        delta = _sum(dy * (p @ v))

        def scores_grad(width):
            dp = dy[..., :width] @ v[..., :width].swapaxes(-1, -2)
            return p * (dp - delta) / math.sqrt(q.shape[-1])

        ds = scores_grad(v.shape[-1])
        dq = (scores_grad(q.shape[-1]) if bug else ds) @ k
        return dq, ds.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ dy

    return (q, k, v), forward, *_pair(backward)


@reported
def swiglu_dx_loses_one_product(rng):
    """dx keeps one of its two products. https://github.com/linkedin/Liger-Kernel/pull/1413"""
    x = _normal(rng, (32, 64), F16)
    w_gate, w_up = (_normal(rng, (64, 96), F16, 0.125) for _ in range(2))

    @_widened
    def forward(x, w_gate, w_up):
        gate = x @ w_gate
        return gate * _sigmoid(gate) * (x @ w_up)

    @_widened
    def backward(x, w_gate, w_up, dy, bug):
        gate, up = x @ w_gate, x @ w_up
        s = _sigmoid(gate)
        d_gate, d_up = dy * up * s * (1 + gate * (1 - s)), dy * gate * s
        dx = d_up @ w_up.T
        if not bug:
            dx += d_gate @ w_gate.T
        return dx, x.T @ d_gate, x.T @ d_up

    return (x, w_gate, w_up), forward, *_pair(backward)


@reported
def scan_carry_between_blocks(rng):
    """Decay scales the block, not the carry. https://github.com/proger/accelerated-scan/pull/15"""
    gates, x = rng.uniform(0.98, 1, (256, 6)).astype(F32), _normal(rng, (256, 6), F32)
    block = 128

    def forward(gates, x):
        h = x.copy()
        for t in range(1, len(x)):
            h[t] += gates[t] * h[t - 1]
        return h

    def backward(gates, x, dy, bug):
        decay, g = np.roll(gates, -1, 0)[::-1], dy[::-1].copy()  # in reversed time
        carry, carried_decay = np.zeros_like(x[0]), np.ones_like(x[0])
        for start in range(0, len(x), block):
            part = slice(start, start + block)
            local, products = forward(decay[part], g[part]), np.cumprod(decay[part], 0)
            g[part] = local * carried_decay + carry if bug else local + carry * products
            carry, carried_decay = g[part][-1], carried_decay * products[-1]
        dx = g[::-1].copy()
        d_gates = np.zeros_like(gates)
        d_gates[1:] = dx[1:] * forward(gates, x)[:-1]
        return d_gates, dx

    return (gates, x), forward, *_pair(backward)


@reported
def shared_layer_activations_swapped(rng):
    """Two calls swap their saved inputs. https://github.com/PaddlePaddle/Paddle/issues/43645"""
    first, second, w = (_normal(rng, shape, F32) for shape in [(2, 3), (2, 3), (3, 2)])

    def forward(first, second, w):
        return 2 * (second @ w) + first @ w

    def backward(first, second, w, dy, bug):
        if bug:
            first, second = second, first
        return dy @ w.T, 2 * dy @ w.T, first.T @ dy + 2 * second.T @ dy

    return (first, second, w), forward, *_pair(backward)


# Convolution, pooling and resampling


@reported
def conv_kernel_strides_ignored(rng):
    """A transposed kernel is read as dense. https://github.com/huggingface/candle/issues/3735"""
    x, w = _normal(rng, (2, 4, 9, 9), F32), _normal(rng, (4, 4, 2, 2), F32)

    def windows(x):
        return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))

    def forward(x, w):
        return np.einsum("nchwij,coij->nohw", windows(x), w)

    def backward(x, w, dy, bug):
        kernel = w if bug else w.swapaxes(0, 1)
        dx = np.zeros_like(x)
        height, width = dy.shape[2:]
        for i, j in np.ndindex(2, 2):
            patch = np.einsum("nohw,oc->nchw", dy, kernel[..., i, j])
            dx[..., i : i + height, j : j + width] += patch
        return dx, np.einsum("nchwij,nohw->coij", windows(x), dy)

    return (x, w), forward, *_pair(backward)


def _averaging(size, spans, dtype, divisor=None):
    """A matrix whose rows average the given spans of an axis."""
    matrix = np.zeros((len(spans), size), dtype)
    for row, (start, stop) in zip(matrix, spans, strict=True):
        row[start:stop] = 1 / (divisor or stop - start)
    return matrix


@reported
def avg_pool_overhang_divisor(rng):
    """Clipped windows use the full divisor. https://github.com/tracel-ai/burn/issues/5604"""
    x = _normal(rng, (2, 8, 33, 33))
    spans = [(i, min(i + 2, 33)) for i in range(0, 33, 2)]

    def forward(x):
        m = _averaging(33, spans, x.dtype)
        return m @ x @ m.T

    def backward(x, dy, bug):
        m = _averaging(33, spans, x.dtype, 2 if bug else None)
        return (m.T @ dy @ m,)

    return (x,), forward, *_pair(backward)


@reported
def adaptive_pool_fixed_divisor(rng):
    """Every bin divides by ceil(in / out). https://github.com/PaddlePaddle/Paddle/pull/74077"""
    x = _normal(rng, (2, 3, 32, 32))
    spans = [(i * 32 // 7, math.ceil((i + 1) * 32 / 7)) for i in range(7)]

    def forward(x):
        m = _averaging(32, spans, x.dtype)
        return m @ x @ m.T

    def backward(x, dy, bug):
        m = _averaging(32, spans, x.dtype, math.ceil(32 / 7) if bug else None)
        return (m.T @ dy @ m,)

    return (x,), forward, *_pair(backward)


@reported
def sliding_max_last_write_wins(rng):
    """Overlapping windows share one gate. https://github.com/ahrefs/ocannl/issues/512"""
    x = _normal(rng, 24)

    def forward(x):
        return np.maximum(x[:-1], x[1:])

    def backward(x, dy, bug):
        left = x[:-1] >= x[1:]
        right = np.append(left[1:], ~left[-1]) if bug else ~left
        dx = np.zeros_like(x)
        dx[:-1] += dy * left
        dx[1:] += dy * right
        return (dx,)

    return (x,), forward, *_pair(backward)


@reported
def max_pool_height_dilation_twice(rng):
    """Width uses the height's dilation. https://github.com/tracel-ai/burn/pull/4466"""
    x = _normal(rng, (2, 8, 10), F32)
    taps = [(i, 2 * j) for i, j in np.ndindex(3, 3)]  # dilation (1, 2)

    def windows(x):
        return np.stack([x[:, i : i + 6, j : j + 6] for i, j in taps])

    def forward(x):
        return windows(x).max(0)

    def backward(x, dy, bug):
        winner, dx = windows(x).argmax(0), np.zeros_like(x)
        reach = 3 * (1 if bug else 2)  # how far left a pixel looks for its windows
        for tap, (i, j) in enumerate(taps):
            if j <= reach:
                dx[:, i : i + 6, j : j + 6] += dy * (winner == tap)
        return (dx,)

    return (x,), forward, *_pair(backward)


@reported
def nearest_downsample_wrong_corner(rng):
    """dy lands on the bottom-right pixel. https://github.com/pytorch/pytorch/issues/38985"""
    x = _normal(rng, (1, 3, 64, 64))

    def forward(x):
        return x[..., ::4, ::4].copy()

    def backward(x, dy, bug):
        dx, corner = np.zeros_like(x), 3 if bug else 0
        dx[..., corner::4, corner::4] = dy
        return (dx,)

    return (x,), forward, *_pair(backward)


@reported
def upsample_overwrites_gradient(rng):
    """Assigns where it must accumulate. https://github.com/huggingface/candle/pull/3507"""
    x = _normal(rng, (2, 3, 10), F32)

    def forward(x):
        return np.concatenate([np.repeat(x, 2, -1), x * x], -1)

    def backward(x, dy, bug):
        n = x.shape[-1]
        pooled = dy[..., : 2 * n].reshape(*x.shape, 2).sum(-1)
        return (pooled if bug else pooled + 2 * x * dy[..., 2 * n :],)

    return (x,), forward, *_pair(backward)


@reported
def grid_sample_border_as_zeros(rng):
    """The far edge is treated as zero-padded. https://github.com/pytorch/pytorch/issues/23925"""
    image = np.arange(5.0) + _normal(rng, (3, 5), scale=0.1)
    grid = rng.uniform(-0.95, 0.95, 8)
    grid[-1] = 1  # a kink: the right backward gives the outer slope, zero, as PyTorch does

    def locate(grid):
        position = np.clip((grid + 1) * 2, 0, 4)
        low = np.floor(position)
        return low.astype(int), position - low

    def forward(image, grid):
        low, t = locate(grid)
        return image[:, low] * (1 - t) + image[:, np.minimum(low + 1, 4)] * t

    def backward(image, grid, dy, bug):
        low, t = locate(grid)
        d_image = np.zeros_like(image)
        np.add.at(d_image.T, low, (dy * (1 - t)).T)
        np.add.at(d_image.T, np.minimum(low + 1, 4), (dy * t).T)
        padded = np.pad(image, [(0, 0), (0, 1)], "constant" if bug else "edge")
        slope = 2 * (padded[:, low + 1] - padded[:, low])
        return d_image, (dy * slope).sum(0) * (np.abs(grid) <= 1)

    return (image, grid), forward, *_pair(backward)


@reported
def irfft_odd_length_nyquist(rng):
    """Odd length gets a Nyquist bin. https://github.com/ooples/AiDotNet.Tensors/pull/911"""
    real, imag = _normal(rng, (4, 128)), _normal(rng, (4, 128))
    n = 255

    def forward(real, imag):
        return np.fft.irfft(real + 1j * imag, n).astype(real.dtype)

    def backward(real, imag, dy, bug):
        spectrum = np.fft.rfft(dy) / n
        spectrum[:, 1 : -1 if bug else None] *= 2
        return spectrum.real.astype(real.dtype), spectrum.imag.astype(imag.dtype)

    return (real, imag), forward, *_pair(backward)


# Indexing and products


@reported
def scatter_keeps_overwritten_rows(rng):
    """Overwritten rows keep a gradient. https://github.com/PaddlePaddle/Paddle/pull/30604"""
    x, updates = _normal(rng, (1000, 50)), _normal(rng, (3, 50))
    index = rng.choice(1000, 3, replace=False)

    def forward(x, index, updates):
        out = x.copy()
        out[index] = updates
        return out

    def backward(x, index, updates, dy, bug):
        dx = dy.copy()
        if not bug:
            dx[index] = 0
        return dx, None, dy[index]

    return (x, index, updates), forward, *_pair(backward)


@reported
def take_buffer_not_cleared(rng):
    """Adds to the last step's gradient. https://github.com/apache/mxnet/pull/20166"""
    x, index = _normal(rng, (4, 30, 5), F32), rng.integers(0, 30, 6)
    stale = np.zeros_like(x)
    np.add.at(stale, (slice(None), index), _normal(rng, (4, 6, 5), F32))

    def forward(x, index):
        return x[:, index]

    def backward(x, index, dy, bug):
        dx = stale.astype(x.dtype) if bug else np.zeros_like(x)
        np.add.at(dx, (slice(None), index), dy)
        return dx, None

    return (x, index), forward, *_pair(backward)


@reported
def embedding_accumulates_in_half(rng):
    """Repeated rows are summed in float16. https://github.com/apache/mxnet/issues/17703"""
    table, index = _normal(rng, (8, 1), F16), rng.integers(0, 8, 100_000)

    def forward(table, index):
        return table[index]

    def backward(table, index, dy, bug):
        total = np.zeros(table.shape, table.dtype if bug else np.promote_types(table.dtype, F32))
        np.add.at(total, index, dy.astype(total.dtype))
        return total.astype(table.dtype), None

    return (table, index), forward, *_pair(backward)


@reported
def cumprod_zero_gets_nothing(rng):
    """0 / 0 becomes 0 at a zero. https://github.com/tensorflow/tensorflow/issues/119430"""
    x = rng.uniform(0.5, 2, (5, 7))
    x[rng.integers(5), rng.integers(7)] = 0

    def forward(x):
        return np.cumprod(x, -1)

    def right(x, dy):
        before, tail = np.ones_like(x), dy.copy()
        before[:, 1:] = np.cumprod(x[:, :-1], -1)
        for i in reversed(range(x.shape[1] - 1)):
            tail[:, i] += x[:, i + 1] * tail[:, i + 1]
        return (before * tail,)

    def wrong(x, dy):
        total = np.cumsum((forward(x) * dy)[:, ::-1], -1)[:, ::-1]
        return (np.divide(total, x, out=np.zeros_like(x), where=x != 0),)

    return (x,), forward, right, wrong


@reported
def cross_second_sign(rng):
    """The second gradient's sign is flipped. https://github.com/tracel-ai/burn/pull/4069"""
    a, b = _normal(rng, (2, 3)), _normal(rng, (2, 3))

    def forward(a, b):
        return np.cross(a, b)

    def backward(a, b, dy, bug):
        return np.cross(b, dy), np.cross(a, dy) if bug else np.cross(dy, a)

    return (a, b), forward, *_pair(backward)


# Elementwise functions


@reported
def softplus_threshold_on_output(rng):
    """The threshold tests the output. https://github.com/pytorch/pytorch/issues/55587"""
    x = _normal(rng, 400, scale=2)
    threshold = 2

    def forward(x):
        return np.where(x > threshold, x, np.logaddexp(x, 0))

    def backward(x, dy, bug):
        return (np.where((forward(x) if bug else x) > threshold, dy, dy * _sigmoid(x)),)

    return (x,), forward, *_pair(backward)


@reported
def elu_negative_alpha(rng):
    """The output's sign picks the branch. https://github.com/pytorch/pytorch/pull/49272"""
    x = _normal(rng, 20)
    alpha = -2

    def forward(x):
        return np.where(x > 0, x, alpha * np.expm1(x))

    def backward(x, dy, bug):
        y = forward(x)
        return (np.where((y if bug else x) > 0, dy, dy * (y + alpha)),)

    return (x,), forward, *_pair(backward)


@reported
def silu_sigmoid_by_division(rng):
    """The sigmoid, as y / x, is NaN at 0. https://github.com/huggingface/candle/pull/2083"""
    x = _normal(rng, (16, 64), F32)
    x[rng.integers(16), -4:] = 0

    def forward(x):
        return x * _sigmoid(x)

    def backward(x, dy, bug):
        with np.errstate(invalid="ignore"):
            s = forward(x) / x if bug else _sigmoid(x)
        return (dy * s * (1 + x * (1 - s)),)

    return (x,), forward, *_pair(backward)


@reported
def bessel_i0_slope_at_zero(rng):
    """The slope at 0 is 1, not 0. https://github.com/jax-ml/jax/issues/11479"""
    x = rng.uniform(-3, 3, 9)
    x[rng.integers(9)] = 0

    def forward(x):
        return np.i0(x).astype(x.dtype)

    def backward(x, dy, bug):
        term = i1 = x / 2
        for k in range(1, 30):
            term = term * x * x / (4 * k * (k + 1))
            i1 = i1 + term
        return (dy * (np.where(x == 0, 1, i1) if bug else i1),)

    return (x,), forward, *_pair(backward)


@reported
def digamma_reflection_lost(rng):
    """Half-integers lose the reflection term. https://github.com/jax-ml/jax/issues/37635"""
    x = (-rng.choice(np.arange(16, 25), 3, replace=False) - 0.5).astype(F32)

    def forward(x):  # reflection and an asymptotic series, for x below -15
        z = 1 - x
        u = 1 / (z * z)
        series = u * (1 / 12 - u * (1 / 120 - u * (1 / 252 - u * (1 / 240 - u / 132))))
        angle = math.pi * (x - np.floor(x))
        return np.log(z) - 0.5 / z - series - math.pi * np.cos(angle) / np.sin(angle)

    def backward(x, dy, bug):
        z, fraction = 1 - x, x - np.floor(x)
        u = 1 / (z * z)
        series = u * (1 / 6 - u * (1 / 30 - u * (1 / 42 - u * (1 / 30 - u * 5 / 66))))
        reflection = (math.pi / np.sin(math.pi * fraction)) ** 2
        if bug:
            reflection = np.where(fraction == 0.5, 0, reflection)
        return (dy * (reflection - (1 + 0.5 / z + series) / z),)

    return (x,), forward, *_pair(backward)


@reported
def sinc_cancels_near_zero(rng):
    """The quotient rule cancels near 0. https://github.com/jax-ml/jax/issues/40629"""
    x = rng.uniform(-3, 3, 64)
    x[::4] = rng.uniform(1, 9, 16) * 1e-16  # what rounding leaves of an intended zero

    def forward(x):
        return np.sinc(x)

    def backward(x, dy, bug):
        z = math.pi * x
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = np.cos(z) / z - np.sin(z) / (z * z)
        series = sum(
            (-1) ** k * 2 * k / math.factorial(2 * k + 1) * z ** (2 * k - 1) for k in range(1, 9)
        )
        return (dy * math.pi * np.where(z == 0 if bug else np.abs(z) < 0.5, series, slope),)

    return (x,), forward, *_pair(backward)


@reported
def arctan2_partials_summed(rng):
    """The first gradient sums both partials. https://github.com/ml-explore/mlx/issues/2451"""
    a, b = (rng.uniform(1, 5, 4).astype(F32) for _ in range(2))

    def forward(a, b):
        return np.arctan2(a, b)

    def backward(a, b, dy, bug):
        g = dy / (a * a + b * b)
        return g * (b - a if bug else b), -g * a

    return (a, b), forward, *_pair(backward)


@reported
def arctan2_reciprocal_overflows(rng):
    """1 / (a*a + b*b) overflows float16. https://github.com/pytorch/pytorch/issues/193040"""
    a, b = (rng.uniform(1.5e-3, 5e-3, 32).astype(F16) for _ in range(2))

    def forward(a, b):
        return np.arctan2(a, b)

    @_widened
    def right(a, b, dy):
        square = a * a + b * b
        return dy * b / square, -dy * a / square

    def wrong(a, b, dy):
        with np.errstate(all="ignore"):
            reciprocal = 1 / (a * a + b * b)
            return dy * b * reciprocal, -dy * a * reciprocal

    return (a, b), forward, right, wrong


@reported
def divide_square_overflows(rng):
    """b * b overflows, so db is 0. https://github.com/nntrainer/nntrainer/issues/4336"""
    a, b = ((rng.uniform(0.5, 2, 6) * 1e20).astype(F32) for _ in range(2))

    def forward(a, b):
        return a / b

    def backward(a, b, dy, bug):
        with np.errstate(over="ignore"):
            return dy / b, -dy * a / (b * b) if bug else -dy * (a / b) / b

    return (a, b), forward, *_pair(backward)


# Linear algebra


@reported
def determinant_of_zero(rng):
    """A zero 1 x 1 matrix gets 0, not 1. https://github.com/pytorch/pytorch/issues/80761"""
    a = _normal(rng, (3, 1, 1))
    a[rng.integers(3)] = 0

    def forward(a):
        return np.linalg.det(a)

    def backward(a, dy, bug):
        cofactor = (a != 0).astype(a.dtype) if bug else np.ones_like(a)
        return (dy[:, None, None] * cofactor,)

    return (a,), forward, *_pair(backward)


def _positive_definite(rng, n):
    m = _normal(rng, (n, n))
    return m @ m.T / n + np.eye(n)


@reported
def gaussian_covariance_sign(rng):
    """The covariance gradient is negated. https://github.com/HIPS/autograd/pull/412"""
    x, cov = _normal(rng, (10, 4)), _positive_definite(rng, 4)

    def forward(x, cov):
        cov = (cov + cov.T) / 2
        distance = (x * np.linalg.solve(cov, x.T).T).sum(-1)
        return -0.5 * (distance + np.linalg.slogdet(2 * math.pi * cov)[1])

    def backward(x, cov, dy, bug):
        precision = np.linalg.inv((cov + cov.T) / 2)
        z = x @ precision
        d_cov = 0.5 * ((z.T * dy) @ z - dy.sum() * precision)
        return -z * dy[:, None], -d_cov if bug else d_cov

    return (x, cov), forward, *_pair(backward)


@reported
def cholesky_unread_triangle(rng):
    """The unread triangle gets a gradient. https://github.com/jax-ml/jax/issues/40421"""
    a = _positive_definite(rng, 6)

    def forward(a):
        return np.linalg.cholesky(np.triu(a) + np.triu(a, 1).T).T

    def backward(a, dy, bug):
        u = forward(a)
        inverse = np.linalg.inv(u)
        middle = np.triu(np.triu(dy) @ u.T)
        middle[np.diag_indices(len(a))] /= 2
        grad = inverse @ middle @ inverse.T
        return (grad if bug else np.triu(grad) + np.tril(grad, -1).T,)

    return (a,), forward, *_pair(backward)


@reported
def unit_triangular_diagonal(rng):
    """The ignored diagonal gets a gradient. https://github.com/pymc-devs/pytensor/issues/1230"""
    a, b = _normal(rng, (40, 40), scale=0.15), _normal(rng, (40, 3))

    def unit_lower(a):
        return np.tril(a, -1) + np.eye(len(a), dtype=a.dtype)

    def forward(a, b):
        return np.linalg.solve(unit_lower(a), b)

    def backward(a, b, dy, bug):
        db = np.linalg.solve(unit_lower(a).T, dy)
        return np.tril(-db @ forward(a, b).T, 0 if bug else -1), db

    return (a, b), forward, *_pair(backward)


# Geometry and splatting


@reported
def quaternion_normalisation_skipped(rng):
    """Normalising has no backward. https://github.com/nerfstudio-project/gsplat/issues/153"""
    q = _normal(rng, (500, 4), F32)

    def forward(q):
        return _rotation(q / np.sqrt(_sum(q * q)))

    def backward(q, dy, bug):
        norm = np.sqrt(_sum(q * q))
        unit = q / norm
        w, v = unit[:, :1], unit[:, 1:]
        skew = (dy - dy.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0]]
        trace = np.trace(dy, axis1=1, axis2=2)[:, None]
        dv = w * skew + np.einsum("nij,nj->ni", dy + dy.swapaxes(1, 2), v) - 2 * trace * v
        g = 2 * np.concatenate([_sum(v * skew), dv], -1)
        return (g if bug else (g - unit * _sum(g * unit)) / norm,)

    return (q,), forward, *_pair(backward)


@reported
def covariance_global_scale_missing(rng):
    """d_scales lacks the global scale. https://github.com/nerfstudio-project/gsplat/pull/136"""
    q = _normal(rng, (100, 4))
    rotations, scales = _rotation(q / np.sqrt(_sum(q * q))), rng.uniform(0.2, 1.2, (100, 3))
    global_scale = 0.1

    def forward(rotations, scales):
        m = rotations * (global_scale * scales)[:, None]
        return m @ m.swapaxes(1, 2)

    def backward(rotations, scales, dy, bug):
        s = (global_scale * scales)[:, None]
        dm = (dy + dy.swapaxes(1, 2)) @ (rotations * s)
        return dm * s, (dm * rotations).sum(1) * (1 if bug else global_scale)

    return (rotations, scales), forward, *_pair(backward)


@reported
def projection_depth_ignores_clamp(rng):
    """dz skips a clamp. https://github.com/graphdeco-inria/diff-gaussian-rasterization/issues/75"""
    xy, z = _normal(rng, (200, 2), scale=1.5), rng.uniform(2, 6, (200, 1))
    focal, limit = 500, 0.65

    def forward(xy, z):  # the distinct entries of the projection's Jacobian
        return np.concatenate([focal / z, -focal * np.clip(xy / z, -limit, limit) / z], -1)

    def backward(xy, z, dy, bug):
        inside = (np.abs(xy / z) <= limit).astype(xy.dtype)
        g = dy * focal / (z * z)
        power = 2 if bug else 1 + inside
        dz = _sum(g[:, 1:] * power * np.clip(xy / z, -limit, limit)) - g[:, :1]
        return -g[:, 1:] * inside, dz

    return (xy, z), forward, *_pair(backward)


@reported
def conic_cross_term_halved(rng):
    """The conic's cross term is halved. https://github.com/XingtongGe/gsplat/pull/1"""
    centres, opacity = rng.uniform(0, 16, (30, 2)).astype(F32), rng.random(30).astype(F32)
    conics = rng.uniform([0.1, -0.08, 0.1], [0.5, 0.08, 0.5], (30, 3)).astype(F32)

    def splats(centres, conics):
        rows, columns = np.indices((16, 16), centres.dtype)[..., None]
        u, v = centres[:, 0] - columns, centres[:, 1] - rows
        a, b, c = conics.T
        return u, v, np.exp(-0.5 * (a * u * u + c * v * v) - b * u * v)

    def forward(centres, conics, opacity):
        return splats(centres, conics)[2] @ opacity

    def backward(centres, conics, opacity, dy, bug):
        u, v, weight = splats(centres, conics)
        a, b, c = conics.T
        g = dy[..., None] * weight

        def gather(*partials):
            return np.stack([-(g * opacity * p).sum((0, 1)) for p in partials], -1)

        d_conics = gather(0.5 * u * u, (0.5 if bug else 1) * u * v, 0.5 * v * v)
        return gather(a * u + b * v, b * u + c * v), d_conics, g.sum((0, 1))

    return (centres, conics, opacity), forward, *_pair(backward)


@reported
def axis_angle_identity_slope(rng):
    """At the identity the slope is 2, not 2 / w. https://github.com/kornia/kornia/issues/4237"""
    q = _normal(rng, (8, 4))
    q /= np.sqrt(_sum(q * q))
    q[rng.integers(8)] = [-1, 0, 0, 0]

    def parts(q):
        w, v = q[:, :1], q[:, 1:]
        identity = _sum(v * v) == 0
        square = np.where(identity, 1, _sum(v * v))
        s = np.sqrt(square)
        return w, v, identity, square, np.where(identity, 2 / w, 2 * np.arctan(s / w) / s)

    def forward(q):
        _, v, _, _, k = parts(q)
        return k * v

    def backward(q, dy, bug):
        w, v, identity, square, k = parts(q)
        along, length = _sum(dy * v), _sum(q * q)
        dv = dy * (np.where(identity, 2, k) if bug else k)
        dv += v * along * (2 * w / length - k) / square
        return (np.concatenate([-2 * along / length, dv], -1),)

    return (q,), forward, *_pair(backward)
