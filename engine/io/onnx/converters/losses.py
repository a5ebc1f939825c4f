"""Classification losses, with the classes on axis 1."""

from .....kernels.errors import require
from ..builder import NetTensor
from .registry import converts, require_choice


def _classes_last(x: NetTensor, labels: NetTensor) -> NetTensor:
    fits = x.ndim >= 2 and labels.shape == (x.shape[0], *x.shape[2:])
    require(fits, f"labels {labels.spec} do not fit scores {x.spec}")
    return x.transpose(0, *range(2, x.ndim), 1)


def _reduced(
    log_probabilities: NetTensor,
    labels: NetTensor,
    weights: NetTensor | None,
    ignored: int | None,
    reduction: str,
) -> NetTensor:
    require_choice("reduction", reduction, ("none", "sum", "mean"))
    counted = None if ignored is None else labels.compare("not_equal", ignored)
    labels = counted.op("where", labels, labels.like(0)) if counted else labels
    picked = log_probabilities.op("gather_elements", labels.reshape(*labels.shape, 1))
    losses = -picked.reshape(*labels.shape)
    shares = weights.op("gather", labels) if weights else losses.like(1)
    losses = losses * shares if weights else losses
    if counted:
        losses, shares = (counted.op("where", each, each.like(0)) for each in (losses, shares))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.op("reduce_sum")
    total = shares.op("reduce_sum") if weights or counted else losses.like(labels.spec.size)
    return losses.op("reduce_sum") / total


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: NetTensor,
    labels: NetTensor,
    weights: NetTensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> NetTensor:
    return _reduced(_classes_last(x, labels), labels, weights, ignore_index, reduction)


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: NetTensor,
    labels: NetTensor,
    weights: NetTensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[NetTensor]:
    log_probabilities = _classes_last(x, labels).op("log_softmax")
    loss = _reduced(log_probabilities, labels, weights, ignore_index, reduction)
    return [loss, log_probabilities.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))]
