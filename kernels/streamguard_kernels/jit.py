"""The decorators that compile the kernels, and the array type aliases."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
Complexes = NDArray[np.complex64]
Ints = NDArray[np.int64]
Record = Any  # An element of a structured array. Compiled code reads its fields as attributes.
Elementwise = Any  # A scalar in compiled code. In Python, a scalar or an array.
Function = TypeVar("Function", bound=Callable[..., object])

# These flags let LLVM vectorize. "nnan" and "ninf" are omitted, so that NaN and infinity still propagate.
_OPTIONS = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy", "no_cfunc_wrapper": True}
# Without numba's runtime there are no reference counts, and code that would allocate does not compile.
REALTIME_OPTIONS = _OPTIONS | {"_nrt": False}


def compute_source_digest(paths: Iterable[Path]) -> str:
    """Return a short hash of the content of the files `paths`."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


KERNELS_DIGEST = compute_source_digest(Path(__file__).parent.glob("*.py"))


def _compile_lazily(function: Function, options: dict[str, Any]) -> Function:
    # numba checks only a function's own file, so its cache would keep an outdated callee from another file.
    # It names the cache's files after `__qualname__`.
    function.__qualname__ += f"_{KERNELS_DIGEST}"
    compiled = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):  # No cache directory is writable, so each process compiles again.
        compiled.enable_caching()
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile `function` on its first call, cache the code on disk, and run it without the GIL."""
    return _compile_lazily(function, _OPTIONS)


def realtime_kernel(function: Function) -> Function:
    """Like `kernel`, but `function` cannot allocate, so it also runs in the plug-in, without Python."""
    return _compile_lazily(function, REALTIME_OPTIONS)


def subroutine(function: Function) -> Function:
    """Let a `realtime_kernel` call `function`. A call from Python is interpreted, and so compiles nothing."""
    return cast(Function, register_jitable(**REALTIME_OPTIONS)(function))


def _define_make_view(_typing_context: Any, source_type: Any, shape_type: Any, dtype_type: Any) -> Any:
    view_type = numba.types.Array(dtype_type.dtype, len(shape_type), "C")

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(source_type)(context, builder, arguments[0])
        view = context.make_array(view_type)(context, builder)
        shape = cgutils.unpack_tuple(builder, arguments[1])
        item_size = context.get_abi_sizeof(context.get_data_type(view_type.dtype))
        strides = [context.get_constant(numba.intp, item_size)]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], length))
        data = builder.bitcast(source.data, view.data.type)
        context.populate_array(view, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
        return view._getvalue()

    return view_type(source_type, numba.types.UniTuple(numba.intp, len(shape_type)), dtype_type), generate_code


# make_view(array, shape, dtype) reinterprets the start of a contiguous array, in compiled code only, without a bounds
# check. `reshape`, `view` and `numba.carray` need numba's runtime.
make_view: Callable[[np.ndarray, tuple[int, ...], DTypeLike], np.ndarray] = intrinsic(_define_make_view)
