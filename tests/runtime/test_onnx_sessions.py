"""ONNX Runtime on a machine with an NVIDIA driver. Its Python layer is real, and its native CUDA provider is a mock."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as native

import streamguard
from streamguard.anonymize import renderer as anonymizing_renderer
from streamguard.errors import EncoderError, StreamGuardError
from streamguard.runtime import device_setting, onnx_sessions
from streamguard.runtime.onnx_sessions import make_graph_runner

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
WAVEFORMS = np.ones((1, 4), np.float32)


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "negate.onnx"
    graph = "negate (float[batch, 4] x) => (float[batch, 4] y) { y = Neg(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), path)
    return path


@pytest.fixture
def mock_cuda(monkeypatch):
    """`sessions` records (first provider, disabled optimizers). `failing_stage` may be set to "create" or "run"."""
    state = SimpleNamespace(sessions=[], failing_stage=None, cuda_run_count=0)

    class MockNativeSession(native.InferenceSession):
        def initialize_session(self, providers, _provider_options, disabled_optimizers):
            state.sessions.append((providers[0], disabled_optimizers))
            self.uses_cuda = CUDA in providers
            if self.uses_cuda and state.failing_stage == "create":
                raise RuntimeError("CUDA driver version is insufficient")
            super().initialize_session([CPU], [{}], disabled_optimizers)

        def run(self, *arguments):
            state.cuda_run_count += self.uses_cuda
            if self.uses_cuda and state.failing_stage == "run":
                raise native.EPFail("no kernel image is available")
            return super().run(*arguments)

    path_exists = Path.exists
    monkeypatch.setattr(Path, "exists", lambda path: path.name == "nvidiactl" or path_exists(path))
    monkeypatch.setattr(native, "InferenceSession", MockNativeSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(native, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcublas.so.13"))
    # Without the caches, so that no mock session outlives the test.
    for name in ("_prepare_cuda", "_create_session"):
        monkeypatch.setattr(onnx_sessions, name, getattr(onnx_sessions, name).__wrapped__)
    monkeypatch.setattr(device_setting, "_requested_device", "auto")
    return state


def test_missing_cuda_libraries_are_reported_on_standard_error(mock_cuda, model_path, capsys):
    make_graph_runner("negate", model_path)
    assert capsys.readouterr() == ("", "Failed to load libcublas.so.13\n")
    assert mock_cuda.sessions == [(CUDA, {"Pad_Fusion"})]


@pytest.mark.parametrize(("failing_stage", "expected_cuda_run_count"), [("create", 0), ("run", 1)])
def test_cpu_fallback_keeps_disabled_optimizers(
    mock_cuda, model_path, capsys, caplog, failing_stage, expected_cuda_run_count
):
    mock_cuda.failing_stage = failing_stage
    run_graph = make_graph_runner("negate", model_path)
    for _ in range(2):
        assert np.array_equal(run_graph(WAVEFORMS), -WAVEFORMS)
    assert mock_cuda.sessions == [(CUDA, {"Pad_Fusion"}), (CPU, {"Pad_Fusion"})]
    assert mock_cuda.cuda_run_count == expected_cuda_run_count
    assert (capsys.readouterr().out, caplog.text.count("uses the CPU")) == ("", 1)


def test_invalid_input_does_not_move_session_to_cpu(mock_cuda, model_path):
    run_graph = make_graph_runner("negate", model_path)
    with pytest.raises(EncoderError, match="failed on 3 samples"):
        run_graph(WAVEFORMS[:, :3])
    run_graph(WAVEFORMS)
    assert mock_cuda.cuda_run_count == 2


@pytest.mark.model_download
@pytest.mark.parametrize(("device", "expects_cuda"), [("cpu", False), ("auto", True)])
def test_device_argument_reaches_every_session(mock_cuda, profile_path, device, expects_cuda):
    streamguard.protect_and_report(np.zeros(1600), 16_000, profile=profile_path, device=device)
    assert any(provider == CUDA for provider, _ in mock_cuda.sessions) == expects_cuda


def test_anonymizer_applies_device_before_it_loads_models(mock_cuda, model_path, monkeypatch):
    def load_anonymizer(*_):
        make_graph_runner("negate", model_path)
        raise StreamGuardError("end of test")

    monkeypatch.setattr(anonymizing_renderer, "load_anonymizer", load_anonymizer)
    with pytest.raises(StreamGuardError, match="end of test"):
        streamguard.anonymize_audio(np.zeros(1600), 16_000, device="cpu")
    assert mock_cuda.sessions == [(CPU, {"Pad_Fusion"})]


@pytest.mark.model_download
def test_device_option_reaches_stream_monitor(mock_cuda, run_cli, profile_args):
    _, _, stderr = run_cli("live", *profile_args, "--device", "cpu", "--encoder", "ge2e", "--input", "missing")
    assert {provider for provider, _ in mock_cuda.sessions} == {CPU}, stderr
