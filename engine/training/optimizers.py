"""The ops that update a parameter, and the state that they keep."""

from dataclasses import dataclass
from typing import Literal

from ...kernels import registry
from ..graph.descriptions import create_op
from ..graph.op import Op

Kind = Literal["sgd", "adam", "adamw"]
LEARNING_RATES = {"sgd": 0.02, "adam": 1e-3, "adamw": 1e-3}
_ADAMW_DECAY = 0.01


@dataclass(frozen=True)
class Optimizer:
    kind: Kind
    learning_rate: float
    momentum: float
    weight_decay: float

    @classmethod
    def of(
        cls, kind: Kind, learning_rate: float, momentum: float, weight_decay: float | None
    ) -> "Optimizer":
        decay = _ADAMW_DECAY * (kind == "adamw") if weight_decay is None else weight_decay
        return cls(kind, learning_rate, momentum, decay)

    @property
    def slots(self) -> tuple[str, ...]:
        """The suffixes of what it keeps for each parameter, all of which starts at zero."""
        return ("@VELOCITY",) if self.kind == "sgd" else ("@MEAN", "@SQUARE")

    def update(self, state: list[str], gradient: str, step: str, updated: list[str]) -> Op:
        """`state` is a parameter and its slots, and `step` counts from 1."""
        parameter, *slots = state
        attrs: dict[str, object] = {
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
        }
        if self.kind == "sgd":
            kind, attrs["momentum"] = "sgd", self.momentum
        else:
            kind, attrs["decoupled"], slots = "adam", self.kind == "adamw", [*slots, step]
        entry = {"inputs": [parameter, gradient, *slots], "outputs": updated, "attrs": attrs}
        (op,) = create_op(
            {"type": registry.standard_name(kind), "name": parameter, **entry}
        ).leaves()
        return op
