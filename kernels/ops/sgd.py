"""The parameter update."""

from .. import Array, Sample, Slot, Spec, operator
from ..attributes import NonNegative
from ..spec import same_shape


@operator(
    [
        Slot("Param", grad_needs="nothing"),
        Slot("Grad", grad_needs="nothing"),
        Slot("Velocity", optional=True, grad_needs="nothing"),
    ],
    ["Out", Slot("VelocityOut", optional=True)],
    samples=[
        Sample((3, 4), (3, 4), (3, 4), learning_rate=0.1, momentum=0.9),
        Sample((5,), (5,), learning_rate=0.5),
    ],
)
def sgd(
    param: Array,
    grad: Array,
    velocity: Array | None,
    *,
    learning_rate: NonNegative,
    momentum: NonNegative = 0.0,
) -> tuple[Array, Array]:
    """VelocityOut = momentum · Velocity + Grad, and Out = Param - learning_rate · VelocityOut."""
    step = grad if velocity is None else momentum * velocity + grad
    return param - learning_rate * step, step


@sgd.shape
def sgd_shape(param: Spec, grad: Spec, velocity: Spec | None) -> tuple[Spec, Spec]:
    return same_shape(param, grad, velocity or grad), param


@sgd.backward
def sgd_grad(
    dout: Array, dvelocity: Array | None, *, learning_rate: float, momentum: float
) -> tuple[Array, Array, Array]:
    dstep = (0 if dvelocity is None else dvelocity) - learning_rate * dout
    return dout, dstep, momentum * dstep
