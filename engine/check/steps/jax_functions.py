"""From JAX's objects to the functions and rules that users wrote."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
from jax._src import source_info_util
from jax._src.interpreters import ad

from ..definitions import Definition, closed_over


@dataclass(frozen=True)
class Mark:
    """On the name stack, it says whose call an equation is. It adds nothing to any name."""

    definition: Definition | None = None
    is_tap: bool = False
    name: str = ""

    def wrap(self, names: list[str]) -> None:
        pass

    def set(self) -> AbstractContextManager[Any]:
        stack = source_info_util.current_name_stack() + source_info_util.NameStack((self,))
        context: AbstractContextManager[Any] = source_info_util.set_name_stack(stack)
        return context

    @classmethod
    def on(cls, equation: Any) -> "Mark":
        marks = (x for x in reversed(equation.source_info.name_stack.stack) if isinstance(x, cls))
        return next(marks, cls())


def scopes_of(stack: Any) -> list[str]:
    """Flax and Haiku name one for each module."""
    return [part.name for part in stack.stack if isinstance(part, source_info_util.Scope)]


def definition_of(custom: Any) -> Definition | None:
    """None for JAX's own. `custom_jvp(jnp.sin)` is a user's, and is defined where its rule is."""
    own = Definition.of_function(custom.fun, behind=jax._src)
    if not own.is_within(jax._src):
        return own
    rule = vars(custom).get("bwd") or vars(custom).get("jvp")
    if callable(given := closed_over(custom.fun).get("fun")):  # to `custom_gradient`
        return _first_of_a_user(iter([given]))
    found = _first_of_a_user(filter(callable, closed_over(rule).get("jvps", [rule])))
    return found and replace(own, file=found.file, line=found.line)


@lru_cache(4096)
def definition_of_primitive(primitive: Any) -> Definition | None:
    """None unless one of its derivative rules is a user's."""
    tables = ad.primitive_jvps, ad.primitive_transposes, ad.primitive_linearizations
    found = _first_of_a_user(part for table in tables for part in _parts(table.get(primitive)))
    return found and Definition(primitive.name, found.file, found.line)


def definition_among(parameters: Mapping[str, Any]) -> Definition | None:
    """A primitive that is written as a class runs as a parameter of one of JAX's."""
    kinds = (type(x) for x in parameters.values() if hasattr(type(x), "vjp_fwd"))
    return next((d for d in map(Definition.of_class, kinds) if not d.is_within(jax)), None)


def _first_of_a_user(functions: Iterator[Any]) -> Definition | None:
    definitions = map(Definition.of_function, functions)
    return next((each for each in definitions if not each.is_within(jax)), None)


def _parts(rule: Any) -> Iterator[Any]:
    """JAX's helpers, such as `defjvp`, make a rule by partial application to the user's."""
    if isinstance(rule, partial):
        yield from _parts([rule.func, *rule.args])
    elif isinstance(rule, list | tuple):
        yield from (part for each in rule for part in _parts(each))
    elif hasattr(rule, "__code__"):
        yield rule
