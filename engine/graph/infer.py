"""Shapes and types for a whole net, worked out before any kernel runs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...kernels.declaration import GRAD, Operator, Slot
from ...kernels.errors import InputError, Problems, require, user_code
from ...kernels.kernel import Kernel
from ...kernels.spec import Spec
from ...kernels.spelling import Vocabulary
from ...kernels.variable import MAX_AXES
from .op import EMPTY, Op, as_declared

_MAX_LISTED = 4


def infer(ops: Iterable[Op], inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """The spec of every variable. A fault hides only the ops that depend on it."""
    specs, problems = dict(inputs), Problems()
    unknowable: set[str] = set()
    vocabulary = functools.cache(lambda: Vocabulary(specs))
    for op in ops:
        if unknowable.isdisjoint(op.reads):
            with problems.at(op):
                specs.update(_infer_op(op, specs, vocabulary))
        unknowable.update(name for name in op.writes if name not in specs)
    problems.raise_any()
    return specs


def infer_op(op: Op, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """The specs of what one op writes."""
    return _infer_op(op, specs, lambda: Vocabulary(specs))


def _infer_op(
    op: Op, specs: Mapping[str, Spec], vocabulary: Callable[[], Vocabulary]
) -> dict[str, Spec]:
    _check_inputs(op, specs, vocabulary)
    return _result_specs(op, specs)


def output_specs(op: Op, specs: Mapping[str, Spec]) -> list[list[Any]]:
    """What a forward op's shape rule gives for each output slot."""
    return _apply_rule(op.operator, _arguments(op.operator.inputs, op, specs), op)


def legal_ids(op: Op, specs: Mapping[str, Spec]) -> Iterator[tuple[str, range]]:
    """Each input of `op` that holds ids, and the values that it may take."""
    for slot, name in op.input_entries():
        if slot.within is not None:
            arguments = _arguments((op.operator.forward or op.operator).inputs, op, specs)
            yield name, Kernel(slot.within)(arguments, op.attrs)


def per_slot(slots: Sequence[Slot], result: Any) -> list[list[Any]]:
    """What a kernel or a shape rule returned, as a list of entries for each slot."""
    lone = len(slots) == 1
    if lone and not (isinstance(result, tuple) and len(result) == 1 and not slots[0].variadic):
        nested = isinstance(result, tuple) and len(result) == 1 and isinstance(result[0], list)
        result = result if nested else [result]
    if not isinstance(result, tuple | list) or len(result) != len(slots):
        names = ", ".join(slot.name for slot in slots)
        raise InputError(f"must return one result for each of the slots {names}")
    is_list = [
        slot.variadic and isinstance(entry, tuple | list) for slot, entry in zip(slots, result)
    ]
    return [list(entry) if many else [entry] for many, entry in zip(is_list, result)]


def _check_inputs(op: Op, specs: Mapping[str, Spec], vocabulary: Callable[[], Vocabulary]) -> None:
    floats = {}
    for slot, name in op.input_entries():
        if name not in specs:
            raise InputError(f"input {slot.name}: {vocabulary().unknown('variable', name)}")
        spec = specs[name]
        if slot.dtype == ("int" if spec.is_float else "float"):
            needed = "integers" if spec.is_float else "floats"
            raise InputError(f"input {slot.name} must hold {needed}, but {name!r} is {spec.dtype}")
        if spec.is_float and slot.reads == "value":
            floats[spec.dtype] = name
    if len(floats) > 1:
        mixed = " and ".join(f"{name!r} is {dtype}" for dtype, name in floats.items())
        raise InputError(f"{mixed}; declare one type, or choose one with --dtype")


def _result_specs(op: Op, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """A shape rule knows only slots, so its complaint gets the variables that fill them."""
    try:
        return dict(_grad_specs(op, specs) if op.is_grad else _forward_specs(op, specs))
    except InputError as error:
        slots = ((slot, _listed(names, specs)) for slot, names in op.input_slots.items())
        filling = ", ".join(f"{slot} is {listed}" for slot, listed in slots if listed)
        raise InputError(*(f"{problem} ({filling})" for problem in error.problems)) from None


def _listed(names: Sequence[str], specs: Mapping[str, Spec]) -> str:
    """A long list is cut to one variable of each shape, which leaves the odd one in."""
    shown = names = [name for name in names if name != EMPTY]
    if len(names) > _MAX_LISTED:
        shown = list({specs[name]: name for name in names}.values())[:_MAX_LISTED]
    more = [f"{len(names) - len(shown)} more"] if len(shown) < len(names) else []
    return " and ".join([*(f"{name!r} {specs[name]}" for name in shown), *more])


def _arguments(slots: Sequence[Slot], op: Op, specs: Mapping[str, Spec]) -> list[Any]:
    return [as_declared(s, [specs.get(name) for name in op.input_slots[s.name]]) for s in slots]


def _apply_rule(operator: Operator, arguments: list[Any], op: Op) -> list[list[Any]]:
    with user_code(f"the shape rule of {op}"):
        return per_slot(operator.outputs, operator.rule(arguments, op.attrs))


def _forward_specs(op: Op, specs: Mapping[str, Spec]) -> Iterator[tuple[str, Spec]]:
    for (slot, names), entries in zip(op.output_slots.items(), output_specs(op, specs)):
        if names and len(names) != len(entries):
            raise InputError(f"gives {len(entries)} outputs in slot {slot}, but names {len(names)}")
        for name, spec in zip(names, entries):
            if not isinstance(spec, Spec):
                raise InputError(f"the shape rule must give a Spec for {slot}, not {spec!r}")
            require(spec.ndim <= MAX_AXES, f"a tensor may have at most {MAX_AXES} axes")
            yield name, spec


def _grad_specs(op: Op, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """A gradient is like its variable. The forward's rule then vets the rest of the grad op."""
    forward = op.operator.forward
    assert forward is not None
    # An input that the grad op does not hold is known by its gradient's name, or else taken to
    # be like the output, as it is for an elementwise operator.
    like_output = specs[op.reads[-1]]
    gradients: dict[str, Spec] = {}
    arguments, all_known = [], True
    for slot in forward.inputs:
        held, targets = op.input_slots[slot.name], op.output_slots[slot.name + GRAD]
        if held and targets:
            require(len(held) == len(targets), f"{slot.name}{GRAD} must be as long as {slot.name}")
        entries = []
        for name, target in zip(held or [EMPTY] * len(targets), targets or [EMPTY] * len(held)):
            known = specs.get(name) or specs.get(target.rpartition(GRAD)[0])
            all_known &= known is not None
            entries.append(known or like_output)
            if target != EMPTY:
                require(slot.has_gradient and entries[-1].is_float, f"{slot.name} has no gradient")
                gradients[target] = entries[-1]
        all_known &= bool(entries) or slot.optional
        arguments.append(as_declared(slot, entries))

    results = _apply_rule(forward, arguments, op) if all_known else None
    for index, slot in enumerate(forward.outputs):
        sides = [op.input_slots[slot.name], op.input_slots.get(slot.name + GRAD, ())]
        shapes = [
            [specs[name].shape for name in side] for side in sides if side and EMPTY not in side
        ]
        if results and shapes:
            shapes.append([spec.shape for spec in results[index]])
        if any(other != shapes[0] for other in shapes):
            raise InputError(
                f"{slot.name} and its gradient do not have the shape that the forward gives"
            )
    return gradients
