"""Forward kernels against formulas and plain loops. The checker then vouches for each backward."""

import itertools
import math
import operator

import numpy as np
import pytest
from msgspec.structs import asdict
from support import forward_and_backward, op, sample_network

from paddle_netop.engine import create_op, run
from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.engine.io.schema import operator_names
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels import registry


def each(function):
    return lambda x, **_: np.vectorize(function, otypes=[float])(x)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def prelu(x, alpha, mode):
    y = np.empty_like(x)
    for index in np.ndindex(x.shape):
        slope = alpha[{"all": 0, "channel": index[1], "element": index[1:]}[mode]]
        y[index] = x[index] if x[index] > 0 else slope * x[index]
    return y


def window(x, position, size, strides, paddings, dilations=(1, 1)):
    """Each tap that falls inside the image, and the values there."""
    for tap in np.ndindex(*size):
        i, j = np.array(position) * strides - paddings + np.array(tap) * dilations
        if 0 <= i < x.shape[2] and 0 <= j < x.shape[3]:
            yield tap, x[:, :, i, j]


def positions(x, size, strides, paddings, dilations=(1, 1)):
    room = np.array(x.shape[2:]) + 2 * np.array(paddings) - (np.array(size) - 1) * dilations
    return [len(range(0, extent, stride)) for extent, stride in zip(room, strides)]


def conv2d(x, f, bias=0, *, groups, **geometry):
    y = np.zeros((len(x), len(f), *positions(x, f.shape[2:], **geometry)))
    for k, *at in np.ndindex(y.shape[1:]):
        first = k // (len(f) // groups) * f.shape[1]
        for tap, values in window(x, at, f.shape[2:], **geometry):
            y[:, k, *at] += values[:, first : first + f.shape[1]] @ f[k, :, *tap]
    return y + np.reshape(bias, (-1, 1, 1))


def pool2d(x, ksize, pool_type, strides, paddings):
    geometry = ksize, strides or ksize, paddings
    y = np.zeros((*x.shape[:2], *positions(x, *geometry)))
    for at in np.ndindex(y.shape[2:]):
        values = [value for _, value in window(x, at, *geometry)]
        y[:, :, *at] = np.max(values, 0) if pool_type == "max" else np.mean(values, 0)
    return y


def cross_map_normal(x, size, scale, pow):
    y = np.empty_like(x)
    for c in range(x.shape[1]):
        near = [k for k in range(x.shape[1]) if c - (size - 1) // 2 <= k <= c + size // 2]
        y[:, c] = x[:, c] / (1 + scale * (x[:, near] ** 2).sum(1)) ** pow
    return y


def sequence_pool(x, pool_type, offsets):
    pool = {"sum": np.sum, "average": np.mean, "max": np.max}.get(pool_type)
    parts = (
        x[a:b] if a < b else np.zeros((1, *x.shape[1:])) for a, b in itertools.pairwise(offsets)
    )
    return [pool(part, 0) if pool else part[0 if pool_type == "first" else -1] for part in parts]


def gelu(x, approximate):
    if approximate:
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * each(lambda v: math.erfc(-v / math.sqrt(2)) / 2)(x)


def layer_norm(x, scale=1, bias=0, *, begin_norm_axis, epsilon):
    y = np.empty_like(x)
    for index in np.ndindex(x.shape[:begin_norm_axis]):
        y[index] = (x[index] - x[index].mean()) / math.sqrt(x[index].var() + epsilon) * scale + bias
    return y


def batch_norm(x, scale, bias, mean=None, variance=None, *, is_test, epsilon, momentum):
    y, means, variances = np.empty_like(x), [], []
    for c in range(x.shape[1]):
        m, v = (mean[c], variance[c]) if is_test else (x[:, c].mean(), x[:, c].var())
        y[:, c] = (x[:, c] - m) / math.sqrt(v + epsilon) * scale[c] + bias[c]
        means.append(m if mean is None else momentum * mean[c] + (1 - momentum) * m)
        variances.append(v if mean is None else momentum * variance[c] + (1 - momentum) * v)
    return y, means, variances


def rms_norm(x, scale=1, *, begin_norm_axis, epsilon):
    y = np.empty_like(x)
    for index in np.ndindex(x.shape[:begin_norm_axis]):
        y[index] = x[index] / math.sqrt(np.mean(x[index] ** 2) + epsilon) * scale
    return y


def fold_batch_norm(filters, scale, shift, mean, variance, bias=0, *, epsilon):
    deviation = np.sqrt(variance + epsilon)
    return (filters.T * scale / deviation).T, (bias - mean) / deviation * scale + shift


def attention(q, k, v, mask=0.0, *, scale, causal, mask_replaces, zero_masked_rows):
    y = np.zeros((*q.shape[:-1], v.shape[-1]))
    mask = np.broadcast_to(mask, (*q.shape[:-1], k.shape[-2]))
    for *head, i in np.ndindex(q.shape[:-1]):
        keys = range(i + 1 if causal else k.shape[-2])
        pairs = ((scale * q[*head, i] @ k[*head, j], mask[*head, i, j]) for j in keys)
        terms = [math.exp((m or score) if mask_replaces else score + m) for score, m in pairs]
        if any(terms) or not zero_masked_rows:
            y[*head, i] = sum(term * v[*head, j] for j, term in enumerate(terms)) / sum(terms)
    return y


def step_of(kind, operands, step):
    attrs = {name: step[name] for name in registry.find(kind).attributes}
    return ORACLES[kind](*operands, **attrs)


def elementwise_chain(*values, steps):
    for step in steps:
        values += (step_of(step.type, [values[k] for k in step.inputs], asdict(step)),)
    return values[-1]


def scatter_reduce(x, index, updates, reduction):
    y = x.copy()
    for row, update in zip(index, updates):
        y[row] = getattr(np, reduction)(y[row], update)
    return y


def adam(p, g, m, v, step, *, learning_rate, betas, epsilon, weight_decay, decoupled):
    g = g if decoupled else g + weight_decay * p
    m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
    change = m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + epsilon)
    return p - learning_rate * (change + decoupled * weight_decay * p), m, v


