"""Classification losses, one for each row."""

from .. import Array, ArrayModule, Sample, Slot, Spec, ids, operator, require, tied, uniform
from ..sums import sum_over
from .activation import softmax_of

_INPUTS = [Slot("X"), Slot("Label", dtype="int", within=lambda x, label: range(x.shape[1]))]


def _loss_shape(x: Spec, label: Spec) -> Spec:
    require(x.ndim == 2 and x.shape[1], f"X must have shape [rows, classes], not {x}")
    rows = x.shape[0]
    require(
        label.shape in ((rows,), (rows, 1)),
        f"Label must have shape [{rows}] or [{rows}, 1] to fit X {x}, not {label}",
    )
    return x.with_row_shape()


def _labelled(label: Array, xp: ArrayModule) -> tuple[Array, Array]:
    """The index of each row's labelled class."""
    return xp.arange(len(label)), label.ravel()


@operator(
    _INPUTS,
    samples=[
        Sample((4, 5), ids((4,), 5)),
        Sample((1, 3), ids((1, 1), 3)),
        Sample(tied((6, 4)), ids((6,), 4)),
        Sample(uniform((3, 7), -40, 40), ids((3, 1), 7)),
    ],
)
def softmax_with_cross_entropy(x: Array, label: Array, *, xp: ArrayModule) -> Array:
    """Out[i] = -log softmax(X[i])[Label[i]], where X holds logits."""
    shifted = x - x.max(1, keepdims=True)
    return xp.log(sum_over(xp.exp(shifted), 1)) - shifted[_labelled(label, xp)]


softmax_with_cross_entropy.shape(_loss_shape)


@softmax_with_cross_entropy.backward
def softmax_with_cross_entropy_grad(
    x: Array, label: Array, dy: Array, *, xp: ArrayModule
) -> tuple[Array, None]:
    dx = softmax_of(x, xp)
    dx[_labelled(label, xp)] -= 1
    return dx * dy[:, None], None


@operator(
    _INPUTS,
    samples=[
        Sample(uniform((4, 5), 0.01, 1), ids((4,), 5)),
        Sample(uniform((1, 3), 0.01, 1), ids((1, 1), 3)),
    ],
)
def onehot_cross_entropy(x: Array, label: Array, *, xp: ArrayModule) -> Array:
    """Out[i] = -log X[i, Label[i]], where X holds probabilities."""
    return -xp.log(x[_labelled(label, xp)])


onehot_cross_entropy.shape(_loss_shape)


@onehot_cross_entropy.backward
def onehot_cross_entropy_grad(
    x: Array, label: Array, dy: Array, *, xp: ArrayModule
) -> tuple[Array, None]:
    dx, labelled = xp.zeros_like(x), _labelled(label, xp)
    dx[labelled] = -dy / x[labelled]
    return dx, None
