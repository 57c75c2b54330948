"""Position-independent object files for this CPU, from numba's LLVM IR and from arrays."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import platformdirs
from llvmlite import binding, ir
from numba import float32, float64, int64
from numba.types import CPointer
from streamguard_kernels.jit import KERNELS_DIGEST, REALTIME_OPTIONS, compute_source_digest

from streamguard.plugin import native
from streamguard.runtime.atomic_write import write_atomically

_MEMORY, _CHANNELS = numba.from_dtype(native.MEMORY_DTYPE), CPointer(CPointer(float32))
_SIGNATURES: dict[Callable[..., int], Any] = {  # entry_points.c declares the same.
    native.configure_instance: int64(_MEMORY, float64, int64, float64, float64, float64),
    native.run_instance: int64(_MEMORY, int64, _CHANNELS, _CHANNELS, int64, float64, float64),
}
_SOURCE_PATTERNS = ("plugin/*.py", "engine/*.py", "config/constants.py")


def get_or_compile_functions() -> dict[str, bytes]:
    """Return an object file for each function of `native`, by its name. They hold no weights, and are cached."""
    directory = platformdirs.user_cache_path("streamguard") / "plugin" / _compute_cache_key()
    objects = {}
    for function, signature in _SIGNATURES.items():
        name = function.__name__
        path = directory / f"{name}.o"
        try:
            objects[name] = path.read_bytes()
        except OSError:
            objects[name] = _compile_function(function, signature)
            with suppress(OSError), write_atomically(path) as temporary_path:  # The cache is optional.
                temporary_path.write_bytes(objects[name])
    return objects


def compile_array(name: str, values: np.ndarray) -> bytes:
    """Return an object file that defines the constant `name` with the content of `values`."""
    module, array_type = ir.Module(), ir.ArrayType(ir.IntType(8), values.nbytes)
    variable = ir.GlobalVariable(module, array_type, name)
    variable.initializer = ir.Constant(array_type, bytearray(values.tobytes()))
    variable.global_constant, variable.align = True, values.itemsize
    return _emit_object(str(module), name, name)


def _compile_function(function: Callable[..., int], signature: Any) -> bytes:
    # A cfunc's wrapper would report exceptions through CPython, so C calls the bare function.
    dispatcher = numba.njit(signature, no_cpython_wrapper=True, **REALTIME_OPTIONS)(function)
    (result,) = dispatcher.overloads.values()
    return _emit_object(dispatcher.inspect_llvm(signature.args), result.fndesc.mangled_name, function.__name__)


def _emit_object(llvm_ir: str, symbol: str, new_symbol: str) -> bytes:
    """Compile `llvm_ir`. Only `symbol` is visible to the linker, as `new_symbol`, and the library exports nothing."""
    module = binding.parse_assembly(llvm_ir)
    for value in [*module.functions, *module.global_variables]:
        if value.name == symbol:
            value.name, value.visibility = new_symbol, "hidden"
        elif not value.is_declaration:
            value.linkage = "internal"
    module.triple = binding.get_process_triple()
    cpu_name, features = _get_host_cpu()
    target = binding.Target.from_triple(module.triple)
    machine = target.create_target_machine(cpu_name, features, opt=3, reloc="pic", codemodel="small")
    return bytes(machine.emit_object(module))


def _get_host_cpu() -> tuple[str, str]:
    """Return the CPU name and features that numba compiles for, which NUMBA_CPU_NAME can override."""
    _, cpu_name, features = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    return cpu_name, features


def _compute_cache_key() -> str:
    package_directory = Path(__file__).parents[1]
    digest = compute_source_digest(path for pattern in _SOURCE_PATTERNS for path in package_directory.glob(pattern))
    identity = digest, KERNELS_DIGEST, numba.__version__, binding.get_process_triple(), _get_host_cpu()
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