def argsort(x, axis, descending):
    return along(lambda v: sorted(range(len(v)), key=v.__getitem__, reverse=descending))(x, axis)


def scatter(x, index, updates, overwrite):
    y = x.copy()
    for row, update in zip(index, updates):
        y[row] = update if overwrite else y[row] + update
    return y


def sliced(x, axes, starts, ends, steps):
    for axis, *span in zip(axes, starts, ends, steps or [1] * len(axes)):
        x = x.take(list(range(x.shape[axis]))[slice(*span)], axis)
    return x


def lstm_unit(x, c, forget_bias):
    i, f, o, g = np.hsplit(x, 4)
    c = sigmoid(f + forget_bias) * c + sigmoid(i) * np.tanh(g)
    return c, sigmoid(o) * np.tanh(c)


def sgd(param, grad, velocity=0, *, learning_rate, momentum, weight_decay):
    grad = grad + weight_decay * param
    return param - learning_rate * (momentum * velocity + grad), momentum * velocity + grad


def reduction(function):
    return lambda x, axes, keep_dims: function(x, axes and tuple(axes), keepdims=keep_dims)


def picked(x, label):
    return np.array([row[k] for row, k in zip(x, label.ravel())])


def integer_binary(x, y, operation):
    special = {"divide": lambda a, b: int(a / b), "fmod": math.fmod, "maximum": max}
    names = {"subtract": "sub", "multiply": "mul"}
    function = special.get(operation) or getattr(operator, names.get(operation, operation))
    return np.vectorize(function)(x, y)


def integer_reduce(x, reduction, axes):
    function = {"sum": sum, "prod": math.prod, "max": max}[reduction]
    for axis in axes:
        x = np.apply_along_axis(lambda line: [function(line.tolist())], axis, x)
    return x


def along(function):
    return lambda x, axis: np.apply_along_axis(lambda line: function(line.tolist()), axis, x)


RELATIONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}
CASTS = {"int64": math.trunc, "bool": lambda v: int(v != 0), "uint8": lambda v: int(v) % 256}
TESTED_APART = {"context_projection", "dropout", "fc", "random", "recurrent", "rnn"}
ORACLES = {
    "abs": each(abs),
    "adam": adam,
    "add": lambda *xs: sum(xs),
    "add_two": np.add,
    "add_activation": lambda *xs, activation, **bounds: step_of(activation, [sum(xs)], bounds),
    "argmax": along(lambda line: line.index(max(line))),
    "argsort": argsort,
    "atan": each(math.atan),
    "attention": attention,
    "batch_norm": batch_norm,
    "cast_like": lambda x, like: x,
    "clip": lambda x, min, max: np.clip(x, min, max),
    "compare": lambda x, y, relation: RELATIONS[relation](x, y) * 1,
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "conv2d": conv2d,
    "cos": each(math.cos),
    "cos_sim": lambda x, y: [
        a @ b / math.hypot(*a) / math.hypot(*b) for a, b in zip(x, itertools.cycle(y))
    ],
    "cross_map_normal": cross_map_normal,
    "cumsum": along(lambda line: list(itertools.accumulate(line))),
    "elementwise_add": np.add,
    "elementwise_chain": elementwise_chain,
    "elementwise_div": np.divide,
    "hardtanh": lambda x, min, max: np.clip(x, min, max),
    "softplus": each(lambda v: math.log1p(math.exp(v))),
    "elementwise_max": np.vectorize(max),
    "elementwise_mul": np.multiply,
    "elementwise_pow": np.power,
    "elementwise_sub": np.subtract,
    "erf": each(math.erf),
    "exp": each(math.exp),
    "expand": lambda x, shape: x + np.zeros(shape, int),
    "fill_ones_like": np.ones_like,
    "fill_zeros_like": np.zeros_like,
    "fold_batch_norm": fold_batch_norm,
    "gather": lambda x, index, axis: x[*[slice(None)] * (axis % x.ndim), index],
    "gather_elements": np.take_along_axis,
    "gelu": gelu,
    "integer_binary": integer_binary,
    "integer_reduce": integer_reduce,
    "layer_norm": layer_norm,
    "linear": lambda x, w, bias=0, *, transposed: x @ (w.T if transposed else w) + bias,
    "log": each(math.log),
    "log_softmax": lambda x: x - np.logaddexp.reduce(x, -1, keepdims=True),
    "lookup_table": lambda table, ids: table[ids],
    "lstm_unit": lstm_unit,
    "matmul": np.matmul,
    "mean": lambda x: [math.fsum(x.flat) / x.size],
    "mul": lambda x, y: [[row.ravel() @ column for column in y.T] for row in x],
    "onehot_cross_entropy": lambda x, label: -np.log(picked(x, label)),
    "pad": lambda x, paddings, value: np.pad(x, paddings, constant_values=value),
    "pool2d": pool2d,
    "prelu": prelu,
    "reduce_max": reduction(np.max),
    "reduce_mean": reduction(np.mean),
    "reduce_sum": reduction(np.sum),
    "relu": each(lambda v: max(v, 0)),
    "reshape": lambda x, shape: x.reshape(shape),
    "rms_norm": rms_norm,
    "round": lambda x, mode: each(getattr(math, mode, round))(x),
    "rowwise_add": np.add,
    "scale": lambda x, scale: x * scale,
    "scatter": scatter,
    "scatter_reduce": scatter_reduce,
    "sequence_pool": sequence_pool,
    "sgd": sgd,
    "sigmoid": sigmoid,
    "sin": each(math.sin),
    "slice": sliced,
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True)),
    "softmax_with_cross_entropy": lambda x, label: np.logaddexp.reduce(x, 1) - picked(x, label),
    "split": lambda x, sections, axis: tuple(np.split(x, np.cumsum(sections)[:-1], axis)),
    "sqrt": each(math.sqrt),
    "tanh": each(math.tanh),
    "to_integer": lambda x, through: np.vectorize(CASTS[through])(x),
    "transpose": lambda x, axes: np.transpose(x, axes),
    "where": np.vectorize(lambda condition, x, y: x if condition else y),
}


