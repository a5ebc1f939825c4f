"""Ops that move or repeat values, and stand between the parts of a pattern or slow backward."""

import itertools
from collections import defaultdict

from ..op import Op
from .flow import Flow

_CENTRING = "reduce_mean", "elementwise_sub"


def without_copies(flow: Flow) -> None:
    """Exporters leave many: an Identity, a Cast to the same type, a Dropout that is off."""
    originals: dict[str, str] = {}
    for op in (op for op in flow.ops if flow.kind(op) == "reshape"):
        (source,), (name,) = op.reads, op.writes
        if name not in flow.pinned and flow.specs[source] == flow.specs[name]:
            originals[name] = originals.get(source, source)
    flow.redirect(originals)


def without_repeats(flow: Flow) -> None:
    """A variance that is spelt out takes the mean again, and centres the values again."""
    seen: dict[object, str] = {}
    originals: dict[str, str] = {}
    for op in (op for op in flow.ops if flow.kind(op) in _CENTRING):
        if (name := op.writes[0]) not in flow.pinned:
            axes, reads = op.attrs.get("axes"), tuple(originals.get(v, v) for v in op.reads)
            reduced = None if axes is None else flow.specs[reads[0]].axes(axes)
            if (
                first := seen.setdefault((op.type, reads, reduced, flow.specs[name]), name)
            ) != name:
                originals[name] = first
    flow.redirect(originals)


def join_slices(flow: Flow) -> None:
    """Slices that tile an axis become a split, whose gradient is no sum of mostly zeros."""
    siblings: defaultdict[tuple[str, int], list[tuple[range, Op]]] = defaultdict(list)
    for op in flow.ops:
        if flow.kind(op) == "slice" and len(op.attrs["axes"]) == 1:
            spec, attrs = flow.specs[op.reads[0]], op.attrs
            axis = spec.axis(attrs["axes"][0])
            span = slice(*attrs["starts"], *attrs["ends"], *(attrs["steps"] or [1]))
            siblings[op.reads[0], axis].append((range(spec.shape[axis])[span], op))
    for (name, axis), parts in siblings.items():
        spans, ops = zip(*sorted(parts, key=lambda part: part[0].start))
        sections = list(map(len, spans))
        ends = list(itertools.accumulate(sections, initial=0))
        tiles = spans == tuple(itertools.starmap(range, itertools.pairwise(ends)))
        if tiles and len(parts) > 1 and ends[-1] == flow.specs[name].shape[axis]:
            results = flow.add_many("split", [name], {"sections": sections, "axis": axis}, len(ops))
            named = dict(zip(ops, results))
            in_order = [op for _, op in parts]
            flow.commit(in_order, [named[op] for op in in_order])
