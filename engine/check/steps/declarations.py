"""What a user has said about some of a script's functions, each by a glob for its name."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from ..definitions import Definition

Declared = TypeVar("Declared")


@dataclass(frozen=True)
class Declarations:
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    surrogates: Sequence[str] = ()
    waivers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The contracts that are waived for each."""
    references: Mapping[str, object] = field(default_factory=dict)
    """A function, or its name as `module:function`."""

    def with_waivers(self, waivers: Sequence[str]) -> tuple["Declarations", list[str]]:
        """Takes those of the form GLOB=CONTRACT, and returns the contracts that are for all."""
        own = {glob: list(names) for glob, names in self.waivers.items()}
        for glob, _, name in (x.rpartition("=") for x in waivers if "=" in x):
            own.setdefault(glob, []).append(name)
        return replace(self, waivers=own), [x for x in waivers if "=" not in x]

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
        found = next(iter(_matching(self.references, definition)), None)
        return partial(_call_named, found) if isinstance(found, str) else found


def _call_named(name: str, /, *args: object, **kwargs: object) -> object:
    """Its module is imported only once the script has ended, as it may be the script's own."""
    return pkgutil.resolve_name(name)(*args, **kwargs)


def _matching(values: Mapping[str, Declared], definition: Definition) -> list[Declared]:
    return [value for glob, value in values.items() if definition.matches([glob])]