def test_every_operator_has_an_oracle():
    assert set(operator_names()) == ORACLES.keys() | TESTED_APART


@pytest.mark.parametrize("name", ORACLES)
def test_forward_on_every_sample(name):
    declared = registry.find(name)
    for sample in samples_of(declared):
        network = sample_network(declared, sample)
        (only,) = network.net.ops
        values = Run(network, settings=Settings(dtype="float64"), fetch=["*"]).step()
        extra = {"offsets": network.variables["X"].offsets} if name == "sequence_pool" else {}
        expected = ORACLES[name](*(values[v] for v in only.inputs), **only.attrs, **extra)
        for output, value in zip(
            only.outputs, expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            assert values[output].shape == np.shape(value)
            np.testing.assert_allclose(values[output], value, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("description", "shape"),
    [
        (op("pool2d", "x", "y", ksize=[2, 2]), (1, 1, 2, 2)),
        (op("sequence_pool", "x", "y", pool_type="max"), (4, 1)),
    ],
)
def test_the_first_of_tied_maxima_gets_the_gradient(description, shape):
    scope = {"x": np.reshape([1.0, 5, 5, 5], shape), "x@OFFSETS": [0, shape[0]]}
    assert forward_and_backward(description, scope)["x@GRAD"].ravel().tolist() == [0, 1, 0, 0]


def test_large_logits_stay_finite():
    scope = {"x": np.float32([[1e4, -1e4]]), "label": np.array([1])}
    run(create_op(op("softmax_with_cross_entropy", "x label", "y")), scope)
    assert scope["y"].tolist() == [2e4]


def test_dropout_keeps_its_share_and_follows_its_seed():
    def dropped(output, seed=0, **attrs):
        scope = {"x": np.ones(40_000)}
        run(create_op(op("dropout", "x", output, dropout_prob=0.2, **attrs)), scope, seed=seed)
        return scope[output]

    y = dropped("y")
    assert set(y) == {0, 1.25}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.01)
    np.testing.assert_array_equal(dropped("y"), y)
    for other in dropped("z"), dropped("y", seed=1):
        assert ((other == 0) & (y == 0)).mean() == pytest.approx(0.04, abs=0.005)
    assert set(dropped("y", is_test=True)) == {1}


@pytest.mark.parametrize(
    ("distribution", "below"),
    [("uniform", lambda v: v), ("normal", lambda v: (1 + math.erf(v / math.sqrt(2))) / 2)],
)
def test_draws_follow_their_distribution_and_their_seed(distribution, below):
    def drawn(seed):
        scope, attrs = {"like": np.float32(0)}, {"shape": [20_000], "distribution": distribution}
        run(create_op(op("random", "like", "y", **attrs)), scope, seed=seed)
        return scope["y"]

    y = drawn(0)
    shares = list(map(below, np.sort(y).tolist()))
    np.testing.assert_allclose(shares, np.linspace(0, 1, len(y)), 0, 0.015)
    np.testing.assert_array_equal(drawn(0), y)
    for other in drawn(1), np.roll(y, 1):
        assert abs(np.corrcoef(y, other)[0, 1]) < 0.03
