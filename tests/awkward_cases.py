"""More hard cases in the form of gradient_cases.py, about kinks, hidden rounding and scales."""

import gradient_cases
import numpy as np
from gradient_cases import (
    bf16,
    layer_norm,
    layer_norm_grad,
    relu,
    scaled,
    softmax,
    softmax_grad,
    tanh_grad,
)

BUILDERS = []


def case(build):
    BUILDERS.append(build)
    return build


def load(seed=0):
    return gradient_cases.load(seed, BUILDERS)


def elementwise(x, forward, slope, where=..., factor=1.01):
    def right(x, dy):
        return (dy * slope(x),)

    return (x,), forward, right, scaled(right, where, factor)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@case
def relu_slope_of_two_at_zero(r):
    x = r.normal(size=(6, 6))
    x[::2, ::2] = 0
    return (
        (x,),
        relu,
        lambda x, dy: (dy * (x > 0),),
        lambda x, dy: (dy * (x > 0) + 2 * dy * (x == 0),),
    )


@case
def maximum_gives_a_tie_to_both(r):
    a, b = r.normal(size=(2, 20))
    b[5] = a[5]
    return (
        (a, b),
        np.maximum,
        lambda a, b, dy: (dy * (a > b), dy * (a <= b)),
        lambda a, b, dy: (dy * (a >= b), dy * (a <= b)),
    )


@case
def composed_kinks_on_zero_rows(r):
    w1, w2, w3 = r.normal(size=(6, 9)), r.normal(size=(9, 7)), r.normal(size=7)

    def right(x, dy):
        h = x @ w1
        return ((dy * w3 * (relu(h) @ w2 >= 0)) @ w2.T * (h >= 0) @ w1.T,)

    x = r.normal(size=(5, 6))
    x[[1, 3]] = 0
    return (x,), lambda x: (relu(relu(x @ w1) @ w2) @ w3).sum(), right, scaled(right, ..., 1.01)


@case
def bfloat16_branch_beside_a_wide_residual(r):
    def gradient(k):
        return lambda x, dy: (dy + k * dy * (1 - np.tanh(x) ** 2),)

    return (r.normal(size=(16, 16)),), lambda x: x + bf16(np.tanh(x)), gradient(1), gradient(1.5)


@case
def bfloat16_norm_times_wide_weight(r):
    def gradient(k):
        return lambda w, x, dy: (k * (dy * layer_norm(x)).sum(0), layer_norm_grad(x, dy * w)[0])

    inputs = r.normal(size=16), r.normal(size=(8, 16))
    return inputs, lambda w, x: bf16(layer_norm(x)) * w, gradient(1), gradient(1.05)


@case
def float32_inside_a_scalar_loss(r):
    def forward(x):
        return np.float64(np.mean(np.tanh(x.astype("f")) ** 2))

    def right(x, dy):
        return (dy * 2 * np.tanh(x) * (1 - np.tanh(x) ** 2) / x.size,)

    return (r.normal(size=(20, 30)),), forward, right, scaled(right, ..., 1.02)


@case
def float16_softmax(r):
    def right(x, dy):
        return (softmax_grad(x.astype("f"), dy.astype("f"))[0].astype("e"),)

    x = r.normal(size=(16, 32)).astype("e")
    return (x,), lambda x: softmax(x.astype("f")).astype("e"), right, scaled(right, ..., 1.15)


@case
def float32_only_relu_net_with_scalar_loss(r):
    w = r.normal(size=(32, 64)).astype("f") / 6

    def right(x, dy):
        return (dy * (x @ w > 0) @ w.T / np.float32(1024),)

    x = r.normal(size=(16, 32)).astype("f")
    return (x,), lambda x: relu(x.astype("f") @ w).mean(), right, scaled(right, ..., 1.05)


@case
def exponential_with_a_small_element_wrong(r):
    x = r.normal(size=60) * 30
    return elementwise(x, np.exp, np.exp, x.argsort()[30])


@case
def square_root_with_zeros(r):
    return elementwise(relu(r.normal(size=40)), np.sqrt, lambda x: 0.5 / np.sqrt(x))


@case
def arcsine_at_the_edge(r):
    x = r.uniform(-1, 1, 30)
    x[:3] = 1 - 1e-9, 1, -1 + 1e-7
    return elementwise(x, np.arcsin, lambda x: 1 / np.sqrt(1 - x * x), 7)


@case
def forward_raises_outside_its_domain(r):
    def forward(x):
        if (x < 0).any() or (x > 1).any():
            raise ValueError("not a probability")
        return x * x * (1 - x)

    x = r.uniform(size=20)
    x[-2:] = 0, 1
    return elementwise(x, forward, lambda x: 2 * x - 3 * x * x, ..., 1.05)


