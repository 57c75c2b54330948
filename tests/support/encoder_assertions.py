"""Assertions that hold for every speaker encoder."""

import numpy as np
import torch

from streamguard.encoders.encoder import l2_normalize


def assert_torch_and_onnx_agree(encoder, speech):
    """Assert that the torch module matches the ONNX export at three input lengths and has a usable gradient."""
    for sample_count in (9000, 48_400, 70_001):
        batch = np.stack([speech[3000:][:sample_count], speech[-sample_count:]])
        waveforms = torch.tensor(batch, requires_grad=True)
        embeddings = encoder.module(waveforms)
        for waveform, torch_embedding in zip(batch, embeddings.detach().numpy(), strict=True):
            onnx_embedding = encoder.run_model(waveform[None]).ravel()
            assert l2_normalize(onnx_embedding) @ l2_normalize(torch_embedding) > 0.9999
        embeddings[:, 0].sum().backward()
        assert waveforms.grad.isfinite().all() and waveforms.grad.any()
