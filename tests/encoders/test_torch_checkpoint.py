import pickle
from fractions import Fraction

import pytest
import torch

from streamguard.encoders.ge2e import GE2E
from streamguard.encoders.torch_checkpoint import load_checkpoint


def save_checkpoint(content, path, *, zip_format=False):
    torch.save(content, path, _use_new_zipfile_serialization=zip_format)
    return path


@pytest.mark.parametrize("zip_format", [False, True])
def test_checkpoint_round_trips(tmp_path, zip_format):
    matrix = torch.randn(4, 6)
    content = {
        "step": 7,
        "state": torch.nn.BatchNorm1d(3).state_dict(),
        "views": [matrix, matrix[1:, ::2].T, matrix[:0], torch.zeros(0)],
        "types": [matrix.half(), matrix.bfloat16(), matrix.double(), matrix > 0, torch.nn.Parameter(matrix)],
    }
    loaded = load_checkpoint(save_checkpoint(content, tmp_path / "model.pt", zip_format=zip_format))
    torch.testing.assert_close(loaded, content, rtol=0, atol=0)


def test_ge2e_loads_where_torch_refuses_legacy_format(tmp_path, monkeypatch):
    def load_as_torch_2_16(*_, **__):
        raise pickle.UnpicklingError("Cannot use weights_only=True with a checkpoint that is not in the zipfile format")

    path = save_checkpoint({"model_state": {"linear.bias": torch.ones(256)}}, tmp_path / "pretrained.pt")
    monkeypatch.setattr(torch, "load", load_as_torch_2_16)
    assert GE2E.from_checkpoint(path).linear.bias.eq(1).all()


def test_legacy_checkpoint_with_other_class_is_rejected(tmp_path):
    with pytest.raises(pickle.UnpicklingError, match=r"fractions\.Fraction is not allowed"):
        load_checkpoint(save_checkpoint(Fraction(1, 2), tmp_path / "model.pt"))


@pytest.mark.parametrize(("missing_bytes", "expected_message"), [(1, "truncated"), (3000, "larger than the file")])
def test_truncated_legacy_checkpoint_is_rejected(tmp_path, missing_bytes, expected_message):
    path = save_checkpoint(torch.ones(1000), tmp_path / "model.pt")
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(pickle.UnpicklingError, match=expected_message):
        load_checkpoint(path)
