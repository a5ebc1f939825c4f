"""Strict JSON, with the place of each fault."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...kernels.errors import InputError, require
from ..graph.limits import MAX_FILE_BYTES


class _Flaw(str):
    """Stands in for a value that JSON's hooks reject, until its place is known."""


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    require_small(content)
    return parse_json(content)


def require_small(content: bytes) -> None:
    require(len(content) <= MAX_FILE_BYTES, f"is over the limit of {MAX_FILE_BYTES >> 20} MiB")


def parse_json(content: bytes | str) -> Any:
    flaws: list[_Flaw] = []

    def flaw(problem: str) -> _Flaw:
        flaws.append(_Flaw(problem))
        return flaws[-1]

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built: dict[str, Any] = {}
        for key, value in pairs:
            built[key] = flaw(f"the key {key!r} is given twice") if key in built else value
        return built

    try:
        document = json.loads(
            content,
            object_pairs_hook=build_object,
            parse_float=_number,
            parse_constant=lambda word: flaw(f'{word} is not JSON; write "{float(word)}"'),
        )
        if flaws:
            raise InputError(*_located_flaws(document, ""))
    except json.JSONDecodeError as error:
        raise InputError(_syntax_problem(error)) from None
    except RecursionError:
        raise InputError("is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start}: not text in UTF-8, UTF-16 or UTF-32") from None
    except ValueError as error:
        raise InputError(*getattr(error, "problems", [str(error)])) from None
    return document


def strict(value: Any) -> Any:
    """`value` as data that strict JSON can hold: non-finite numbers become strings."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, msgspec.Struct):
        value = msgspec.to_builtins(value)
    if isinstance(value, dict):
        return {key: strict(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [strict(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _number(text: str) -> float:
    """JSON has one kind of number, so 2.0 serves wherever 2 does."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def _located_flaws(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, _Flaw):
        yield f"{place.lstrip('.') or 'top level'}: {value}"
    elif isinstance(value, dict):
        for key, entry in value.items():
            yield from _located_flaws(entry, f"{place}.{key}")
    elif isinstance(value, list):
        for index, entry in enumerate(value):
            yield from _located_flaws(entry, f"{place}[{index}]")


def _syntax_problem(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "is empty"
    if after.startswith(("//", "/*", "#")):
        cause = "JSON allows no comments"
    elif after.startswith("```"):
        cause = "JSON allows no Markdown fence"
    elif re.match(r",\s*[]}]", before[-1:] + after) or "trailing comma" in error.msg:
        cause = "JSON allows no trailing comma"
    elif not after:
        cause = "the file ends too soon"
    else:
        cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    return f"line {error.lineno}, column {error.colno}: {cause}"