@case
def tiny_inputs_to_a_sigmoid(r):
    return elementwise(r.normal(size=20) * 1e-12, sigmoid, lambda x: sigmoid(x) * sigmoid(-x))


@case
def saturated_sigmoid(r):
    x = r.normal(size=200) * 25
    return elementwise(x, sigmoid, lambda x: sigmoid(x) * (1 - sigmoid(x)))


@case
def sawtooth(r):
    return elementwise(r.normal(size=300) * 20, lambda x: x % 1, np.ones_like, 17)


@case
def scalar_sum_with_jumps(r):
    x = r.normal(size=500)
    return elementwise(x, lambda x: (x * x * (x > 0.5)).sum(), lambda x: 2 * x * (x > 0.5))


@case
def small_fast_ripple(r):
    x = r.normal(size=30)
    return elementwise(x, lambda x: x + 1e-6 * np.sin(1e6 * x), lambda x: 1 + np.cos(1e6 * x))


@case
def values_near_overflow(r):
    return elementwise(r.uniform(1, 2, 20) * 1e100, lambda x: x**3, lambda x: 3 * x * x)


@case
def layer_norm_far_from_zero(r):
    x = 1e6 + r.normal(size=(4, 16))
    return (x,), layer_norm, layer_norm_grad, scaled(layer_norm_grad, 2, 1.01)


@case
def bias_that_softmax_cancels(r):
    def right(b, x, dy):
        (dx,) = softmax_grad(x + b, dy)
        return dx.sum(-1, keepdims=True), dx

    def wrong(b, x, dy):
        return 1e-3 * dy.sum(-1, keepdims=True), right(b, x, dy)[1]

    return (r.normal(size=(6, 1)), r.normal(size=(6, 9))), lambda b, x: softmax(x + b), right, wrong


@case
def softmax_mostly_masked_by_1e9(r):
    x = r.normal(size=(8, 12))
    x[:, 3:] = -1e9
    return (x,), softmax, softmax_grad, scaled(softmax_grad, (4, 1), 1.01)


@case
def dead_relu_passes_its_gradient(r):
    x = -r.uniform(0.1, 2, 30)
    return (x,), relu, lambda x, dy: (dy * (x > 0),), lambda x, dy: (dy,)


@case
def sign_has_no_slope(r):
    x = r.normal(size=40)
    return (x,), np.sign, lambda x, dy: (np.zeros_like(x),), lambda x, dy: (dy,)


@case
def rounding_to_integers(r):
    return (r.normal(size=(30, 30)) * 3,), np.round, lambda x, dy: (np.zeros_like(x),)


@case
def where_hides_a_nan(r):
    def right(x, dy):
        return (np.where(x > 0, dy / (2 * np.sqrt(abs(x))), 0),)

    def wrong(x, dy):
        return (dy * (x > 0) / (2 * np.sqrt(x)),)

    return (r.normal(size=20),), lambda x: np.where(x > 0, np.sqrt(x), 0), right, wrong


@case
def norm_of_a_zero_row(r):
    def right(x, dy):
        return (dy[:, None] * x / np.linalg.norm(x, axis=1, keepdims=True),)

    x = r.normal(size=(5, 4))
    x[2] = 0
    return (x,), lambda x: np.linalg.norm(x, axis=1), right, scaled(right, 4, 1.01)


@case
def backward_computes_in_float32(r):
    def right(x, dy):
        return (tanh_grad(x.astype("f"), dy.astype("f"))[0].astype("d"),)

    return (r.normal(size=100) * 2,), np.tanh, right, scaled(right, ..., 1.001)


@case
def ill_conditioned_inverse(r):
    def right(a, dy):
        inverse = np.linalg.inv(a)
        return (-inverse.T @ dy @ inverse.T,)

    u, _, v = np.linalg.svd(r.normal(size=(8, 8)))
    return (u * np.logspace(0, -7, 8) @ v,), np.linalg.inv, right, scaled(right, ..., 1.05)


@case
def second_output_forgotten(r):
    def right(x, d_sin, d_order, d_max):
        return (d_sin * np.cos(x) + d_max * (x == x.max()),)

    def wrong(x, d_sin, d_order, d_max):
        return (d_sin * np.cos(x),)

    return (r.normal(size=50),), lambda x: (np.sin(x), x.argsort(), x.max()), right, wrong


@case
def max_pool_of_a_mostly_blank_image(r):
    def right(x, dy):
        return (np.eye(4)[x.argmax(-1)] * dy[..., None],)

    x = relu(r.normal(size=(200, 4))) * (r.uniform(size=(200, 1)) < 0.2)
    return (x,), lambda x: x.max(-1), right, scaled(right, ..., 1.01)


@case
def global_maximum_of_many_ties(r):
    def right(x, dy):
        return (dy * (x == x.max()) / (x == x.max()).sum(),)

    x = r.integers(0, 4, 60).astype(float)
    return (x,), np.max, right, lambda x, dy: (dy * (x == x.max()),)


