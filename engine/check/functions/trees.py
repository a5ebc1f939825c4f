"""Values nested in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

Path = tuple[Hashable, ...]


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    children = _children(tree)
    if children is None:
        yield path, tree
    else:
        for key, child in children.items():
            yield from leaves(child, (*path, key))


def replaced(tree: Any, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """`tree` with `values` at their paths. Containers that hold none of them are not copied."""
    if path in values:
        return values[path]
    old = _children(tree) or {}
    new = {key: replaced(child, values, (*path, key)) for key, child in old.items()}
    if all(new[key] is child for key, child in old.items()):
        return tree
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(list(new.values()))
    twin = copy.copy(tree)
    for key, child in new.items():
        if isinstance(twin, dict):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # the dataclass may be frozen
    return twin


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def spread(values: Any) -> tuple[Any, ...]:
    """Arguments or results, of which a single one may come bare."""
    return tuple(values) if isinstance(values, tuple | list | range | Iterator) else (values,)


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return None
