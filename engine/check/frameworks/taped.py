"""What PyTorch and Paddle have in common: a tape, and modules that hold their own tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

from .plain import Adapter, FlatFunction, Pullback, Tensor

HAS_CUPY = find_spec("cupy") is not None
"""Without it, the checker's own arithmetic on GPU tensors runs on the host."""
Keep = Literal["nothing", "graph", "history"]
"""After a backward: the graph for another one, or its own history too, to be differentiated."""


class Taped(Adapter, ABC):
    differentiates = always_records = True
    library: ClassVar[Any]
    module_type: ClassVar[Any]

    @abstractmethod
    def mark(self, tensor: Tensor, wanted: bool) -> None: ...

    @abstractmethod
    def submodules(self, module: Any) -> Iterable[Any]: ...

    @abstractmethod
    def grad(
        self, outputs: list[Tensor], inputs: list[Tensor], dys: list[Tensor], *, keep: Keep
    ) -> Sequence[Tensor | None]: ...

    def copy(self, tensor: Tensor) -> Tensor:
        """On the tape."""
        return tensor.clone()

    def members(self, value: Any) -> dict[str, Tensor]:
        if not isinstance(value, self.module_type):
            return {}
        return dict((*value.named_parameters(), *value.named_buffers()))

    def parts(self, value: Any) -> Iterable[Any]:
        return self.submodules(value) if isinstance(value, self.module_type) else [value]

    @contextmanager
    def substituting(self, member: Tensor, tensor: Tensor) -> Iterator[None]:
        # The object stays, so ties, closures, hooks and recomputation in backward all see the loan.
        own, marked = member.detach(), self.is_marked(member)
        member.data = tensor
        try:
            yield
        finally:
            member.data = own
            self.mark(member, marked)

    def saved_state(self, values: Iterable[Any]) -> list[Callable[[], Any]]:
        modules = [value for value in values if isinstance(value, self.module_type)]
        return [
            partial(_put_back, part, dict(vars(part)), dict(part._buffers.items()))
            for module in modules
            for part in self.submodules(module)
        ]

    def evaluate(
        self, call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int]
    ) -> list[Tensor]:
        # Off the tape, a function may take a path that backward never follows.
        return self.differentiate(call, tensors, wanted, again=False)[0]

    def differentiate(
        self, call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int], again: bool
    ) -> tuple[list[Tensor], Pullback]:
        for k, tensor in enumerate(tensors):
            self.mark(tensor, k in wanted)
        return self._recorded(call, tensors, wanted, "graph" if again else "nothing")

    def vjp(
        self,
        call: FlatFunction,
        tensors: list[Tensor],
        wanted: Sequence[int],
        dys: Sequence[Tensor],
    ) -> list[Tensor]:
        for k in wanted:
            if not self.is_marked(tensors[k]):
                self.mark(tensors[k], True)
        gradients = self._recorded(call, tensors, wanted, "history")[1](dys)
        zeros = self.library.zeros_like
        return [zeros(tensors[k]) if dx is None else dx for k, dx in zip(wanted, gradients)]

    def _recorded(
        self, call: FlatFunction, tensors: list[Tensor], wanted: Sequence[int], keep: Keep
    ) -> tuple[list[Tensor], Pullback]:
        # A leaf of the tape may not be changed in place.
        copied = {k: self.copy(tensors[k]) for k in wanted if not self.is_parameter(tensors[k])}
        outputs = call([copied.get(k, tensor) for k, tensor in enumerate(tensors)])

        def pullback(dys: Sequence[Tensor]) -> Sequence[Tensor | None]:
            live = [k for k, output in enumerate(outputs) if self.is_marked(output)]
            if not live:
                return [None] * len(wanted)
            inputs = [tensors[k] for k in wanted]
            return self.grad([outputs[k] for k in live], inputs, [dys[k] for k in live], keep=keep)

        return outputs, pullback


def _put_back(module: Any, attributes: dict[str, Any], buffers: dict[str, Tensor]) -> None:
    """Undo assignments such as `self.steps += 1`. Changes in place only ever reach a loan."""
    vars(module).clear()
    vars(module).update(attributes)
    for name, _ in list(module._buffers.items()):
        if name in buffers:
            module._buffers[name] = buffers[name]
        else:
            del module._buffers[name]
