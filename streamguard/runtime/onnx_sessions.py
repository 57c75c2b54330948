"""Creation and caching of ONNX Runtime sessions."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from streamguard_kernels.jit import Floats

from streamguard.errors import EncoderError
from streamguard.runtime.device_setting import get_requested_device

logger = logging.getLogger(__name__)

_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
# The defaults benchmark every algorithm for each new input length, and use TF32's 10-bit mantissa.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}
_stdout_lock = threading.Lock()  # Overlapping redirections could restore the wrong stream.

onnxruntime.disable_telemetry_events()  # Covers a program that imported onnxruntime before streamguard.


@cache
def _prepare_cuda() -> bool:
    """Return whether CUDA is worth trying. If so, load its libraries."""
    # The GPU build of ONNX Runtime lists CUDA on every machine, so also check for the driver.
    driver_paths = [
        Path("/dev/nvidiactl"),
        Path("/dev/dxg"),
        Path(os.environ.get("WINDIR", ""), "System32/nvcuda.dll"),
    ]
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers() or not any(map(Path.exists, driver_paths)):
        return False
    with _stdout_lock, redirect_stdout(sys.stderr):  # It prints each library that is missing.
        onnxruntime.preload_dlls()
    return True


def open_session(model: Path | bytes, *, gpu: bool) -> onnxruntime.InferenceSession:
    """Return a single-threaded session. Sessions are stateless, so the most recent ones are cached and shared.

    Args:
        model: The path of an ONNX file, or a serialized graph.
        gpu: Use CUDA if it works, unless the requested device is "cpu".
    """
    modified_ns = model.stat().st_mtime_ns if isinstance(model, Path) else 0
    return _create_session(model, gpu and get_requested_device() != "cpu" and _prepare_cuda(), modified_ns)


@lru_cache(8)
def _create_session(model: Path | bytes, uses_cuda: bool, _modified_ns: int) -> onnxruntime.InferenceSession:
    if not uses_cuda:
        return _Session(model, [_CPU_PROVIDER])
    try:
        return _CudaSession(model)
    except Exception as error:
        cpu_session = _Session(model, [_CPU_PROVIDER])  # Raises if the model is the cause.
        _log_cpu_fallback(error)
        return cpu_session


class _Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    def __init__(self, model: Path | bytes, providers: list[Any]) -> None:
        options = onnxruntime.SessionOptions()
        # Callers run several inferences concurrently, which is more efficient than parallelizing each one.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # Some releases fuse a Pad into an AveragePool with ceil_mode, which changes CAM++'s embeddings.
        # ONNX Runtime's own fallback to the CPU drops `disabled_optimizers`, and prints to standard output.
        super().__init__(model, options, providers, disabled_optimizers=["Pad_Fusion"], enable_fallback=False)


class _CudaSession(_Session):
    """Moves to the CPU permanently if an inference fails only on CUDA, as it does on a GPU that has no kernels."""

    def __init__(self, model: Path | bytes) -> None:
        super().__init__(model, [(_CUDA_PROVIDER, _CUDA_OPTIONS), _CPU_PROVIDER])
        self._source_model = model
        self._cpu_session: _Session | None = None

    def run(self, *arguments: Any) -> Any:
        if self._cpu_session:
            return self._cpu_session.run(*arguments)
        try:
            return super().run(*arguments)
        except Exception as error:
            cpu_session = open_session(self._source_model, gpu=False)
            outputs = cpu_session.run(*arguments)  # Raises if the input is the cause.
            self._cpu_session = cpu_session
            _log_cpu_fallback(error)
            return outputs


def _log_cpu_fallback(error: Exception) -> None:
    logger.warning("ONNX Runtime failed on CUDA, and uses the CPU: %s", str(error).partition("\n")[0])


def make_graph_runner(name: str, model_path: Path) -> Callable[[Floats], Floats]:
    """Return a function that maps the graph's single input, a batch of waveforms, to its first output.

    Raises:
        EncoderError: The graph cannot be loaded. The returned function raises it if inference fails.
    """
    try:
        session = open_session(model_path, gpu=True)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class.
        raise EncoderError(f"ONNX Runtime cannot load {name}: {error}") from error
    input_name = session.get_inputs()[0].name

    def run_graph(waveforms: Floats) -> Floats:
        try:
            return np.asarray(session.run(None, {input_name: waveforms})[0], np.float32)
        except Exception as error:
            raise EncoderError(f"{name} failed on {waveforms.shape[-1]} samples: {error}") from error

    return run_graph
