from paddle_netop.kernels import Sample, Slot, ids, operator, require


@operator(
    [
        Slot("X", grad_needs="shape"),
        Slot("Column", dtype="int", within=lambda x, column: range(x.shape[1])),
    ],
    samples=[Sample((4, 5), ids((4,), 5))],
)
def pick(x, column, *, xp):
    """Out[i] = X[i, Column[i]]."""
    return x[xp.arange(len(x)), column]


@pick.shape
def pick_shape(x, column):
    require(x.ndim == 2, f"X must be a matrix, not {x}")
    require(column.shape == x.shape[:1], f"Column must have shape [{x.shape[0]}], not {column}")
    return x.with_row_shape()


@pick.backward
def pick_grad(x, column, dy, *, xp):
    dx = xp.zeros(x.shape, x.dtype)
    dx[xp.arange(len(dx)), column] = dy
    return dx, None
