"""Typed attributes, read from a kernel's keyword-only parameters."""

import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from .errors import InputError, unknown
from .kernel import OPT_INS, Function, keyword_parameters
from .variable import NON_FINITE

_LIMIT = 2**31 - 1  # GPU kernels take attributes as C ints
Integer = Annotated[int, msgspec.Meta(ge=-_LIMIT, le=_LIMIT)]
Count = Annotated[int, msgspec.Meta(ge=0, le=_LIMIT)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=_LIMIT)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Attribute:
    type: Any
    default: Any = inspect.Parameter.empty

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty


def declared_attributes(function: Function) -> dict[str, Attribute]:
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = keyword_parameters(function)
    attributes = {
        name: Attribute(hints.get(name, Any), parameter.default)
        for name, parameter in parameters.items()
        if name not in OPT_INS
    }
    if "seed" in parameters:
        attributes["seed"] = Attribute(Count | None, None)
    return attributes


def checked_attributes(
    declared: Mapping[str, Attribute], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every declared attribute: the given value in its declared type, or else its default."""
    problems = [unknown("attribute", name, declared) for name in given if name not in declared]
    misspelt = bool(problems)
    values = {}
    for name, attribute in declared.items():
        if name in given:
            try:
                values[name] = _attribute_value(given[name], attribute.type)
            except InputError as error:
                problems.append(f"attribute {name!r}: {error}")
        elif not attribute.required:
            values[name] = attribute.default
        elif not misspelt:
            problems.append(f"attribute {name!r} is required")
    if problems:
        raise InputError(*problems)
    return values


def _attribute_value(value: Any, expected: Any) -> Any:
    """JSON has no infinity and no NaN, so a file spells them as strings."""
    try:
        return convert(value, expected)
    except InputError:
        numeric = _with_numbers(value)
        if numeric == value:
            raise
        return convert(numeric, expected)


def _with_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_numbers(entry) for entry in value]
    return float(value) if isinstance(value, str) and value in NON_FINITE else value


def convert(value: Any, expected: Any) -> Any:
    """`value` as the type `expected`."""
    try:
        return msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeError) as error:
        if typing.get_origin(expected) is Literal:
            choices = map(str, typing.get_args(expected))
            raise InputError(unknown("value", str(value), choices)) from None
        text = str(error).replace("`", "").replace(" - at $", " at ")
        raise InputError(text[0].lower() + text[1:]) from None
