"""The processor that code is written for, and the function that is being written."""

import functools
import os
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from .objects import cached

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# numba's own variables, so that one setting holds every kernel to an older processor.
_NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
_HAS = set(_FEATURES.split(","))
_VECTOR_BYTES = 64 if "+avx512f" in _HAS else 32 if "+avx" in _HAS else 16
REGISTERS = 32 if "+avx512f" in _HAS or "+sse2" not in _HAS else 16

INDEX = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()


def lane_count(dtype: np.dtype[Any]) -> int:
    return _VECTOR_BYTES // dtype.itemsize


class _Stage:
    """There is one, since kernels are written under a lock."""

    def begin(self, dtype: np.dtype[Any], parameters: list[Any]) -> Any:
        self.dtype, self.lanes = dtype, lane_count(dtype)
        self.float = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
        self.floats = ir.VectorType(self.float, self.lanes)
        self.bits = ir.VectorType(ir.IntType(8 * dtype.itemsize), self.lanes)
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), parameters), "kernel")
        self.builder = ir.IRBuilder(function.append_basic_block())
        return function.args

    def variable(self, kind: Any) -> Any:
        """Its address. Made at the function's start, it is kept in a register."""
        here = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        address = self.builder.alloca(kind)
        self.builder.position_at_end(here)
        return address

    def intrinsic(self, name: str, result: Any, *arguments: Any, suffix: str = "") -> Any:
        """A call of one of LLVM's functions on vectors of floats."""
        name = f"llvm.{name}.v{self.lanes}f{8 * self.dtype.itemsize}{suffix}"
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(self.declared(name, kind), arguments)

    def declared(self, name: str, kind: Any) -> Any:
        return self.module.globals.get(name) or ir.Function(self.module, kind, name)

    def finish(self, *, keep: bool) -> Any:
        """An engine that holds the machine code while it lives. With `keep`, so does the disk."""
        self.builder.ret_void()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(_NAME, _FEATURES, opt=2, jit=True)
        source = f"; {machine.triple} {_NAME} {_FEATURES} {llvm.llvm_version_info}\n{self.module}"
        compile_it = functools.partial(_object_code, source, machine)
        code = cached(source, compile_it) if keep else compile_it()
        engine = llvm.create_mcjit_compiler(_parsed("", machine), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine


def _parsed(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _object_code(source: str, machine: Any) -> bytes:
    module, tuning = _parsed(source, machine), llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


stage = _Stage()
