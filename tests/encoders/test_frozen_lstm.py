import numpy as np
import pytest
import torch
from streamguard_kernels.network import compute_tanh

from streamguard.encoders.frozen_lstm import compute_final_state


def test_tanh_approximation_is_accurate_and_propagates_nan():
    inputs = np.array([*np.linspace(-12, 12, 2001), -np.inf, np.inf, np.nan], np.float32)
    np.testing.assert_allclose([compute_tanh(x) for x in inputs], np.tanh(inputs), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("batch_size", "step_count"), [(1, 1), (3, 7), (5, 20)])
def test_kernels_match_torch_in_value_and_gradient(monkeypatch, batch_size, step_count):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(5, 36, num_layers=2, batch_first=True).requires_grad_(False)
    sequences = (5 * torch.randn(batch_size, step_count, 5)).requires_grad_()
    output_gradient = torch.randn(batch_size, 36)
    expected = lstm(sequences)[1][0][-1]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(lstm, "forward", None)
    actual = compute_final_state(lstm, sequences)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output, sequences, output_gradient)[0] for output in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)


def test_trainable_weights_receive_gradients():
    lstm = torch.nn.LSTM(5, 8, batch_first=True)
    compute_final_state(lstm, torch.ones(2, 3, 5, requires_grad=True)).sum().backward()
    assert all(parameter.grad.any() for parameter in lstm.parameters())
