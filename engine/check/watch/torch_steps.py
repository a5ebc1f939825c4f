"""The hooks that show a stepper PyTorch's optimizers, threads, process groups and compiler."""

import ctypes
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves

from ..definitions import Definition
from ..frameworks.versions import guards_ignore_modes
from ..numeric.blocks import trim_heap
from ..patching import once_imported, patched
from ..replay import kernels
from ..steps.ledger import Ledger
from ..steps.pytorch.compiled import Compiled
from ..steps.pytorch.judge import judge
from ..steps.pytorch.mode import unobserved
from ..steps.pytorch.record import Node, Step
from ..steps.pytorch.stepper import Stepper
from .gaps import Gap
from .recorder import Recorder, Stop


class _Judging(threading.Thread):
    """A new thread has none of the script's modes, autocast or saved-tensor hooks."""


class Steps:
    def __init__(self, recorder: Recorder, ledger: Ledger) -> None:
        self.recorder, self.ledger = recorder, ledger
        self.stepper = Stepper(ledger, self._deliver)
        self.traced = WeakKeyDictionary[Any, Definition]()
        """The function that each subgraph of a compiled graph was traced from."""
        self._depth = 0
        self._is_forked = self._was_entered = False
        self._module_hook: Any = None

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(patched(torch.optim.Optimizer, "add_param_group", self._add_group))
            stack.enter_context(patched(threading.Thread, "_bootstrap_inner", self._in_thread))
            stack.enter_context(patched(torch.utils.data._utils.worker, "_worker_loop", self._load))
            if torch.distributed.is_available():
                c10d = torch.distributed.distributed_c10d
                stack.enter_context(patched(c10d, "_update_default_pg", self._set_group))
            stack.enter_context(once_imported("torch._dynamo", self._under_dynamo))
            if self.ledger.is_for_comparing:
                register = torch.nn.modules.module.register_module_forward_hook
                self._module_hook = stack.enter_context(
                    register(partial(unobserved, self._on_module))
                )
            kernels.listeners.append(listener := self.stepper.mode.on_launch)
            stack.callback(kernels.listeners.remove, listener)
            self.recorder.on_fork.append(self._restart)
            self.ledger.pending.append(self._finish)
            stack.callback(self.stepper.mode.leave)
            self.stepper.open()
            self._join_group()
            yield

    @staticmethod
    def is_judging() -> bool:
        return isinstance(threading.current_thread(), _Judging)

    def around_call(
        self,
        kind: Any,
        definition: Definition | None,
        begun: Any,
        args: Any,
        run: Callable[[], Any],
    ) -> Any:
        mode = self.stepper.mode
        if not (scribe := mode.active if mode.is_entered else None):
            return run()
        definition = definition or self._traced_from(kind)
        name = definition.name if definition else kind.__name__
        node, result = Node(name, definition=definition, is_call=True), None
        if hasattr(kind, "_aot_id"):
            node.opaque = "it was compiled before the watch, and its stop-gradients are gone"
        unobserved(scribe.begin_call, node, begun.context, args, begun.is_taping)
        try:
            result = run()
        finally:
            unobserved(scribe.end_call, node, args, result, begun.is_taping)
        return result

    @property
    def waits(self) -> bool:
        """Whether the script must go on to its optimizer's step before it is stopped."""
        return bool(self.stepper.is_exported and self.stepper.leaves.optimizers)

    def around_backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_forked:
            self._wake()
        return self.stepper.around_backward(run, args, kwargs)

    # Optimizers

    def _add_group(
        self, add: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        add(optimizer, *args, **kwargs)
        self._wake()
        unobserved(self.stepper.on_parameters, optimizer)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """With a closure, the backward is yet to come."""
        self._depth += 1
        self.stepper.leaves.stepped.add(optimizer)
        if self._depth > 1:  # one optimizer wraps another
            return None
        self.stepper.leaves.optimizers.add(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            unobserved(self.stepper.before_step, optimizer)
            self.stepper.mode.local.is_paused = True
            return None
        self.stepper.mode.local.is_paused, calls = True, list[None]()

        def watched(*given: Any) -> Any:
            calls.append(None)
            with self.stepper.mode.paused(len(calls) > 1):
                loss = closure(*given)
                if len(calls) == 1:
                    unobserved(self.stepper.before_step, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.stepper.mode.local.is_paused = False
            with torch._C.DisableTorchFunction():
                self.stepper.after_step(optimizer)
            if self.recorder.count_step():
                raise Stop

    # Threads and processes

    def _in_thread(self, run: Callable[[Any], None], thread: threading.Thread) -> None:
        mode = self.stepper.mode
        if mode.scribe and not isinstance(thread, _Judging):
            mode.enter()
        try:
            run(thread)
        finally:
            mode.leave()

    def _load(self, run: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.stepper.close()
        run(*args, **kwargs)

    def _restart(self) -> None:
        """A fork records nothing until it shows that it trains, as a data loader's never does."""
        stepper, optimizers = self.stepper, self.stepper.leaves.optimizers
        stepper.close()
        stepper.restart()
        stepper.leaves.optimizers, self._is_forked, self._depth = optimizers, True, 0

    def _wake(self) -> None:
        if self._is_forked:
            self._is_forked = False
            self.stepper.open()

    def _set_group(self, update: Callable[[Any], None], group: Any) -> None:
        update(group)
        self._join_group()

    def _join_group(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._wake()
            self.stepper.on_group()
            if self.stepper.ranks > 1:
                store = torch.distributed.distributed_c10d._get_default_store()
                self.recorder.on_group(self.stepper.rank, self.stepper.ranks, store)

    # The compiler

    @contextmanager
    def _under_dynamo(self, dynamo: ModuleType) -> Iterator[None]:
        def convert(original: Callable[..., Any], /, *args: Any) -> Any:
            if self._module_hook:  # it could not be traced
                self._module_hook.remove()
            self._was_entered = self.stepper.mode.is_entered
            with self.stepper.mode.lifted():
                return original(*args)

        def make_guards(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            """They must hold under the mode, or each call would compile again."""
            mode = self.stepper.mode
            with ExitStack() as stack:
                if self._was_entered and not guards_ignore_modes(torch):
                    stack.enter_context(mode.paused())
                    stack.callback(mode.leave)
                    mode.enter()
                original(*args, **kwargs)

        def compile_graph(
            original: Callable[..., Any], owner: Any, graph: Any, /, *args: Any
        ) -> Any:
            if owner.export:
                return original(owner, graph, *args)
            twin, compiled = Compiled(self.stepper.mode, graph), original(owner, graph, *args)
            if getattr(compiled, "__self__", compiled) is graph:  # nothing was compiled
                return compiled
            return lambda *inputs: twin(compiled, *inputs)

        with (
            patched(dynamo.convert_frame.CatchErrorsWrapper, "__call__", convert),
            patched(dynamo.guards.CheckFunctionManager, "__init__", make_guards),
            patched(dynamo.output_graph.OutputGraph, "call_user_compiler", compile_graph),
        ):
            yield

    def _traced_from(self, kind: Any) -> Definition | None:
        is_template = kind.__module__ == "torch._functorch.autograd_function"
        values = inspect.getclosurevars(kind.forward).nonlocals.values() if is_template else ()
        graphs = (x for x in values if isinstance(x, torch.fx.GraphModule))
        return next((self.traced[graph] for graph in graphs if graph in self.traced), None)

    def _on_module(self, module: Any, args: Any, output: Any) -> None:
        if scribe := self.stepper.mode.active:
            scribe.on_module(module, tree_leaves(args), tree_leaves(output))

    # Results

    def _deliver(self, step: Step, is_cheap: bool) -> None:
        if self.stepper.is_exported:
            self.ledger.export(step)
            return
        self.ledger.on_progress(f"checking step {step.number}")
        done = threading.Event()

        def check() -> None:
            try:
                self.ledger.add(judge([step], self.ledger, is_cheap))
            finally:
                done.set()

        thread = _Judging(target=check, daemon=True)
        thread.start()
        try:
            thread.join()
        except KeyboardInterrupt:
            identity = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
            raise
        finally:
            done.wait()
        if not is_cheap:
            trim_heap()  # glibc would keep gigabytes for a thread that has gone

    def _finish(self) -> None:
        stepper, recorder = self.stepper, self.recorder
        stepper.finish(recorder.is_cut_short)
        self.ledger.has_backward |= stepper.has_passed
        for definition in stepper.solvers & recorder.records.keys():
            recorder.records[definition].is_solver = True
        for definition in stepper.communicating & recorder.records.keys():
            recorder.withdraw(definition, Gap.COLLECTIVE)
