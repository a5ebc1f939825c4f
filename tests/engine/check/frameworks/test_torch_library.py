"""PyTorch's own functions raise no false alarm."""

import pytest

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
F, L = torch.nn.functional, torch.linalg


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def rows():
    return normal(32, 64)


def image():
    return normal(2, 4, 12, 12)


def square():
    return normal(16, 16)


def positive_definite(x):
    return x @ x.mT / len(x) + torch.eye(len(x))


def labels(classes=64):
    return torch.randint(classes, (32,))


def signs(*shape):
    return torch.randn(shape).sign()


def probabilities():
    return torch.empty(32, 64).uniform_(0.02, 0.98).requires_grad_()


ACTIVATIONS = """
    celu dropout alpha_dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid hardswish hardtanh
    leaky_relu logsigmoid mish normalize pdist relu relu6 selu sigmoid silu softplus softshrink
    softsign tanh tanhshrink
"""
LOSSES = "cosine_similarity huber_loss l1_loss mse_loss pairwise_distance smooth_l1_loss"
MATRIX_FUNCTIONS = "cond det inv matrix_exp matrix_norm pinv qr slogdet svdvals vector_norm"

# Each gives the function, its inputs and perhaps its keywords.
CASES = {
    **{name: lambda name=name: (getattr(F, name), [rows()]) for name in ACTIVATIONS.split()},
    **{name: lambda name=name: (getattr(F, name), [rows(), rows()]) for name in LOSSES.split()},
    **{name: lambda name=name: (getattr(L, name), [square()]) for name in MATRIX_FUNCTIONS.split()},
    "softmax": lambda: (F.softmax, [rows(), -1]),
    "softmin": lambda: (F.softmin, [rows(), -1]),
    "log_softmax": lambda: (F.log_softmax, [rows(), -1]),
    "threshold": lambda: (F.threshold, [rows(), 0.3, -1.0]),
    "prelu": lambda: (F.prelu, [image(), normal(4)]),
    "linear": lambda: (F.linear, [rows(), normal(48, 64), normal(48)]),
    "bilinear": lambda: (F.bilinear, [normal(8, 16), normal(8, 12), normal(10, 16, 12)]),
    "conv1d": lambda: (F.conv1d, [normal(4, 8, 50), normal(6, 8, 5), normal(6)]),
    "conv2d": lambda: (F.conv2d, [image(), normal(6, 2, 3, 3)], {"groups": 2, "padding": 1}),
    "conv3d": lambda: (F.conv3d, [normal(2, 3, 6, 6, 6), normal(4, 3, 3, 3, 3)]),
    "conv_transpose2d": lambda: (F.conv_transpose2d, [image(), normal(4, 3, 3, 3)], {"stride": 2}),
    "max_pool2d": lambda: (F.max_pool2d, [image(), 3, 2], {"return_indices": True}),
    "avg_pool2d": lambda: (F.avg_pool2d, [image(), 3, 2, 1]),
    "lp_pool2d": lambda: (F.lp_pool2d, [image(), 2, 2]),
    "adaptive_avg_pool2d": lambda: (F.adaptive_avg_pool2d, [image(), (5, 7)]),
    "adaptive_max_pool2d": lambda: (F.adaptive_max_pool2d, [image(), (5, 7)]),
    "unfold": lambda: (F.unfold, [image(), 3]),
    "fold": lambda: (F.fold, [normal(2, 36, 100), (12, 12), 3]),
    "pad": lambda: (F.pad, [image(), (1, 2, 3, 0), "reflect"]),
    "pixel_shuffle": lambda: (F.pixel_shuffle, [image(), 2]),
    "interpolate": lambda: (F.interpolate, [image(), (17, 9)], {"mode": "bicubic"}),
    "grid_sample": lambda: (F.grid_sample, [image(), normal(2, 9, 9, 2)]),
    "affine_grid": lambda: (F.affine_grid, [normal(2, 2, 3), (2, 4, 12, 12)]),
    "layer_norm": lambda: (F.layer_norm, [rows(), [64], normal(64), normal(64)]),
    "rms_norm": lambda: (F.rms_norm, [rows(), [64], normal(64), 1e-6]),
    "group_norm": lambda: (F.group_norm, [image(), 2, normal(4), normal(4)]),
    "instance_norm": lambda: (F.instance_norm, [image()], {"weight": normal(4)}),
    "batch_norm": lambda: (
        F.batch_norm,
        [image(), torch.zeros(4), torch.ones(4), normal(4), normal(4), True],
    ),
    "local_response_norm": lambda: (F.local_response_norm, [image(), 3]),
    "embedding": lambda: (F.embedding, [labels(20), normal(20, 64)]),
    "embedding_bag": lambda: (F.embedding_bag, [labels(20).view(8, 4), normal(20, 64)]),
    "scaled_dot_product_attention": lambda: (
        F.scaled_dot_product_attention,
        [normal(2, 4, 24, 16) for _ in "qkv"],
        {"attn_mask": torch.ones(24, 24).tril().bool()},
    ),
    "cross_entropy": lambda: (F.cross_entropy, [rows(), labels()], {"label_smoothing": 0.1}),
    "nll_loss": lambda: (F.nll_loss, [rows(), labels()]),
    "kl_div": lambda: (F.kl_div, [rows(), probabilities()], {"reduction": "batchmean"}),
    "binary_cross_entropy": lambda: (F.binary_cross_entropy, [probabilities(), probabilities()]),
    "binary_cross_entropy_with_logits": lambda: (
        F.binary_cross_entropy_with_logits,
        [rows(), probabilities()],
    ),
    "poisson_nll_loss": lambda: (F.poisson_nll_loss, [rows(), probabilities()]),
    "gaussian_nll_loss": lambda: (F.gaussian_nll_loss, [rows(), rows(), probabilities()]),
    "soft_margin_loss": lambda: (F.soft_margin_loss, [rows(), signs(32, 64)]),
    "multi_margin_loss": lambda: (F.multi_margin_loss, [rows(), labels()]),
    "hinge_embedding_loss": lambda: (F.hinge_embedding_loss, [rows(), signs(32, 64)]),
    "cosine_embedding_loss": lambda: (F.cosine_embedding_loss, [rows(), rows(), signs(32)]),
    "triplet_margin_loss": lambda: (F.triplet_margin_loss, [rows(), rows(), rows()]),
    "ctc_loss": lambda: (
        lambda x, *rest: F.ctc_loss(x.log_softmax(-1), *rest),
        [normal(20, 4, 10), torch.randint(1, 10, (4, 6)), (20, 20, 18, 15), (6, 5, 6, 3)],
    ),
    "cholesky": lambda: (lambda x: L.cholesky(positive_definite(x)), [square()]),
    "eigvalsh": lambda: (lambda x: L.eigvalsh(x + x.mT), [square()]),
    # The signs of eigenvectors and singular vectors are arbitrary, and squares hide them.
    "eigh": lambda: (lambda x: [part**2 for part in L.eigh(x + x.mT)], [square()]),
    "svd": lambda: (lambda x: [part**2 for part in L.svd(x, False)], [normal(20, 12)]),
    "lu": lambda: (L.lu, [square()]),
    "solve": lambda: (L.solve, [square(), normal(16, 4)]),
    "solve_triangular": lambda: (
        lambda a, b: L.solve_triangular(positive_definite(a), b, upper=True),
        [square(), normal(16, 4)],
    ),
    "lstsq": lambda: (lambda a, b: L.lstsq(a, b).solution, [normal(32, 8), normal(32, 3)]),
    "matrix_power": lambda: (L.matrix_power, [square(), 3]),
    "multi_dot": lambda: (L.multi_dot, [[rows(), normal(64, 16), square()]]),
    "cross": lambda: (L.cross, [normal(100, 3), normal(100, 3)]),
    "vecdot": lambda: (L.vecdot, [rows(), rows()]),
    "vander": lambda: (L.vander, [normal(8)]),
}


def check(name, seed):
    torch.manual_seed(seed)
    function, inputs, *kwargs = CASES[name]()
    return gradcheck(function, inputs, seed=seed, kwargs=dict(*kwargs))


@pytest.mark.parametrize("name", CASES)
def test_passes_in_float32(name):
    report = check(name, seed=0)
    assert report, str(report)


def test_ctc_loss_alone_is_the_known_exception():
    """Its backward includes that of a log_softmax, so it is only right behind one."""
    torch.manual_seed(0)
    _, (x, *rest) = CASES["ctc_loss"]()
    report = gradcheck(F.ctc_loss, [x.log_softmax(-1).detach(), *rest])
    assert report.verdict == "fail"
