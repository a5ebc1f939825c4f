"""The objects that a call gets, such as a module or a configuration, as they were at that call."""

import inspect
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from ..frameworks.plain import Adapter, Tensor
from ..functions.signature import within_reach

PLAIN = bool, int, float, str


@dataclass(frozen=True)
class Objects:
    adapter: Adapter
    settings: Sequence[tuple[Any, dict[str, Any]]]
    """Each with its plain attributes, such as `training` or an annealed temperature."""

    @classmethod
    def among(cls, adapter: Adapter, arguments: Iterable[Any]) -> "Objects":
        """A closure or a method stands for what it holds."""
        reached = (
            x
            for argument in arguments
            for x in (within_reach(argument).values() if callable(argument) else [argument])
        )
        instances = (x for x in reached if _is_instance(x) and not adapter.is_tensor(x))
        parts = {id(part): part for x in instances for part in adapter.parts(x)}
        return cls(adapter, [(part, _plain_attributes(part)) for part in parts.values()])

    @property
    def key(self) -> Hashable:
        return repr([attributes for _, attributes in self.settings])

    @property
    def members(self) -> list[Tensor]:
        found = (x for part, _ in self.settings for x in self.adapter.members(part).values())
        return list({id(x): x for x in found}.values())

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Afterwards they are as they are now, whatever the check did to their buffers."""
        adapter = self.adapter
        with ExitStack() as stack:
            for step in adapter.saved_state(part for part, _ in self.settings):
                stack.callback(step)
            for part, attributes in self.settings:
                stack.callback(vars(part).update, _plain_attributes(part))
                vars(part).update(attributes)
            for member in self.members:
                if not adapter.is_parameter(member):
                    stack.enter_context(adapter.substituting(member, member.detach().clone()))
            yield


def _is_instance(value: object) -> bool:
    is_code = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return not is_code and isinstance(getattr(value, "__dict__", None), dict)


def _plain_attributes(value: object) -> dict[str, Any]:
    public = ((str(name), x) for name, x in vars(value).items() if not str(name).startswith("_"))
    return {name: x for name, x in public if type(x) in PLAIN}
