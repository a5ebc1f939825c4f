from paddle_netop.kernels import Sample, operator


@operator(["X"], ["Out"], samples=[Sample((4, 6)), Sample((4, 6), slope=-0.5)])
def leaky(x, *, slope: float = 0.01, xp):
    """Out = X where X > 0, else slope · X."""
    return xp.where(x > 0, x, slope * x)


@leaky.backward
def leaky_grad(x, dy, *, slope, xp):
    return xp.where(x > 0, dy, slope * dy)
