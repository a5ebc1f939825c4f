"""What training minimises: a net's own loss, one of its outputs, or a loss that is put on top."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, require, unknown
from ...kernels.registry import standard_name
from ...kernels.spec import Shape, Spec
from ...kernels.variable import Variable
from ..graph.descriptions import create_net
from ..graph.infer import infer
from ..graph.names import Names
from ..graph.net import NetOp
from ..graph.network import Network

Head = Literal["cross-entropy", "mse"]
LABEL = "label"
IGNORED = -100
"""The label that marks padding for a cross-entropy head, as in PyTorch and Paddle."""


@dataclass(frozen=True)
class Objective:
    output: str | None = None
    """The loss, or with a head the scores."""
    head: Head | None = None

    def of(self, network: Network, specs: Mapping[str, Spec], label: Shape = ()) -> Network:
        """`network` with this as its loss. `specs` are its variables', and `label` is as fed."""
        known = [name for name, value in network.tensors.items() if value not in network.variables]
        if self.output is not None and self.output not in known:
            raise InputError(f"--loss: {unknown('output', self.output, known)}")
        ends = ", ".join(map(repr, network.starts))
        if self.head is None:
            loss = self.output or network.loss
            advice = f"--loss picks one of its outputs ({ends}), and --head adds one"
            require(loss, f"training needs a 'loss'; {advice}")
            return replace(network, loss=loss)
        require(LABEL not in network.tensors, f"--head needs the name {LABEL!r}, which the net has")
        require(self.output or len(network.starts) == 1, f"--head: say with --loss which of {ends}")
        scores = network.tensors[self.output] if self.output else network.starts[0]
        spec = infer(network.net.leaves(), specs)[scores]
        require(
            spec.is_float and (spec.ndim > 1 or self.head == "mse"),
            f"--head: {scores!r} holds no scores",
        )
        return self._headed(network, scores, spec, label)

    def doubts(self, network: Network) -> Iterator[str]:
        """What runs, but is likely to be a slip."""
        if self.head == "cross-entropy":
            scores = network.tensors[self.output] if self.output else network.starts[0]
            if any(op.type == "softmax" and scores in op.writes for op in network.net.leaves()):
                yield f"{scores!r} holds probabilities, but --head cross-entropy takes logits"

    def counted(self, batch: Mapping[str, Array]) -> Array | None:
        """Which labels the loss is the mean over, if it may leave some out."""
        return batch[LABEL].ravel() != IGNORED if self.head == "cross-entropy" else None

    def weight(self, batch: Mapping[str, Array], examples: int) -> int:
        """Of a batch's loss, in the loss of many batches."""
        return examples if (counted := self.counted(batch)) is None else int(counted.sum())

    def require_classes(
        self, batch: Mapping[str, Array], network: Network, specs: Mapping[str, Spec]
    ) -> None:
        """In the user's own terms: the head's ops know only a flat copy of the labels."""
        if self.head == "cross-entropy":
            scorer = next(op for op in network.net.ops[-1].leaves() if "Label" in op.input_slots)
            labels, classes = batch[LABEL], specs[scorer.input("X")].shape[-1]
            for index in np.argwhere(((labels < 0) | (labels >= classes)) & (labels != IGNORED)):
                raise InputError(
                    f"{LABEL!r} holds {labels[*index]} at {index.tolist()}, outside the range 0 to "
                    f"{classes - 1}; only {IGNORED} is ignored"
                )

    def _headed(self, network: Network, scores: str, spec: Spec, label: Shape) -> Network:
        names, ops = (
            Names([*network.variables, *network.net.outputs, LABEL]),
            list[dict[str, Any]](),
        )

        def add(kind: str, *inputs: str, **attrs: Any) -> str:
            output = names.fresh(f"{inputs[0]}@{kind}")
            entry = {"inputs": inputs, "outputs": [output], "attrs": attrs}
            ops.append({"type": standard_name(kind), **entry})
            return output

        constants: dict[str, Variable] = {}

        def constant(purpose: str, value: int) -> str:
            constants[name := names.fresh(f"{LABEL}@{purpose}")] = Variable(
                (), np.array(value), "int64"
            )
            return name

        shape = spec.shape if self.head == "mse" else spec.shape[:-1]
        shape = next((each for each in _spellings(shape) if len(each) == len(label)), shape)
        if self.head == "mse":
            variable = Variable(
                shape,
                dtype="float64" if spec.dtype.itemsize == 8 else "float32",
                offsets=spec.offsets,
            )
            error = add(
                "elementwise_sub", *(add("reshape", v, shape=[-1]) for v in (scores, LABEL))
            )
            loss = add("mean", add("elementwise_mul", error, error))
        else:
            variable = Variable(shape, dtype="int64", offsets=spec.offsets)
            rows = add("reshape", scores, shape=[-1, spec.shape[-1]])
            labels = LABEL if len(shape) == 1 else add("reshape", LABEL, shape=[-1])
            counted = add("compare", labels, constant("ignored", IGNORED), relation="not_equal")
            known = add("where", counted, labels, constant("first", 0))
            costs = add("softmax_with_cross_entropy", rows, known)
            total = add("reduce_sum", add("where", counted, costs, add("fill_zeros_like", costs)))
            count = add("integer_reduce", counted, reduction="sum", axes=[0])
            # A batch that is all padding has a loss of 0, and not NaN.
            count = add("integer_binary", count, constant("one", 1), operation="maximum")
            loss = add("elementwise_div", total, add("cast_like", count, total))
        head = create_net(ops).map(lambda op: replace(op, place="--head"))
        return replace(
            network,
            variables={**network.variables, LABEL: variable, **constants},
            net=NetOp([*network.net.ops, head]).seal(),
            loss=loss,
            no_grad=(*network.no_grad, LABEL),
        )


def _spellings(shape: Shape) -> Iterator[Shape]:
    """A last axis of size 1 may be there or not."""
    yield from (shape, (*shape, 1))
    if shape[-1:] == (1,):
        yield shape[:-1]
