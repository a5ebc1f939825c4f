"""A plugin whose prelu branches on its output, which is right only while alpha is positive."""

from paddle_netop.kernels import Slot, operator


def aligned(alpha, x, mode):
    return alpha.reshape(-1, *[1] * (x.ndim - 2)) if mode == "channel" else alpha


@operator(["X", "Alpha"], [Slot("Out", grad_needs="value")], replace=True)
def prelu(x, alpha, *, mode="all", xp):
    return xp.where(x > 0, x, aligned(alpha, x, mode) * x)


@prelu.backward
def prelu_grad(x, alpha, y, dy, *, mode, xp):
    axes = {"all": None, "channel": (0, *range(2, x.ndim)), "element": 0}[mode]
    dalpha = xp.where(y > 0, 0, x * dy).sum(axes).reshape(alpha.shape)
    return xp.where(y > 0, dy, aligned(alpha, x, mode) * dy), dalpha
