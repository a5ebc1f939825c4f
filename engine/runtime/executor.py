"""Runs ops. Names, shapes, kernels and buffers are resolved once, and each step only calls."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from ...kernels.arrays import Array, module_of
from ...kernels.errors import InputError, user_code
from ...kernels.spec import Spec
from ..graph.collector import collector_paused
from ..graph.infer import infer, legal_ids
from ..graph.op import Op
from ..graph.pruning import prune
from .call import Call, Context, Scope
from .memory import plan_memory, require_room


class Program:
    """Ops in single assignment, compiled for inputs of fixed specs.

    Only the tensors in `keep` (None keeps all) are sure to be computed and to last until the
    next step, which reuses their memory.
    """

    @collector_paused()
    def __init__(
        self,
        ops: Iterable[Op],
        inputs: Mapping[str, Spec],
        keep: Collection[str] | None = None,
        context: Context | None = None,
    ) -> None:
        ops = list(ops)
        self.context = context or Context()
        self.inputs = inputs
        self.specs = infer(ops, inputs)
        self._legal: defaultdict[str, dict[range, Op]] = defaultdict(dict)
        for op in ops:
            for name, legal in legal_ids(op, self.specs):
                self._legal[name].setdefault(legal, op)

        self.keep = list(self.specs if keep is None else keep)
        ops = ops if keep is None else prune(ops, self.keep)
        self.calls = [Call(op, self.specs, self.context) for op in ops if op.writes]
        layout = plan_memory(self.calls, self.specs, self.keep)
        fed_bytes = sum(spec.nbytes for spec in inputs.values())
        needed = fed_bytes + layout.arena_bytes + layout.returned_bytes
        require_room(needed, self.specs, self.context.device)

        self.scope: Scope = self._buffers(layout.offsets, layout.arena_bytes)
        self._steps = [
            self._step(call, layout.releases.get(index, []))
            for index, call in enumerate(self.calls)
        ]

    def feed(self, values: Mapping[str, Array]) -> None:
        """Set inputs for the steps to come. Ids are validated here, before they are moved."""
        for name, value in values.items():
            spec = self.inputs[name]
            if value.shape != spec.shape:
                raise InputError(f"{name!r} must have shape {spec}, not {list(value.shape)}")
            if name in self._legal:
                _validate_ids(name, value, self._legal[name])
            self.scope[name] = self.context.device.xp.asarray(value, spec.dtype)

    def run(self) -> dict[str, Array]:
        """One step. Gives the kept tensors."""
        self._take(self._steps)
        return {name: self.scope[name] for name in self.keep}

    def trace(self) -> Iterator[Call]:
        """One step, pausing after each call, while its outputs are in `scope`."""
        for call, step in zip(self.calls, self._steps):
            self._take((step,))
            yield call

    @np.errstate(all="ignore")
    def _take(self, steps: Iterable[Callable[[], object]]) -> None:
        try:
            for step in steps:
                step()
        except (Exception, SystemExit):
            with user_code(str(self.calls[self._steps.index(step)].op)):
                raise

    def _buffers(self, offsets: Mapping[str, int], size: int) -> Scope:
        block = self.context.device.xp.empty(size + 64, np.uint8)
        skip = -block.ctypes.data % 64 if self.context.device.kind == "cpu" else 0  # a cache line
        buffers = {}
        for name, offset in offsets.items():
            spec, start = self.specs[name], skip + offset
            buffers[name] = block[start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape)
        return buffers

    def _step(self, call: Call, releases: list[str]) -> Callable[[], object]:
        """It must not hold `self`: in a cycle, the buffers would outlive the program's last use."""
        run, scope = call.bind(self.scope), self.scope
        computed_ids = [(name, self._legal[name]) for name in call.op.writes if name in self._legal]
        # An output that nothing reads waits for the next step, so that `trace` can show it.
        releases = [name for name in releases if name not in call.op.writes]
        if not releases and not computed_ids:
            return run

        def step() -> None:
            run()
            for name, legal in computed_ids:
                _validate_ids(name, scope[name], legal)
            for name in releases:
                scope[name] = None

        return step


def _validate_ids(name: str, ids: Array, readers: Mapping[range, Op]) -> None:
    if ids.size == 0:
        return
    extremes = int(ids.min()), int(ids.max())
    for legal, op in readers.items():
        for value in extremes:
            if value not in legal:
                index = [int(i) for i in module_of(ids).argwhere(ids == value)[0]]
                raise InputError(
                    f"{op}: {name!r} holds {value} at {index}, "
                    f"outside the range {legal.start} to {legal.stop - 1}"
                )
