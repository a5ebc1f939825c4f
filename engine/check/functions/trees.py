"""Values nested in tuples, lists, mappings, dataclasses and JAX's pytrees."""

import copy
import dataclasses
import sys
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any

KeyPath = tuple[Hashable, ...]


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    children = _children(tree)
    if children is None:
        yield path, tree
    else:
        for key, child in children.items():
            yield from leaves(child, (*path, key))


def replaced(tree: Any, values: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """`tree` with `values` at their paths. Containers that hold none of them are not copied."""
    if path in values:
        return values[path]
    old = _children(tree) or {}
    new = {key: replaced(child, values, (*path, key)) for key, child in old.items()}
    if all(new[key] is child for key, child in old.items()):
        return tree
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(list(new.values()))
    if isinstance(tree, dict) or dataclasses.is_dataclass(tree):
        twin: Any = copy.copy(tree)
    elif pytree := _pytree(tree):
        return pytree[1].unflatten(new.values())
    elif isinstance(tree, MutableMapping):  # a shallow copy may share its store
        twin = copy.deepcopy(tree, {id(child): child for child in old.values()})
    else:
        return type(tree)(new)
    for key, child in new.items():
        if isinstance(twin, MutableMapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # the dataclass may be frozen
    return twin


def subscripts(path: KeyPath) -> str:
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
    if pytree := _pytree(tree):
        return {_key(entry): child for (entry,), child in pytree[0]}
    return tree if isinstance(tree, Mapping) else None


def _pytree(tree: Any) -> tuple[list[Any], Any] | None:
    """The children with their keys, and the structure, if JAX knows the type as a container."""
    util = sys.modules.get("jax.tree_util")
    if not util or tree is None or util.all_leaves([tree]):
        return None
    children, structure = util.tree_flatten_with_path(tree, lambda node: node is not tree)
    return children, structure


def _key(entry: Any) -> Hashable:
    """Each kind of JAX key holds one name or position."""
    key: Hashable = getattr(entry, entry.__match_args__[0])
    return key
