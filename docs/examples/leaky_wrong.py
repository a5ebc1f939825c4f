from paddle_netop.kernels import Sample, Slot, operator


@operator(
    [Slot("X", grad_needs="nothing")],
    [Slot("Out", grad_needs="value")],
    samples=[Sample((4, 6)), Sample((4, 6), slope=-0.5)],
)
def leaky(x, *, slope: float = 0.01, xp):
    """Out = X where X > 0, else slope · X."""
    return xp.where(x > 0, x, slope * x)


@leaky.backward
def leaky_grad(y, dy, *, slope, xp):
    return xp.where(y > 0, dy, slope * dy)
