import copy

import pytest
import torch

from streamguard.adversarial.muon import Muon


def make_parameters():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in [(6,), (8, 4), (4, 3, 3)]]


def run_steps(optimizer, parameters, step_count):
    for _ in range(step_count):
        optimizer.zero_grad()
        sum(parameter.sin().sum() for parameter in parameters).backward()
        optimizer.step()


@pytest.mark.parametrize("shape", [(8, 4), (4, 8), (4, 2, 4)])
def test_matrix_update_is_approximately_orthogonal(shape):
    parameter = torch.zeros(shape, requires_grad=True)
    parameter.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    Muon([parameter], lr=1).step()
    singular_values = torch.linalg.svdvals(parameter.detach().flatten(1)) / (0.2 * 8**0.5)
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
    assert (parameter * parameter.grad).sum() < 0


def test_state_dict_resumes_training_exactly():
    parameters = make_parameters()
    optimizer = Muon(parameters, lr=0.1, weight_decay=0.1)
    run_steps(optimizer, parameters, 2)
    resumed_parameters = copy.deepcopy(parameters)
    resumed_optimizer = Muon(resumed_parameters, lr=1)
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_steps(optimizer, parameters, 2)
    run_steps(resumed_optimizer, resumed_parameters, 2)
    assert all(map(torch.equal, parameters, resumed_parameters))


def test_groups_override_defaults_and_parameters_without_gradient_are_skipped():
    decayed, undecayed, frozen = (torch.ones(3, requires_grad=True) for _ in range(3))
    decayed.grad, undecayed.grad = torch.zeros(3), torch.zeros(3)
    optimizer = Muon([{"params": [decayed, frozen], "weight_decay": 0.5}, {"params": [undecayed]}], lr=0.5)
    assert optimizer.step(lambda: 7.0) == 7.0
    assert [parameter[0].item() for parameter in (decayed, undecayed, frozen)] == [0.75, 1, 1]


@pytest.mark.parametrize(("name", "value"), [("lr", -1), ("momentum", 1), ("weight_decay", -1)])
def test_out_of_range_argument_is_rejected(name, value):
    with pytest.raises(ValueError, match=f"{name} .* got {value}"):
        Muon(make_parameters(), **{"lr": 0.1, name: value})
