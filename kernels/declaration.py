"""The declaration of an operator: its slots, attributes, shape rule, kernels and samples."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, TypeVar

from .attributes import Attribute, declared_attributes
from .concurrency import cached_property
from .errors import InputError
from .kernel import Function, Kernel
from .samples import Sample
from .spec import Spec, same_shape

GRAD = "@GRAD"
Need = Literal["value", "shape", "nothing"]
F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Slot:
    """A named argument. Kernels get an array, a list if it is variadic, or None if it is empty."""

    name: str
    _: KW_ONLY
    optional: bool = False
    variadic: bool = False
    dtype: Literal["float", "int", "any"] = "float"
    differentiable: bool = True
    grad_needs: Need | None = None
    """What backward is given: the array, its `Spec`, or no argument at all. By default, the
    value of an input and nothing of an output."""
    reads: Need = "value"
    """What the operator's own kernel is given."""
    within: Callable[..., range] | None = None
    """For ids: called like the shape rule, it gives the values that are legal."""

    @property
    def has_gradient(self) -> bool:
        return self.differentiable and self.dtype != "int"


@dataclass(frozen=True, kw_only=True)
class Saved(Slot):
    """An output that is only there for backward, and so is no result of a net."""

    optional: bool = True
    differentiable: bool = False
    grad_needs: Need | None = "value"


@dataclass(eq=False)
class Signature:
    """What a file may say of an op of this type."""

    type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    plain: Kernel

    @cached_property
    def attributes(self) -> dict[str, Attribute]:
        return declared_attributes(self.plain.function)

    @property
    def formula(self) -> str:
        return inspect.getdoc(self.plain.function) or ""


@dataclass(eq=False)
class Composite(Signature):
    """An op that stands for a net. `plain` takes variable names and returns op descriptions."""

    samples: Sequence[Sample] = ()


@dataclass(eq=False)
class Operator(Signature):
    """An op with kernels. `@operator` makes one, and the methods here complete it."""

    samples: Sequence[Sample] = ()
    rule: Kernel = field(default_factory=lambda: Kernel(_like_inputs))
    variants: list[Kernel] = field(default_factory=list)
    grad: "Operator | None" = None
    """`T_grad`, once a backward is declared."""
    forward: "Operator | None" = None
    """For `T_grad`, the operator T."""

    @cached_property
    def attributes(self) -> dict[str, Attribute]:
        return declared_attributes((self.forward or self).plain.function)

    def shape(self, rule: F) -> F:
        """Declare the shape rule: it takes a `Spec` for each input, and gives the outputs'."""
        self.rule = Kernel(rule)
        return rule

    def backward(self, function: F) -> F:
        """Declare the plain backward.

        It takes the inputs and outputs that `grad_needs` asks for, then the output gradients.
        It gives a gradient for each input slot, with None for those that have none.
        """
        inputs = (
            *(replace(slot, reads=slot.grad_needs or "value") for slot in self.inputs),
            *(replace(slot, reads=slot.grad_needs or "nothing") for slot in self.outputs),
            *(_gradient_slot(slot) for slot in self.outputs if slot.has_gradient),
        )
        outputs = tuple(map(_gradient_slot, self.inputs))
        self.grad = Operator(f"{self.type}_grad", inputs, outputs, Kernel(function), forward=self)
        self._check_keywords(function)
        return function

    def fast(
        self,
        device: Literal["cpu", "gpu"],
        *,
        when: Callable[..., bool] | None = None,
        overwrites: str | None = None,
    ) -> Callable[[F], F]:
        """Declare a faster forward for one device. Of those that apply, the last declared runs."""

        def declare(function: F) -> F:
            self._check_keywords(function)
            condition = Kernel(when) if when else None
            self.variants.insert(0, Kernel(function, device, condition, overwrites))
            return function

        return declare

    def fast_backward(
        self,
        device: Literal["cpu", "gpu"],
        *,
        when: Callable[..., bool] | None = None,
        overwrites: str | None = None,
    ) -> Callable[[F], F]:
        """Declare a faster backward, after the plain one."""
        if self.grad is None:
            raise InputError(f"{self.type}: declare the plain backward before a fast one")
        return self.grad.fast(device, when=when, overwrites=overwrites)

    def _check_keywords(self, function: Function) -> None:
        known = (self.forward or self).plain.keywords | {"xp", "out", "wanted", "sequences"}
        if extra := Kernel(function).keywords - known:
            raise InputError(f"{self.type}: {min(extra)!r} is not a keyword of the forward kernel")


def _gradient_slot(slot: Slot) -> Slot:
    return Slot(slot.name + GRAD, optional=slot.optional, variadic=slot.variadic)


def _like_inputs(*inputs: Any) -> Spec:
    entries = (spec for entry in inputs for spec in (entry if isinstance(entry, list) else [entry]))
    return same_shape(*filter(None, entries))
