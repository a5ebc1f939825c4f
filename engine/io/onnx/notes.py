"""What a user should know of a model's parameters, where they may not be the module's."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from ...runtime.feed import listed
from .exporters import Record
from .parameters import ParameterRule, is_named_as_weight

_ADVICE = "docs/onnx.md says how to export"


def on_gradients(record: Record, learnt: list[str]) -> Iterator[str]:
    copied = {origin for name in learnt for origin in record.origins.get(name, ())}
    for name in (name for name in learnt if name in copied and record.parameters is not None):
        yield (
            f"the exporter copied {name!r} for some of its uses, so it gets only part of its "
            "gradient; export with optimize=False"
        )
    if rescaled := [repr(name) for name in record.rescaled if name in learnt]:
        yield (
            f"the exporter folded a batch norm into {listed(rescaled)}, so the value and the "
            "gradient are not the module's of that name; export with optimize=False"
        )


def on_training(rule: ParameterRule, learnt: list[str]) -> Iterator[str]:
    record = rule.record
    if record.lost:
        lost = listed([repr(name) for name in record.lost], 3)
        yield f"the exporter left out {lost}, which cannot train; {_ADVICE}"
    if folded := [name for name in learnt if name in record.origins]:
        yield (
            f"the exporter folded or merged parameters into others, such as {folded[0]!r}, which "
            f"are trained, fed and saved in that form; {_ADVICE}"
        )
    if unsure := [name for name in learnt if not rule.is_sure(name)]:
        yield (
            "does not say which tensors are buffers or frozen. Unless --freeze names them, "
            f"these will train: {listed(_by_module(learnt), 8)}"
        )
        odd = [repr(v) for v in unsure if not is_named_as_weight(v) and v not in record.origins]
        if 0 < len(odd) < len(learnt):
            yield f"of those, these are not named as a layer's weight or bias: {listed(odd, 8)}"


def _by_module(names: list[str]) -> list[str]:
    """As globs, each for one part of the innermost module that holds them all."""
    groups = defaultdict[str, list[str]](list)
    levels = zip(*(name.split(".")[:-1] for name in names if "::" not in name))
    shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))
    for name in names:
        start = re.match(rf".*::|([^.]*\.){{{shared + 1}}}", name)
        groups[start[0] if start else name].append(name)
    return [
        f"'{start}*' ({len(group)})" if len(group) > 1 else repr(group[0])
        for start, group in groups.items()
    ]
