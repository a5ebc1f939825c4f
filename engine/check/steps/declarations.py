"""What a user has said about some of a script's functions, each by a glob for its name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ..definitions import Definition

Value = TypeVar("Value")


@dataclass(frozen=True)
class Declarations:
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    surrogates: Sequence[str] = ()
    waivers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The contracts that are waived for each."""
    references: Mapping[str, object] = field(default_factory=dict)
    """A function, or its name as `module:function`."""

    def leaves_out(self, definition: Definition) -> bool:
        return definition.matches(self.skip) or bool(
            self.only and not definition.matches(self.only)
        )

    def is_surrogate(self, definition: Definition) -> bool:
        return definition.matches(self.surrogates)

    def trusts(self, definition: Definition) -> bool:
        """Whether a step takes its backward at its word."""
        patterns = [*self.surrogates, *self.references]
        return self.leaves_out(definition) or definition.matches(patterns)

    def waived_for(self, definition: Definition) -> list[str]:
        return [name for names in _matching(self.waivers, definition) for name in names]

    def reference_for(self, definition: Definition) -> object | None:
        return next(iter(_matching(self.references, definition)), None)


def _matching(values: Mapping[str, Value], definition: Definition) -> list[Value]:
    return [value for glob, value in values.items() if definition.matches([glob])]