@case
def sort_with_many_ties(r):
    def right(x, dy):
        return (gradient_cases.rows_added(x, x.argsort(), dy),)

    return (r.integers(0, 5, 40).astype(float),), np.sort, right, scaled(right, ..., 1.01)


def tf32(a):
    return (np.ascontiguousarray(a, "f").view(np.uint32) & 0xFFFFE000).view("f")


@case
def tf32_matmul(r):
    def right(x, w, dy):
        return (tf32(dy) @ tf32(w).T, tf32(x).T @ tf32(dy))

    return (
        (r.uniform(size=(32, 64)).astype("f"), r.normal(size=(64, 16)).astype("f")),
        lambda x, w: tf32(x) @ tf32(w),
        right,
        scaled(right, ..., 1.05),
    )


@case
def clip_with_values_on_its_edges(r):
    x = r.normal(size=50)
    x[:5] = 1
    x[5:9] = -1
    return (
        (x,),
        lambda x: np.clip(x, -1, 1),
        lambda x, dy: (dy * (abs(x) <= 1),),
        lambda x, dy: (dy * (x <= 1),),
    )


@case
def squared_error_at_its_minimum(r):
    t = r.normal(size=20)
    return (
        (t.copy(),),
        lambda x: np.mean((x - t) ** 2),
        lambda x, dy: (dy * (x - t) / 10,),
        lambda x, dy: (dy * x / 10,),
    )


@case
def log_with_a_tiny_offset_at_zero(r):
    x = r.uniform(size=10)
    x[3] = 0
    return elementwise(x, lambda x: np.log(x + 1e-12), lambda x: 1 / (x + 1e-12), 5)


@case
def softmax_with_a_fully_masked_row(r):
    x = r.normal(size=(4, 6)).astype("f")
    x[:, 4:] = x[3] = np.finfo("f").min
    return (x,), softmax, softmax_grad, scaled(softmax_grad, 2, 1.01)


@case
def cross_entropy_that_rounds_to_zero(r):
    x = r.normal(size=(6, 5))
    x[:, 0] += 40

    def right(x, dy):
        return (dy[:, None] * (softmax(x) - np.eye(5)[0]),)

    return (x,), lambda x: -gradient_cases.log_softmax(x)[:, 0], right


@case
def layer_norm_of_a_constant_row(r):
    x = r.normal(size=(4, 8))
    x[1] = 3
    return (x,), layer_norm, layer_norm_grad, scaled(layer_norm_grad, 1, 1.01)


@case
def bfloat16_tail_not_written(r):
    return elementwise(
        r.normal(size=64), lambda x: bf16(2 * bf16(x)), lambda x: 2 + 0 * x, np.s_[-8:], 0
    )


@case
def gradient_rounded_to_bfloat16(r):
    def right(x, dy):
        return (bf16(dy * np.cos(x)),)

    return (r.normal(size=64).astype("f"),), np.sin, right, scaled(right, ..., 1.1)


@case
def one_huge_output(r):
    offset = np.zeros(20)
    offset[0] = 1e15
    return elementwise(
        r.normal(size=20), lambda x: offset + np.tanh(x), lambda x: 1 - np.tanh(x) ** 2, 4
    )


@case
def scalar_with_a_jump_at_the_point(r):
    x = r.normal(size=10)
    x[2] = 0
    return elementwise(x, lambda x: (x + (x > 0)).sum(), np.ones_like, 5)


@case
def repeated_eigenvalues(r):
    def right(a, dy):
        v = np.linalg.eigh((a + a.T) / 2)[1]
        return (v * dy @ v.T,)

    return (
        (np.eye(4),),
        lambda a: np.linalg.eigvalsh((a + a.T) / 2),
        right,
        scaled(right, ..., 1.01),
    )


@case
def backward_overflows_in_float32(r):
    x = r.normal(size=20).astype("f")
    x[3] = 100
    return (
        (x,),
        lambda x: np.logaddexp(x, 0),
        lambda x, dy: (dy * sigmoid(x),),
        lambda x, dy: (dy * np.exp(x) / (1 + np.exp(x)),),
    )


@case
def smallest_singular_value_of_zeros(r):
    # Many lines through the point stay singular, so it looks flat along them.
    def right(a, dy):
        u, _, v = np.linalg.svd(a)
        return (dy * np.outer(u[:, -1], v[-1]),)

    return (np.zeros((5, 5)),), lambda a: np.linalg.norm(a, -2), right


@case
def float16_gradient_that_rightly_overflows(r):
    x = r.uniform(0.5, 1, 40)
    x[::8] /= 500
    return (x.astype("e"),), lambda x: 1 / x, lambda x, dy: (-dy / x / x,)
