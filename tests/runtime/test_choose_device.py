"""Device selection, with a mock of a GPU."""

import pytest
import torch

from streamguard.errors import UsageError
from streamguard.runtime.torch_device import choose_device, partition_threads


@pytest.fixture
def unsupported_gpu(monkeypatch):
    def launch_kernel(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", launch_kernel)


def test_auto_skips_gpu_without_kernels(unsupported_gpu, caplog):
    assert choose_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text


def test_cuda_without_kernels_is_single_line_usage_error(unsupported_gpu):
    with pytest.raises(UsageError, match=r"^torch .* cannot run on this GPU \(.*no kernel image.*--device cpu"):
        choose_device("cuda")


@pytest.mark.parametrize(("name", "expected_type"), [("auto", "cuda"), ("cuda", "cuda"), ("cpu", "cpu")])
def test_working_gpu_is_chosen_unless_cpu_is_requested(monkeypatch, name, expected_type):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert choose_device(name).type == expected_type


@pytest.mark.parametrize("name", ["cuda", "tpu"])
def test_unavailable_device_is_usage_error(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=f"no device '{name}' is available"):
        choose_device(name)


def test_overlapping_partitions_restore_thread_count(monkeypatch):
    thread_counts = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr("streamguard.runtime.torch_device.get_cpu_count", lambda: 8)
    first, second = (partition_threads(torch.device("cpu"), 4) for _ in range(2))
    assert (first.__enter__(), second.__enter__()) == (4, 2)
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert thread_counts[-1] == 8
